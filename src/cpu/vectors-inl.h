// The vector types that the kernels share, and small operations that Highway lacks.
#if defined(SRC_CPU_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_VECTORS_INL_H_
#undef SRC_CPU_VECTORS_INL_H_
#else
#define SRC_CPU_VECTORS_INL_H_
#endif

#include <cstddef>
#include <cstdint>

#include "hwy/highway.h"
#include "src/cpu/sizes.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using F32Tag = hn::ScalableTag<float>;
inline constexpr F32Tag kF32;
inline constexpr hn::Repartition<int32_t, F32Tag> kI32;
inline constexpr hn::Repartition<uint32_t, F32Tag> kU32;
inline constexpr hn::Repartition<int16_t, F32Tag> kI16;
inline constexpr hn::Repartition<uint16_t, F32Tag> kU16;
inline constexpr hn::Repartition<uint8_t, F32Tag> kU8;

using F32s = hn::Vec<F32Tag>;
using I32s = hn::Vec<decltype(kI32)>;
using U32s = hn::Vec<decltype(kU32)>;
using I16s = hn::Vec<decltype(kI16)>;
using U16s = hn::Vec<decltype(kU16)>;
using U8s = hn::Vec<decltype(kU8)>;

inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kF32));
static_assert(!HWY_HAVE_SCALABLE && 4 <= kLanes && kLanes <= kMaxLanes);

// Loads lanes of any type from any address.
template <class D>
HWY_INLINE hn::Vec<D> LoadBytes(D d, const void* bytes) {
  return hn::BitCast(d,
                     hn::LoadU(hn::Repartition<uint8_t, D>(), static_cast<const uint8_t*>(bytes)));
}

template <class V>
HWY_INLINE void StoreBytes(V v, void* bytes) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> d;
  hn::StoreU(hn::BitCast(d, v), d, static_cast<uint8_t*>(bytes));
}

// Loads narrower lanes of type T, and widens them.
template <typename T, class D>
HWY_INLINE hn::Vec<D> LoadWidened(D d, const void* bytes) {
  return hn::PromoteTo(d, LoadBytes(hn::Rebind<T, D>(), bytes));
}

// Fills 128-bit block b of a vector from address(b).
template <class D, class Address>
HWY_INLINE hn::Vec<D> LoadBlocks(D d, const Address& address, int first_block = 0) {
  if constexpr (D().MaxBlocks() == 1) {
    return LoadBytes(d, address(first_block));
  } else {
    constexpr hn::Half<D> kHalf;
    const int middle = first_block + static_cast<int>(kHalf.MaxBlocks());
    return hn::Combine(d, LoadBlocks(kHalf, address, middle),
                       LoadBlocks(kHalf, address, first_block));
  }
}

template <typename T>
HWY_INLINE T LoadScalar(const void* bytes) {
  T value;
  hwy::CopyBytes<sizeof(T)>(static_cast<const uint8_t*>(bytes), &value);
  return value;
}

// Limits x to [-limit, limit]. NaN stays NaN.
HWY_INLINE F32s SaturateLanes(F32s x, float limit) {
  const F32s bound = hn::Set(kF32, limit);
  return hn::IfThenElse(hn::Gt(hn::Abs(x), bound), hn::CopySignToAbs(bound, x), x);
}

// A result that overflowed saturates, but one that came from an infinity or a NaN stays as it is.
HWY_INLINE F32s SaturateIfFinite(F32s source, F32s result) {
  return hn::IfThenElse(hn::IsFinite(source), SaturateLanes(result, kF32Max), source);
}

// Hides a value's origin from the compiler. Otherwise GCC reloads operands that it should keep, and
// reorders or copies running integer sums until they spill.
template <class V>
HWY_INLINE V InRegister(V v) {
#if HWY_ARCH_X86
  asm volatile("" : "+v"(v.raw));
#endif
  return v;
}

// sum + a[2i] * b[2i] + a[2i + 1] * b[2i + 1], in lane i.
HWY_INLINE I32s MulAddPairs(I16s a, I16s b, I32s sum) {
#if HWY_ARCH_X86
  // One instruction with VNNI. On x86 it reorders nothing, and leaves the second sum alone.
  I32s second_sum = hn::Zero(kI32);
  return InRegister(hn::ReorderWidenMulAccumulate(kI32, a, b, sum, second_sum));
#else
  return hn::Add(sum, hn::WidenMulPairwiseAdd(kI32, a, b));
#endif
}

// The integers nearest to the lanes of two vectors times a factor. They must fit 16 bits.
HWY_INLINE I16s RoundProducts(F32s first, F32s second, float factor) {
  const auto round = [&](F32s x) HWY_ATTR {
    const F32s rounder = hn::Set(kF32, 0x1.8p23F);
    const F32s sum = hn::MulAdd(x, hn::Set(kF32, factor), rounder);
    return hn::BitCast(kI32, hn::Sub(hn::BitCast(kU32, sum), hn::BitCast(kU32, rounder)));
  };
  return hn::OrderedDemote2To(kI16, round(first), round(second));
}

HWY_INLINE void AddTo(F32s x, float* total) {
  hn::Store(hn::Add(hn::Load(kF32, total), x), kF32, total);
}

// `count` is a multiple of kLanes, here and below.
HWY_INLINE void Scale(float* values, int count, float factor) {
  for (int i = 0; i < count; i += kLanes) {
    hn::StoreU(hn::Mul(hn::LoadU(kF32, values + i), hn::Set(kF32, factor)), kF32, values + i);
  }
}

HWY_INLINE float SumOfSquares(const float* values, int count) {
  F32s sum = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes) {
    const F32s x = hn::LoadU(kF32, values + i);
    sum = hn::MulAdd(x, x, sum);
  }
  return hn::ReduceSum(kF32, sum);
}

HWY_INLINE float SumOfMagnitudes(const float* values, int count) {
  F32s sum = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes) sum = hn::Add(sum, hn::Abs(hn::LoadU(kF32, values + i)));
  return hn::ReduceSum(kF32, sum);
}

// Unspecified if a value is NaN.
HWY_INLINE float PeakMagnitude(const float* values, int count) {
  F32s peak = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes) {
    peak = hn::Max(peak, hn::Abs(hn::LoadU(kF32, values + i)));
  }
  return hn::ReduceMax(kF32, peak);
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_VECTORS_INL_H_
