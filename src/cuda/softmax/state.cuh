// One row's softmax over part of its keys, as a warp holds it.
#ifndef SRC_CUDA_SOFTMAX_STATE_CUH_
#define SRC_CUDA_SOFTMAX_STATE_CUH_

#include <cstdint>

#include "src/core/calls.h"
#include "src/cuda/codecs/rotation.cuh"
#include "src/cuda/softmax/logits.cuh"

namespace kvfold::cuda {

// bf16 and f32 values reach 2^128, so their weights are kept this many powers of two smaller, and
// the sums finite.
inline constexpr float kValueHeadroom = 46;
inline constexpr float kHeadroomFactor = 0x1p-46F;

// Covers one span of the row's elements. A key's weight is 2^(logit - reference).
struct SoftmaxState {
  float reference = kNoLogit;
  float weights = 0;
  float values[4] = {};

  // These take a row of a partial result, whose vectors have `dim` elements.
  static KVFOLD_DEVICE SoftmaxState Read(const float* row, int dim, int span) {
    const float2 softmax = *reinterpret_cast<const float2*>(row + dim);
    const float4 four = *reinterpret_cast<const float4*>(row + min(DimInSpan(span, 0), dim - 4));
    return {softmax.x, softmax.y, {four.x, four.y, four.z, four.w}};
  }

  KVFOLD_DEVICE void Write(float* row, int dim, int span) const {
    const int first = DimInSpan(span, 0);
    if (first == 0) *reinterpret_cast<float2*>(row + dim) = {reference, weights};
    if (first < dim) {
      *reinterpret_cast<float4*>(row + first) = {values[0], values[1], values[2], values[3]};
    }
  }

  KVFOLD_DEVICE void ScaleValues(float factor) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = Saturate(values[i] * factor, kF32Max);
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
// oracle[merge-states]: triton_merge_attn_states.py:230-280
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

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_STATE_CUH_
