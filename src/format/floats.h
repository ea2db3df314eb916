// Conversions between f32 and the narrow float formats, the same on host and device.
#ifndef SRC_FORMAT_FLOATS_H_
#define SRC_FORMAT_FLOATS_H_

#include <cmath>
#include <cstdint>
#include <cstring>

#include "src/format/codec_table.h"
#include "src/format/host_device.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace kvfold {

inline constexpr float kF16Max = 65504.0F;
inline constexpr float kBf16Max = 0x1.FEp127F;
inline constexpr float kF32Max = 0x1.FFFFFEp127F;

template <typename To, typename From>
KVFOLD_HOST_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

// Limits x to [-limit, limit]. NaN stays NaN.
KVFOLD_HOST_DEVICE float Saturate(float x, float limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(-limit));
  return x;
#else
  return std::fabs(x) > limit ? std::copysign(limit, x) : x;
#endif
}

// The largest magnitude that a float family holds.
constexpr float FloatMax(Family family) {
  switch (family) {
    case Family::kF16:
      return kF16Max;
    case Family::kE4m3:
      return 448.0F;
    case Family::kE5m2:
      return 57344.0F;
    case Family::kE4b15:
      return 1.75F;
    default:
      return kBf16Max;
  }
}

// The exponent and mantissa fields nearest to a finite magnitude, ties to even.
template <int kMantissaBits, int kBias>
KVFOLD_HOST_DEVICE uint32_t RoundMagnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  const auto bits = BitCast<uint32_t>(magnitude);
  if (bits < (128U - kBias) << 23) {
    // Adding a number whose last place is the subnormal step makes the hardware do the rounding.
    constexpr uint32_t kAligner = (128U - kBias + kDropped) << 23;
    return BitCast<uint32_t>(magnitude + BitCast<float>(kAligner)) - kAligner;
  }
  const uint32_t rebiased = bits - ((127U - kBias) << 23);
  return (rebiased + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1)) >> kDropped;
}

template <int kMantissaBits, int kBias>
KVFOLD_HOST_DEVICE float WidenMagnitude(uint32_t fields) {
  constexpr uint32_t kStep = (128U - kBias - kMantissaBits) << 23;
  if (fields < 1U << kMantissaBits) return static_cast<float>(fields) * BitCast<float>(kStep);
  return BitCast<float>((fields << (23 - kMantissaBits)) + ((127U - kBias) << 23));
}

KVFOLD_HOST_DEVICE uint32_t SignBit(float x) { return BitCast<uint32_t>(x) >> 31; }

KVFOLD_HOST_DEVICE float HalfToFloat(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t fields = bits & 0x7FFFU;
  const float magnitude = fields >= 0x7C00 ? BitCast<float>(0x7F800000U | fields << 13)
                                           : WidenMagnitude<10, 15>(fields);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
#endif
}

// Saturates, so only NaN gives a result that is not finite.
KVFOLD_HOST_DEVICE uint16_t FloatToHalf(float x) {
  x = Saturate(x, kF16Max);
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(x));
#else
  return std::isnan(x) ? 0x7FFF : SignBit(x) << 15 | RoundMagnitude<10, 15>(std::fabs(x));
#endif
}

KVFOLD_HOST_DEVICE float Bf16ToFloat(uint16_t bits) {
  return BitCast<float>(static_cast<uint32_t>(bits) << 16);
}

// Saturates, like FloatToHalf.
KVFOLD_HOST_DEVICE uint16_t FloatToBf16(float x) {
  x = Saturate(x, kBf16Max);
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
  return std::isnan(x) ? 0x7FFF : SignBit(x) << 15 | RoundMagnitude<7, 127>(std::fabs(x));
#endif
}

// Saturates. e4m3 and e5m2 round ties to even and keep NaN. e4b15 rounds ties away from zero, and
// has no NaN.
// oracle[fp8-write]: quant_utils.cuh:496-503
// oracle[k8v4-key-write]: triton_turboquant_store.py:189-194
KVFOLD_HOST_DEVICE uint8_t FloatToFp8(Family family, float x) {
  const float magnitude = fminf(fabsf(x), FloatMax(family));
  const uint32_t sign = SignBit(x) << 7;
  if (family == Family::kE4b15) {
    // e4b15 is the top of an f16 less one exponent bit. Truncate to f16, then round half up.
    const uint32_t half = magnitude < 0x1p-14F ? static_cast<uint32_t>(magnitude * 0x1p24F)
                                               : (BitCast<uint32_t>(magnitude) >> 13) - (112 << 10);
    return sign | (half + 0x40) >> 7;
  }
  if (x != x) return 0x7F;
  return sign | (family == Family::kE4m3 ? RoundMagnitude<3, 7>(magnitude)
                                         : RoundMagnitude<2, 15>(magnitude));
}

// oracle[fp8-read-f32]: quant_utils.cuh:419-429
KVFOLD_HOST_DEVICE float Fp8ToFloat(Family family, uint8_t code) {
  if (family == Family::kE5m2) return HalfToFloat(code << 8);
  const uint32_t fields = code & 0x7FU;
  const float as_e4b15 = HalfToFloat((code & 0x80U) << 8 | fields << 7);
  if (family == Family::kE4b15) return as_e4b15;
  return fields == 0x7F ? NAN : as_e4b15 * 256.0F;
}

}  // namespace kvfold

#endif  // SRC_FORMAT_FLOATS_H_
