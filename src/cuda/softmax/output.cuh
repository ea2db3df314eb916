// Turns a finished softmax into rows of the output.
#ifndef SRC_CUDA_SOFTMAX_OUTPUT_CUH_
#define SRC_CUDA_SOFTMAX_OUTPUT_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "src/core/calls.h"
#include "src/cuda/softmax/columns.cuh"
#include "src/cuda/softmax/logits.cuh"
#include "src/cuda/softmax/state.cuh"

namespace kvfold::cuda {

// Adds the sink, writes the log-sum-exp if asked to, and gives what the sum of values is multiplied
// by.
// oracle[decode-softmax]: triton_turboquant_decode.py:229-313
// oracle[attend-sinks]: triton_attention_helpers.py:129-138
KVFOLD_DEVICE float Normalize(const AttendCall& call, const ColumnOwner& owner, float reference,
                              float weights, bool write_lse) {
  float factor = 1;
  if (call.sinks != nullptr && call.sinks[owner.query_head] != -INFINITY) {
    const float sink = Saturate(call.sinks[owner.query_head] * kLog2E, kLogitLimit);
    const float joint = fmaxf(reference, sink);
    factor = Exp2(reference - joint);
    weights = weights * factor + Exp2(sink - joint);
    reference = joint;
  }
  if (call.lse.data != nullptr && write_lse) {
    WriteFloat(call.lse.Row(owner.token, owner.query_head), DType::kF32, 0,
               (reference + Log2(weights)) * kLn2);
  }
  return weights == 0 ? 0 : __fdividef(factor, weights);
}

// Calls write_all(write_pair), where write_pair(dim, a, b) writes elements dim and dim + 1 of the
// row as far as it has them.
template <typename WriteAll>
KVFOLD_DEVICE void WriteRow(const AttendCall& call, const ColumnOwner& owner, WriteAll write_all) {
  std::byte* row = call.out.Row(owner.token, owner.query_head);
  const DType dtype = call.out.dtype;
  const int head_dim = call.cache.head_dim;
  if (dtype == DType::kBf16 && (BitCast<uint64_t>(row) | 2 * head_dim) % 4 == 0) [[likely]] {
    write_all([&](int dim, float a, float b) {
      if (dim >= head_dim) return;
      *reinterpret_cast<uint32_t*>(row + 2 * dim) =
          PackPair<Operand::kBf16>(Saturate(a, kBf16Max), Saturate(b, kBf16Max));
    });
  } else {
    write_all([&](int dim, float a, float b) {
      if (dim < head_dim) WriteFloat(row, dtype, dim, Saturate(a, kF32Max));
      if (dim + 1 < head_dim) WriteFloat(row, dtype, dim + 1, Saturate(b, kF32Max));
    });
  }
}

// Writes four elements of a column, from the `first` on.
KVFOLD_DEVICE void WriteOutput(const AttendParams& params, const SoftmaxState& state,
                               const Columns& columns, int column, int first) {
  const AttendCall& call = params.call;
  const ColumnOwner owner = OwnerOf(params, columns, column);
  const float factor = Normalize(call, owner, state.reference, state.weights, first == 0);
  WriteRow(call, owner, [&](auto write_pair) {
    write_pair(first, state.values[0] * factor, state.values[1] * factor);
    write_pair(first + 2, state.values[2] * factor, state.values[3] * factor);
  });
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_OUTPUT_CUH_
