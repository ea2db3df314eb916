// The reader of minmax, q8_0 and q4_0. Sums of codes that are all positive would cancel against the
// minimum and lose their precision, so it gives each code less the middle one.
#ifndef SRC_CUDA_CODECS_UNIFORM_READER_CUH_
#define SRC_CUDA_CODECS_UNIFORM_READER_CUH_

#include <cstdint>

#include "src/cuda/codecs/source.cuh"
#include "src/format/layout.h"

namespace kvfold::cuda {

constexpr int MiddleCode(int bits) { return 1 << (bits - 1); }
constexpr int LargestCode(int bits) { return (1 << bits) - 1; }

// What turns element `index` of AcrossUncentred into its code.
KVFOLD_DEVICE float UnitOfUncentred(int bits, int index) {
  return __uint_as_float((127U + 24 - index * bits % 8) << 23);
}

// What the middle code of a minmax vector stands for.
KVFOLD_DEVICE float MiddleValue(const Source& source, Place vector) {
  const float2 step_and_minimum = __half22float2(source.Scales(vector, 0));
  return fmaf(step_and_minimum.x, static_cast<float>(MiddleCode(source.bits)), step_and_minimum.y);
}

template <Family kFamily, int kBits>
struct UniformReader {
  static constexpr bool kIsBlock = kFamily == Family::kBlockInt;
  // q4_0's consecutive codes are a byte apart: a block's first half is in the low nibbles.
  static constexpr int kStride = kIsBlock ? 8 : kBits;

  template <int kCount>
  using Codes = Run<kCount * kStride / 8>;

  // oracle[q4-0-read]: ggml-quants.c:459-477
  template <int kCount>
  static KVFOLD_DEVICE Codes<kCount> Load(const Source& source, Place vector, int chunk,
                                          int first) {
    constexpr int kBytes = kCount * kStride / 8;
    if constexpr (kIsBlock) {
      constexpr int kCodeBytes = kIntBlockDim * kBits / 8;
      const Place codes = vector + chunk * (kBlockHeaderBytes + kCodeBytes) + kBlockHeaderBytes;
      const auto index = static_cast<uint32_t>(first);
      Codes<kCount> run = LoadRun<kBytes>(codes + index % kCodeBytes);
      if constexpr (kBits == 4) {
#pragma unroll
        for (uint32_t& word : run.words) word >>= index / kCodeBytes * 4;
      }
      return run;
    } else {
      return LoadRun<kBytes>(vector + (chunk * kTurboBlockDim + first) / 8 * kBits,
                             source.even && kBytes % 2 == 0);
    }
  }

  template <int kCount>
  static KVFOLD_DEVICE void Along(const Source& /*source*/, const Codes<kCount>& codes,
                                  uint32_t (&pairs)[kCount / 2]) {
    constexpr int kLast = Codes<kCount>::kWords - 1;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int low = 2 * i * kStride;
      const int high = low + kStride;
      const int word = low / 32;
      const uint32_t selector =
          0x1010 + 0x11 * (low / 8 - 4 * word) + 0x1100 * (high / 8 - 4 * word);
      const uint32_t windows =
          __byte_perm(codes.words[word], codes.words[min(word + 1, kLast)], selector);
      pairs[i] = Centred(windows, low % 8, high % 8);
    }
  }

  // oracle[minmax-read]: triton_turboquant_decode.py:236-299
  template <int kCount>
  static KVFOLD_DEVICE void Across(const Source& /*source*/, const Codes<kCount>& a,
                                   const Codes<kCount>& b, uint32_t (&pairs)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pairs[i] =
          Centred(Windows(a.words, b.words, i * kStride / 8), i * kStride % 8, i * kStride % 8);
    }
  }

  // Across, in half the instructions: a code that is masked where it lies is a subnormal f16, which
  // UnitOfUncentred turns into the code. Mirrored codes count down from the largest.
  template <int kCount>
  static KVFOLD_DEVICE void AcrossUncentred(const Codes<kCount>& a, const Codes<kCount>& b,
                                            bool mirrored, uint32_t (&pairs)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t windows = Windows(a.words, b.words, i * kStride / 8);
      pairs[i] =
          (mirrored ? ~windows : windows) & (LargestCode(kBits) * 0x10001U << i * kStride % 8);
    }
  }

 private:
  // The 16 bits from a byte on, of a and above them of b.
  template <int kWords>
  static KVFOLD_DEVICE uint32_t Windows(const uint32_t (&a)[kWords], const uint32_t (&b)[kWords],
                                        int byte) {
    const int word = byte / 4;
    if (byte % 4 < 3) return __byte_perm(a[word], b[word], 0x5410 + 0x1111 * (byte % 4));
    if (8 % kStride == 0) return __byte_perm(a[word], b[word], 0x7733);
    const int next = min(word + 1, kWords - 1);
    return __byte_perm(__funnelshift_r(a[word], a[next], 24), __funnelshift_r(b[word], b[next], 24),
                       0x5410);
  }

  // An f16 from 1024 to 2048 counts its mantissa in ones, so a code needs no shift to become one.
  static KVFOLD_DEVICE uint32_t Centred(uint32_t windows, int low_position, int high_position) {
    constexpr uint32_t kCode = LargestCode(kBits);
    constexpr uint32_t kTwosComplement = kBits == 8 ? 0x80 : 0;
    const uint32_t offset_codes =
        MaskAndFlip(windows, kCode << low_position | kCode << (16 + high_position),
                    (0x6400 | kTwosComplement) * 0x10001);
    const float low = 1.0F / static_cast<float>(1 << low_position);
    const float high = 1.0F / static_cast<float>(1 << high_position);
    return BitCast<uint32_t>(__hfma2(
        BitCast<__half2>(offset_codes), __floats2half2_rn(low, high),
        __floats2half2_rn(-1024 * low - MiddleCode(kBits), -1024 * high - MiddleCode(kBits))));
  }
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_UNIFORM_READER_CUH_
