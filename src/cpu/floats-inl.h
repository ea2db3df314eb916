// Vector forms of the conversions in src/format/floats.h, and rows of float tensors.
#if defined(SRC_CPU_FLOATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_FLOATS_INL_H_
#undef SRC_CPU_FLOATS_INL_H_
#else
#define SRC_CPU_FLOATS_INL_H_
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "hwy/highway.h"
#include "kvfold/tensor.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/vectors-inl.h"
#include "src/format/floats.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// Loads f32, f16 or bf16.
template <Coding kCoding, class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const void* bytes) {
  if constexpr (kCoding == Coding::kF32) {
    return LoadBytes(d, bytes);
  } else if constexpr (kCoding == Coding::kF16) {
    return LoadWidened<hwy::float16_t>(d, bytes);
  } else {
    return LoadWidened<hwy::bfloat16_t>(d, bytes);
  }
}

// f16 bits from FP8 codes, each given as its signed byte times 128. See GainOfReading.
// oracle[fp8-read-f32]: quant_utils.cuh:419-429
template <Coding kCoding, class V>
HWY_INLINE V Fp8ToHalves(V shifted) {
  const hn::DFromV<V> d;
  if constexpr (kCoding == Coding::kE5m2) return hn::Add(shifted, shifted);
  // The top exponent bit holds a copy of the sign.
  const V top_exponent_bit = hn::Set(d, 0x4000);
  if constexpr (kCoding == Coding::kE4b15) return hn::AndNot(top_exponent_bit, shifted);
  // Only NaN, whose fields are all ones, carries into that bit and so ends with it set.
  return hn::Xor(shifted, hn::And(hn::Add(shifted, hn::Set(d, 0x80)), top_exponent_bit));
}

template <Coding kCoding, class D>
HWY_INLINE hn::Vec<D> LoadFp8AsHalves(D d, const void* bytes) {
  return Fp8ToHalves<kCoding>(hn::ShiftLeft<7>(LoadWidened<int8_t>(d, bytes)));
}

// The float of kBits bits that is nearest to x, which must be in its range or NaN. Ties go to even.
template <int kBits, int kMantissaBits, int kBias>
HWY_INLINE U32s NarrowFloats(F32s x) {
  constexpr int kDropped = 23 - kMantissaBits;
  const F32s magnitude = hn::Abs(x);
  const U32s bits = hn::BitCast(kU32, magnitude);
  const U32s odd = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(kU32, 1));
  const U32s offset = hn::Set(kU32, (1U << (kDropped - 1)) - 1 - ((127U - kBias) << 23));
  U32s fields = hn::ShiftRight<kDropped>(hn::Add(hn::Add(bits, offset), odd));
  if constexpr (kBias != 127) {
    // Adding a number whose last place is the subnormal step makes the hardware do the rounding.
    const U32s aligner = hn::Set(kU32, (128U - kBias + kDropped) << 23);
    const F32s aligned = hn::Add(magnitude, hn::BitCast(kF32, aligner));
    const F32s least_normal = hn::BitCast(kF32, hn::Set(kU32, (128U - kBias) << 23));
    fields = hn::IfThenElse(hn::RebindMask(kU32, hn::Lt(magnitude, least_normal)),
                            hn::Sub(hn::BitCast(kU32, aligned), aligner), fields);
  }
  const U32s sign = hn::ShiftRight<32 - kBits>(hn::BitCast(kU32, hn::Xor(x, magnitude)));
  return hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(x)), hn::Set(kU32, (1U << (kBits - 1)) - 1),
                        hn::Or(sign, fields));
}

// Like FloatToFp8: truncates to f16, then rounds half up.
// oracle[k8v4-key-write]: triton_turboquant_store.py:189-194
HWY_INLINE U32s NarrowToE4b15(F32s x) {
  const F32s magnitude =
      hn::IfThenElse(hn::IsNaN(x), hn::Set(kF32, FloatMax(Family::kE4b15)), hn::Abs(x));
  const I32s subnormal = hn::ConvertTo(kI32, hn::Mul(magnitude, hn::Set(kF32, 0x1p24F)));
  const U32s normal =
      hn::Sub(hn::ShiftRight<13>(hn::BitCast(kU32, magnitude)), hn::Set(kU32, 112 << 10));
  const auto is_subnormal = hn::RebindMask(kU32, hn::Lt(magnitude, hn::Set(kF32, 0x1p-14F)));
  const U32s half = hn::IfThenElse(is_subnormal, hn::BitCast(kU32, subnormal), normal);
  const U32s sign = hn::ShiftLeft<7>(hn::ShiftRight<31>(hn::BitCast(kU32, x)));
  return hn::Or(sign, hn::ShiftRight<7>(hn::Add(half, hn::Set(kU32, 0x40))));
}

// Calls visit(i) for vectors that cover [0, count) and no more. The last may overlap its neighbour.
template <class Visit>
HWY_INLINE void CoverExactly(int count, const Visit& visit) {
  for (int i = 0; i < count; i += kLanes) visit(std::min(i, count - kLanes));
}

// Writes `count` floats, saturated, as lanes of type T.
template <typename T, class Narrow>
HWY_INLINE void WriteLanes(const float* values, int count, float limit, void* row,
                           const Narrow& narrow) {
  CoverExactly(count, [&](int i) HWY_ATTR {
    const U32s bits = narrow(SaturateLanes(hn::LoadU(kF32, values + i), limit));
    uint8_t* target = static_cast<uint8_t*>(row) + i * sizeof(T);
    if constexpr (sizeof(T) == sizeof(float)) {
      StoreBytes(bits, target);
    } else {
      StoreBytes(hn::TruncateTo(hn::Rebind<T, F32Tag>(), bits), target);
    }
  });
}

// Saturates. `count` is at least kLanes.
// oracle[f16-round]: ggml-impl.h:407-431
// oracle[bf16-round]: ggml-impl.h:611-624
inline void WriteRow(const float* values, int count, DType dtype, void* row) {
  if (dtype == DType::kF32) {
    WriteLanes<uint32_t>(values, count, kF32Max, row,
                         [](F32s x) HWY_ATTR { return hn::BitCast(kU32, x); });
  } else if (dtype == DType::kF16) {
    WriteLanes<uint16_t>(values, count, kF16Max, row,
                         [](F32s x) HWY_ATTR { return NarrowFloats<16, 10, 15>(x); });
  } else {
    WriteLanes<uint16_t>(values, count, kBf16Max, row,
                         [](F32s x) HWY_ATTR { return NarrowFloats<16, 7, 127>(x); });
  }
}

// Reads `count` floats, at least kLanes, and adds zeros up to `padded`, a multiple of kLanes.
inline void ReadRow(const std::byte* row, DType dtype, int count, int padded, float* values) {
  for (int i = count / kLanes * kLanes; i < padded; i += kLanes) {
    hn::StoreU(hn::Zero(kF32), kF32, values + i);
  }
  const auto read = [&]<Coding kCoding>(int bytes) HWY_ATTR {
    CoverExactly(count, [&](int i) HWY_ATTR {
      hn::StoreU(LoadFloats<kCoding>(kF32, row + i * bytes), kF32, values + i);
    });
  };
  if (dtype == DType::kF32) return read.operator()<Coding::kF32>(4);
  if (dtype == DType::kF16) return read.operator()<Coding::kF16>(2);
  read.operator()<Coding::kBf16>(2);
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_FLOATS_INL_H_
