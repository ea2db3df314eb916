// What a key balance does to one head's keys and queries.
#if defined(SRC_CPU_BALANCE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_BALANCE_INL_H_
#undef SRC_CPU_BALANCE_INL_H_
#else
#define SRC_CPU_BALANCE_INL_H_
#endif

#include <array>
#include <cstddef>

#include "hwy/highway.h"
#include "kvfold/limits.h"
#include "src/core/calls.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

class Balancer {
 public:
  // The cache must have a balance.
  Balancer(const Cache& cache, int head) : balance_(cache.BalanceOf(head)), dim_(cache.head_dim) {}

  // These give a row of f32, which lasts until the next call.
  const std::byte* BalanceKey(const std::byte* key, DType dtype) {
    return Map(key, dtype, [](F32s x, F32s offset, F32s gain) HWY_ATTR {
      return hn::Mul(hn::Sub(x, offset), gain);
    });
  }

  const std::byte* RestoreKey(const std::byte* held) {
    return Map(held, DType::kF32, [](F32s x, F32s offset, F32s gain) HWY_ATTR {
      return SaturateIfFinite(x, hn::Add(hn::Div(x, gain), offset));
    });
  }

  const std::byte* BalanceQuery(const std::byte* query, DType dtype) {
    return Map(query, dtype, [](F32s x, F32s /*offset*/, F32s gain) HWY_ATTR {
      return SaturateIfFinite(x, hn::Div(x, gain));
    });
  }

  // What a query's product with a key has beyond that of the balanced two.
  float DotOffset(const std::byte* query, DType dtype) {
    hn::Store(hn::Zero(kF32), kF32, &result_[(dim_ - 1) / kLanes * kLanes]);
    Map(query, dtype, [](F32s x, F32s offset, F32s /*gain*/) HWY_ATTR {
      return SaturateLanes(hn::Mul(x, offset), kF32Max / (2 * kMaxHeadDim));
    });
    F32s sum = hn::Zero(kF32);
    for (int i = 0; i < dim_; i += kLanes) sum = hn::Add(sum, hn::Load(kF32, &result_[i]));
    return hn::ReduceSum(kF32, sum);
  }

 private:
  template <class Change>
  HWY_INLINE const std::byte* Map(const std::byte* row, DType dtype, const Change& change) {
    HWY_ALIGN std::array<float, kMaxHeadDim> elements;
    ReadRow(row, dtype, dim_, RoundUp(dim_, kLanes), elements.data());
    CoverExactly(dim_, [&](int i) HWY_ATTR {
      hn::StoreU(change(hn::LoadU(kF32, &elements[i]), hn::LoadU(kF32, balance_.offsets + i),
                        hn::LoadU(kF32, balance_.gains + i)),
                 kF32, &result_[i]);
    });
    return reinterpret_cast<const std::byte*>(result_.data());
  }

  Balance balance_;
  int dim_;
  HWY_ALIGN std::array<float, kMaxHeadDim> result_;
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_BALANCE_INL_H_
