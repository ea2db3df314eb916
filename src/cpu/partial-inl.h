// Attention of one row over some of its keys, in a form that merges.
#if defined(SRC_CPU_PARTIAL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_PARTIAL_INL_H_
#undef SRC_CPU_PARTIAL_INL_H_
#else
#define SRC_CPU_PARTIAL_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "hwy/highway.h"
#include "src/core/rows.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/vectors-inl.h"
#include "src/cpu/workspace.h"
#include "src/format/floats.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// Merges a part, whose weighted mean of values is `part`, into `mass` and `mean`. The mean of an
// empty part is not read, and null stands for zeros. `count` is a multiple of kLanes.
// oracle[merge-states]: triton_merge_attn_states.py:230-280
inline void Absorb(Mass part_mass, const float* part, int count, Mass& mass, float* mean) {
  if (part_mass.sum == 0) return;
  if (mass.sum == 0) {
    std::fill_n(mean, count, 0.0F);
    mass.peak = part_mass.peak;
  }
  const float peak = std::max(mass.peak, part_mass.peak);
  const float kept = mass.sum * std::exp(mass.peak - peak);
  const float added = part_mass.sum * std::exp(part_mass.peak - peak);
  mass = {.peak = peak, .sum = kept + added};
  const F32s old_share = hn::Set(kF32, kept / mass.sum);
  const F32s new_share = hn::Set(kF32, added / mass.sum);
  for (int i = 0; i < count; i += kLanes) {
    F32s x = hn::Mul(hn::LoadU(kF32, mean + i), old_share);
    if (part != nullptr) {
      x = hn::MulAdd(SaturateLanes(hn::LoadU(kF32, part + i), kF32Max), new_share, x);
    }
    hn::StoreU(SaturateLanes(x, kF32Max), kF32, mean + i);
  }
}

// The mass of one logit, or of a part with this log-sum-exp.
inline Mass MassOf(float logit) {
  return {.peak = Saturate(logit, kF32Max), .sum = logit == -INFINITY ? 0.0F : 1.0F};
}

// Writes a row's output, and its log-sum-exp if `lse` is present.
inline void WriteResult(Mass mass, float* mean, int dim, const Rows& out, const Rows& lse,
                        int64_t token, int head) {
  if (mass.sum == 0) std::fill_n(mean, dim, 0.0F);
  WriteRow(mean, dim, out.dtype, out.Row(token, head));
  if (lse.data == nullptr) return;
  WriteFloat(lse.Row(token, head), lse.dtype, 0,
             mass.sum == 0 ? -INFINITY : mass.peak + std::log(mass.sum));
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_PARTIAL_INL_H_
