// One row's softmax over part of its keys, as a warp holds it, and how it becomes output.
#ifndef SRC_CUDA_SOFTMAX_STATE_CUH_
#define SRC_CUDA_SOFTMAX_STATE_CUH_

#include <cmath>
#include <cstdint>

#include "src/core/calls.h"
#include "src/cuda/codecs/rotation.cuh"
#include "src/cuda/softmax/logits.cuh"

namespace kvfold::cuda {

// bf16 values reach 2^128, so their weights are scaled down to keep the sums finite.
inline constexpr float kBf16WeightScale = 0x1p-46F;

// Covers one span of the row's elements. A key's weight is 2^(logit - reference).
struct SoftmaxState {
  float reference = kNoLogit;
  float weights = 0;
  float values[4] = {};

  // Writes a row of a partial result, whose vectors have `dim` elements.
  KVFOLD_DEVICE void Write(float* row, int dim, int span) const {
    const int first = DimInSpan(span, 0);
    if (first == 0) *reinterpret_cast<float2*>(row + dim) = {reference, weights};
    if (first < dim) {
      *reinterpret_cast<float4*>(row + first) = {values[0], values[1], values[2], values[3]};
    }
  }

  // Scales what there is, so that weights up to 2^joint can be added.
  KVFOLD_DEVICE void RaiseTo(float joint) {
    const float factor = Exp2(reference - joint);
    reference = joint;
    weights *= factor;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] *= factor;
  }
};

// Joins the rows row_at(0) to row_at(count - 1) of partial results, kInFlight at a time.
// oracle[merge-states]
template <int kInFlight, typename RowAt>
KVFOLD_DEVICE SoftmaxState Gather(RowAt row_at, int count, int dim, int span) {
  const int element = min(DimInSpan(span, 0), dim - 4);
  SoftmaxState state;
#pragma unroll 1
  for (int first = 0; first < count; first += kInFlight) {
    // Lane i weighs part i. Spare parts repeat the last one, with no weight.
    const int own = first + Lane() % kInFlight;
    const float2 softmax = *reinterpret_cast<const float2*>(row_at(min(own, count - 1)) + dim);
    float4 parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      parts[i] = *reinterpret_cast<const float4*>(row_at(min(first + i, count - 1)) + element);
    }
    state.RaiseTo(fmaxf(state.reference, Max(softmax.x, 1, kInFlight)));
    const float factor = own < count ? Exp2(softmax.x - state.reference) : 0;
    state.weights += Sum(softmax.y * factor, 1, kInFlight);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float share = __shfl_sync(kAllLanes, factor, i);
      state.values[0] += parts[i].x * share;
      state.values[1] += parts[i].y * share;
      state.values[2] += parts[i].z * share;
      state.values[3] += parts[i].w * share;
    }
  }
  return state;
}

// Writes elements `first` to `first` + 3 of a row, as far as it has them.
KVFOLD_DEVICE void WriteFour(const AttendCall& call, std::byte* row, int first, const float (&x)[4]) {
  const DType dtype = call.out.dtype;
  const int count = call.cache.head_dim - first;
  if (dtype != DType::kF32 && count >= 4 && BitCast<uint64_t>(row) % 8 == 0) [[likely]] {
    const float limit = dtype == DType::kF16 ? kF16Max : kBf16Max;
    const auto pair = [&](int i) {
      const float low = Saturate(x[i], limit);
      const float high = Saturate(x[i + 1], limit);
      return dtype == DType::kF16 ? PackPair(low, high) : PackPair<Operand::kBf16>(low, high);
    };
    *reinterpret_cast<uint2*>(row + 2 * first) = {pair(0), pair(2)};
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) WriteFloat(row, dtype, first + i, Saturate(x[i], kF32Max));
  }
}

// Adds the sink, normalises, leaves the value codec's basis, and writes one span of the output.
// oracle[decode-softmax]: triton_turboquant_decode.py:229-313
// oracle[attend-sinks]: triton_attention_helpers.py:129-138
KVFOLD_DEVICE void WriteOutput(const AttendCall& call, SoftmaxState state, int token, int kv_head,
                               int query_head, int span) {
  if (call.sinks != nullptr && call.sinks[query_head] != -INFINITY) {
    const float sink = Saturate(call.sinks[query_head] * kLog2E, kLogitLimit);
    state.RaiseTo(fmaxf(state.reference, sink));
    state.weights += Exp2(sink - state.reference);
  }
  const Family family = call.cache.value.layout.family;
  float factor = call.cache.value.Scale(kv_head);
  if (family == Family::kBf16) factor = 1 / kBf16WeightScale;
  if (family == Family::kTurbo) {
    Rotate(state.values, family, kLanes, Direction::kOutOfCodec);
    factor = rsqrtf(kTurboBlockDim);
  }
  const float inverse = state.weights == 0 ? 0 : __fdividef(1, state.weights);
#pragma unroll
  for (int i = 0; i < 4; ++i) state.values[i] = state.values[i] * inverse * factor;
  WriteFour(call, call.out.Row(token, query_head), DimInSpan(span, 0), state.values);
  if (call.lse.data != nullptr && DimInSpan(span, 0) == 0) {
    WriteFloat(call.lse.Row(token, query_head), DType::kF32, 0,
               (state.reference + __log2f(state.weights)) * kLn2);
  }
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_STATE_CUH_
