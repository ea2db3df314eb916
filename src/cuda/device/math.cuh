// Arithmetic instructions that CUDA C++ has no name for.
#ifndef SRC_CUDA_DEVICE_MATH_CUH_
#define SRC_CUDA_DEVICE_MATH_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "src/format/floats.h"

#define KVFOLD_DEVICE __device__ __forceinline__

namespace kvfold::cuda {

#ifdef __CUDA_ARCH__
inline constexpr int kArch = __CUDA_ARCH__ / 10;
#else
inline constexpr int kArch = 0;
#endif

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

// One instruction each, without the subnormal handling of exp2f and rsqrtf.
KVFOLD_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KVFOLD_DEVICE float InverseSqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KVFOLD_DEVICE float Log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Exact, for a power of two.
KVFOLD_DEVICE float Inverse(float power_of_two) {
  return __uint_as_float((254U << 23) - __float_as_uint(power_of_two));
}

// Unlike fminf, it keeps a NaN.
KVFOLD_DEVICE float MinOrNan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// tanh.approx is off by 2^-11, which a softcap of 50 would turn into 2% of a probability.
KVFOLD_DEVICE float Tanh(float x) {
  const float square = x * x;
  const float near_zero = x + x * square * (square * (2.0F / 15) - 1.0F / 3);
  const float elsewhere = 1.0F - __fdividef(2.0F, 1.0F + Exp2(x * (2 * kLog2E)));
  return square < 0x1p-7F ? near_zero : elsewhere;
}

// For x from -1 to 1, to a relative 2e-5, with no special function.
KVFOLD_DEVICE float TanhWithinOne(float x) {
  const float square = x * x;
  return x * (0.99999309F +
              square * (-0.33298062F +
                        square * (0.13036790F + square * (-0.04481716F + square * 0.00903620F))));
}

// (x & mask) ^ flip in one instruction. The compiler would spend one on each constant.
KVFOLD_DEVICE uint32_t MaskAndFlip(uint32_t x, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(x) : "r"(mask), "r"(flip));
  return x;
}

// Bits of `a` where the mask is set, and of `b` elsewhere.
KVFOLD_DEVICE uint32_t SelectBits(uint32_t mask, uint32_t a, uint32_t b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(a) : "r"(b), "r"(mask));
  return a;
}

// Four of the eight bytes, from byte `first` % 4 on. A funnel shift would need first * 8.
KVFOLD_DEVICE uint32_t WordAtByte(uint32_t low, uint32_t high, uint32_t first) {
  asm("prmt.b32.f4e %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(first));
  return low;
}

// The 16-bit float types that tensor cores multiply. A register holds a pair, the first one low.
enum class Operand : uint8_t { kF16, kBf16 };

template <Operand kType = Operand::kF16>
KVFOLD_DEVICE uint32_t PackPair(float low, float high) {
  if constexpr (kType == Operand::kF16) return BitCast<uint32_t>(__floats2half2_rn(low, high));
  return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
}

template <Operand kType>
KVFOLD_DEVICE float2 UnpackPair(uint32_t pair) {
  if constexpr (kType == Operand::kF16) return __half22float2(BitCast<__half2>(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

// What rounding to a bf16 pair leaves over, as a second pair.
KVFOLD_DEVICE uint32_t Bf16Remainder(float low, float high) {
  const float2 rounded = UnpackPair<Operand::kBf16>(PackPair<Operand::kBf16>(low, high));
  return PackPair<Operand::kBf16>(low - rounded.x, high - rounded.y);
}

// c += a * b for a 16x16 and a 16x8 matrix. Lane 4g + t holds
//   a: rows g and g + 8 at columns 2t and 2t + 1, then the same at columns 2t + 8 and 2t + 9
//   b: column g at rows 2t and 2t + 1, then at rows 2t + 8 and 2t + 9
//   c: columns 2t and 2t + 1 of row g, then of row g + 8
template <Operand kType = Operand::kF16>
KVFOLD_DEVICE void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define KVFOLD_MMA(type)                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == Operand::kF16) {  // NOLINT(bugprone-branch-clone): the strings differ.
    KVFOLD_MMA("f16");
  } else {
    KVFOLD_MMA("bf16");
  }
#undef KVFOLD_MMA
}

// Tensor cores cut an f32 to its first 11 bits. Multiplying by this first makes that cut unbiased,
// and changes nothing for a number that has no more bits.
inline constexpr float kTf32Rounding = 1 + 0.72F * 0x1p-11F;

// c += a * b for a 16x8 and an 8x8 matrix of tf32. c is as for Mma, and lane 4g + t holds
//   a: rows g and g + 8 at column t, then the same at column t + 4
//   b: column g at row t, then at row t + 4
KVFOLD_DEVICE void MmaTf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  const auto bits = [](float x) { return __float_as_uint(x); };
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b0)),
        "r"(bits(b1)));
}

// Transposes an 8x8 matrix of pairs, which turns half of one MMA's result into the next one's b.
KVFOLD_DEVICE uint32_t Transpose(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_MATH_CUH_
