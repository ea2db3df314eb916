#include <array>
#include <cstdint>

#include "kvfold/limits.h"
#include "src/core/calls.h"
#include "src/cpu/backend.h"
#include "src/cpu/dispatch.h"
#include "src/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "src/cpu/merge.cc"
#include "hwy/foreach_target.h"  // Must precede highway.h.
#include "hwy/highway.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/partial-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

void MergeTokens(const MergeCall& call, int64_t begin, int64_t end) {
  const int padded_dim = RoundUp(call.head_dim, kLanes);
  HWY_ALIGN std::array<float, kMaxHeadDim> part;
  HWY_ALIGN std::array<float, kMaxHeadDim> mean;
  for (int64_t token = begin; token < end; ++token) {
    for (int head = 0; head < call.heads; ++head) {
      Mass mass;
      const auto absorb = [&](const ConstRows& out, const ConstRows& lse) HWY_ATTR {
        ReadRow(out.Row(token, head), out.dtype, call.head_dim, padded_dim, part.data());
        Absorb(MassOf(ReadFloat(lse.Row(token, head), lse.dtype, 0)), part.data(), padded_dim, mass,
               mean.data());
      };
      absorb(call.a, call.a_lse);
      absorb(call.b, call.b_lse);
      WriteResult(mass, mean.data(), call.head_dim, call.out, call.lse, token, head);
    }
  }
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvfold::cpu {

HWY_EXPORT(MergeTokens);

void Merge(const MergeCall& call, const Execution& execution) {
  constexpr double kNanosecondsPerElement = 0.7;
  const double cost = kNanosecondsPerElement * call.heads * call.head_dim;
  ParallelRanges(call.tokens, cost, execution.threads, [&](int64_t begin, int64_t end) {
    KVFOLD_DISPATCH(MergeTokens, execution)(call, begin, end);
  });
}

}  // namespace kvfold::cpu
#endif  // HWY_ONCE
