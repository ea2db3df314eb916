// What the options do to a logit. Kernels keep logits in base 2.
#ifndef SRC_CUDA_SOFTMAX_LOGITS_CUH_
#define SRC_CUDA_SOFTMAX_LOGITS_CUH_

#include <cmath>

#include "src/core/calls.h"
#include "src/cuda/device/math.cuh"

namespace kvfold::cuda {

// Logits saturate here, so that their differences stay finite.
inline constexpr float kLogitLimit = 0x1p100F;
// The reference of a softmax that has seen nothing yet.
inline constexpr float kNoLogit = -0x1p120F;

KVFOLD_DEVICE float CapOf(const AttendCall& call) {
  return fminf(call.softcap * kLog2E, kLogitLimit);
}

// `shift` is the Query's.
// oracle[attend-softcap]: triton_attention_helpers.py:27-36
KVFOLD_DEVICE float Softcap(const AttendCall& call, float logit, float shift) {
  return CapOf(call) * Tanh(__fdividef(logit + shift, CapOf(call)));
}

// Without a softcap the shift moves all of a row's logits alike, so it waits for their softmax.
KVFOLD_DEVICE float LateShift(const AttendCall& call, float shift) {
  return call.softcap == 0 ? shift : 0;
}

// oracle[attend-alibi]: triton_attention_helpers.py:388-397
KVFOLD_DEVICE float AlibiSlope(const AttendCall& call, int query_head) {
  return call.alibi == nullptr ? 0 : Saturate(call.alibi[query_head] * kLog2E, kLogitLimit);
}

KVFOLD_DEVICE float Alibi(float logit, float slope, float distance) {
  return logit - slope * fabsf(distance);
}

// Those of `keys` that a query sees, counted from `origin`.
// oracle[attend-mask]: triton_attention_helpers.py:307-337
KVFOLD_DEVICE KeyRange VisibleFrom(const AttendCall& call, int query, KeyRange keys, int origin) {
  const KeyRange visible = call.VisibleKeys(query, query, keys.end);
  return {max(visible.begin, keys.begin) - origin, visible.end - origin};
}

KVFOLD_DEVICE float Mask(float logit, int key, KeyRange visible) {
  return key >= visible.begin && key < visible.end ? logit : -INFINITY;
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_LOGITS_CUH_
