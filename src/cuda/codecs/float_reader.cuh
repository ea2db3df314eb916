// The reader of f16, bf16 and FP8.
#ifndef SRC_CUDA_CODECS_FLOAT_READER_CUH_
#define SRC_CUDA_CODECS_FLOAT_READER_CUH_

#include <cuda_fp8.h>

#include <cstdint>

#include "src/cuda/codecs/source.cuh"
#include "src/format/layout.h"

namespace kvfold::cuda {

template <Family kFamily, int kBits>
struct FloatReader {
  template <int kCount>
  using Codes = Run<kCount * kBits / 8>;

  template <int kCount>
  static KVFOLD_DEVICE Codes<kCount> Load(const Source& source, Place vector, int chunk,
                                          int first) {
    constexpr int kBytes = kCount * kBits / 8;
    const Place place = vector + (chunk * kTurboBlockDim + first) * (kBits / 8);
    return source.aligned ? LoadAlignedRun<kBytes>(place.Address()) : LoadRun<kBytes>(place);
  }

  // Bytes past a vector's end may spell NaN, which a zero in the query would not cancel.
  template <int kCount>
  static KVFOLD_DEVICE void KeepFirst(Codes<kCount>& codes, int elements) {
#pragma unroll
    for (int i = 0; i < Codes<kCount>::kWords; ++i) {
      codes.words[i] &= __funnelshift_lc(~0U, 0, max(elements * kBits - 32 * i, 0));
    }
  }

  template <int kCount>
  static KVFOLD_DEVICE void Along(const Source& /*source*/, const Codes<kCount>& codes,
                                  uint32_t (&pairs)[kCount / 2]) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      pairs[i] = kBits == 16 ? codes.words[i * kBits / 16] : WidenFp8(codes.words[i / 2], i % 2);
    }
  }

  template <int kCount>
  static KVFOLD_DEVICE void Across(const Source& /*source*/, const Codes<kCount>& a,
                                   const Codes<kCount>& b, uint32_t (&pairs)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t from_a = a.words[i * kBits / 32];
      const uint32_t from_b = b.words[i * kBits / 32];
      pairs[i] = kBits == 16
                     ? __byte_perm(from_a, from_b, i % 2 == 0 ? 0x5410 : 0x7632)
                     : WidenFp8(__byte_perm(from_a, from_b, i % 4 < 2 ? 0x5140 : 0x7362), i % 2);
    }
  }

 private:
  // The two codes in one half of a word, as f16.
  // oracle[fp8-read-f32]: quant_utils.cuh:419-429
  static KVFOLD_DEVICE uint32_t WidenFp8(uint32_t word, int half) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if constexpr (kFamily == Family::kE4m3) {
      return BitCast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(word >> 16 * half, __NV_E4M3));
    }
#endif
    const uint32_t as_e5m2 = __byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
    if constexpr (kFamily == Family::kE5m2) return as_e5m2;
    const uint32_t fields = as_e5m2 >> 1 & 0x3F803F80U;
    const uint32_t as_e4b15 = (as_e5m2 & 0x80008000U) | fields;
    if constexpr (kFamily == Family::kE4b15) return as_e4b15;
    // Only e4m3's NaN carries into the top exponent bit, which makes it an f16 NaN.
    const uint32_t with_nan = as_e4b15 | ((fields + 0x00800080U) & 0x40004000U);
    return BitCast<uint32_t>(__hmul2(BitCast<__half2>(with_nan), __float2half2_rn(256.0F)));
  }
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_FLOAT_READER_CUH_
