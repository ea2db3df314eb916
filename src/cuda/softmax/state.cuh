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

// A lane holds four of the row's elements. A key's weight is 2^(logit - reference).
struct SoftmaxState {
  float reference = kNoLogit;
  float weights = 0;
  float values[4] = {};

  // These take a row of a partial result, whose vectors have `dim` elements, and the first of the
  // four.
  static KVFOLD_DEVICE SoftmaxState Read(const float* row, int dim, int first) {
    const float2 softmax = *reinterpret_cast<const float2*>(row + dim);
    const float4 four = *reinterpret_cast<const float4*>(row + first);
    return {softmax.x, softmax.y, {four.x, four.y, four.z, four.w}};
  }

  KVFOLD_DEVICE void Write(float* row, int dim, int first) const {
    if (first == 0) *reinterpret_cast<float2*>(row + dim) = {reference, weights};
    *reinterpret_cast<float4*>(row + first) = {values[0], values[1], values[2], values[3]};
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

  // Joins the states of the lanes that are a multiple of `apart` apart.
  KVFOLD_DEVICE void JoinLanes(int apart) {
    RaiseTo(Max(reference, apart, kLanes));
#pragma unroll 1
    for (int bit = apart; bit < kLanes; bit *= 2) {
      weights += __shfl_xor_sync(kAllLanes, weights, bit);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] += __shfl_xor_sync(kAllLanes, values[i], bit);
    }
  }
};

// Joins four elements of the rows row_at(i) of partial results, kInFlight at a time, for the i
// below `count` that are `first` past a multiple of `step`.
// oracle[merge-states]: triton_merge_attn_states.py:230-280
template <int kInFlight, typename RowAt>
KVFOLD_DEVICE SoftmaxState Gather(RowAt row_at, int count, int dim, int element, int first = 0,
                                  int step = 1) {
  SoftmaxState state;
#pragma unroll 1
  for (int done = 0; done < count; done += kInFlight * step) {
    // Spare parts repeat the last one, with no weight.
    SoftmaxState parts[kInFlight];
    float joint = state.reference;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      parts[i] = SoftmaxState::Read(row_at(min(done + first + i * step, count - 1)), dim, element);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) joint = fmaxf(joint, parts[i].reference);
    state.RaiseTo(joint);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float factor = done + first + i * step < count ? Exp2(parts[i].reference - joint) : 0;
      state.weights += parts[i].weights * factor;
#pragma unroll
      for (int j = 0; j < 4; ++j) state.values[j] += parts[i].values[j] * factor;
    }
  }
  return state;
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_STATE_CUH_
