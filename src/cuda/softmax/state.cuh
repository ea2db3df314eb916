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

  // A row of a partial result, whose vectors have `dim` elements.
  static KVFOLD_DEVICE SoftmaxState Read(const float* row, int dim, int span) {
    const float2 softmax = *reinterpret_cast<const float2*>(row + dim);
    const int first = DimInSpan(span, 0);
    const float4 x = first < dim ? *reinterpret_cast<const float4*>(row + first) : float4{};
    return {softmax.x, softmax.y, {x.x, x.y, x.z, x.w}};
  }

  KVFOLD_DEVICE void Write(float* row, int dim, int span) const {
    const int first = DimInSpan(span, 0);
    if (first == 0) *reinterpret_cast<float2*>(row + dim) = {reference, weights};
    if (first < dim) {
      *reinterpret_cast<float4*>(row + first) = {values[0], values[1], values[2], values[3]};
    }
  }

  // oracle[merge-states]
  template <int kCount>
  KVFOLD_DEVICE void Absorb(const SoftmaxState (&others)[kCount]) {
    float joint = reference;
#pragma unroll
    for (int i = 0; i < kCount; ++i) joint = fmaxf(joint, others[i].reference);
    SoftmaxState sum = {joint};
    sum.Add(*this);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum.Add(others[i]);
    *this = sum;
  }

  // The other's reference must not be the larger.
  KVFOLD_DEVICE void Add(const SoftmaxState& other) {
    const float factor = Exp2(other.reference - reference);
    weights += other.weights * factor;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] += other.values[i] * factor;
  }
};

// Absorbs rows row_at(first), row_at(first + step), ... below `end`, several loads at a time.
template <int kInFlight, typename RowAt>
KVFOLD_DEVICE SoftmaxState Gather(RowAt row_at, int first, int step, int end, int dim, int span) {
  SoftmaxState state;
#pragma unroll 1
  for (; first < end; first += kInFlight * step) {
    SoftmaxState parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step < end) parts[i] = SoftmaxState::Read(row_at(first + i * step), dim, span);
    }
    state.Absorb(parts);
  }
  return state;
}

// Adds the sink, normalises, leaves the value codec's basis, and writes one span of the output.
// oracle[decode-softmax]: triton_turboquant_decode.py:229-313
// oracle[attend-sinks]: triton_attention_helpers.py:129-138
KVFOLD_DEVICE void WriteOutput(const AttendCall& call, SoftmaxState state, int token, int kv_head,
                               int query_head, int span) {
  if (call.sinks != nullptr && call.sinks[query_head] != -INFINITY) {
    state.Absorb({SoftmaxState{Saturate(call.sinks[query_head] * kLog2E, kLogitLimit), 1.0F}});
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
  for (int i = 0; i < 4; ++i) {
    if (DimInSpan(span, i) >= call.cache.head_dim) break;
    WriteFloat(call.out.Row(token, query_head), call.out.dtype, DimInSpan(span, i),
               Saturate(state.values[i] * inverse * factor, kF32Max));
  }
  if (call.lse.data != nullptr && DimInSpan(span, 0) == 0) {
    WriteFloat(call.lse.Row(token, query_head), DType::kF32, 0,
               (state.reference + __log2f(state.weights)) * kLn2);
  }
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_STATE_CUH_
