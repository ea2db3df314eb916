// The reader of mse and turbo codes: one lookup in shared memory for each pair.
#ifndef SRC_CUDA_CODECS_CODEBOOK_READER_CUH_
#define SRC_CUDA_CODECS_CODEBOOK_READER_CUH_

#include <cstdint>

#include "src/cuda/codecs/reader_shape.h"
#include "src/cuda/codecs/source.cuh"
#include "src/cuda/device/warp.cuh"
#include "src/format/layout.h"

namespace kvfold::cuda {

constexpr bool HasHighPlane(Family family, int bits) {
  return family == Family::kTurbo && bits == 3;
}

// The whole block fills the table. A row's index is its two codes' bits as they lie in memory: the
// first code, the second, and then their high bits if those are kept apart.
KVFOLD_DEVICE void FillPairTable(uint32_t table, const Layout& layout) {
  if (!IsRotated(layout.family)) return;
  constexpr int kPieces = kPairTableRowBytes / 16;
  const int low_bits = HasHighPlane(layout.family, layout.bits) ? 2 : layout.bits;
#pragma unroll 1
  for (uint32_t row = threadIdx.x; row < 1U << 2 * layout.bits; row += blockDim.x) {
    const auto level = [&](int which) {
      const uint32_t low = row >> which * low_bits & ((1U << low_bits) - 1);
      const uint32_t high = row >> (2 * low_bits + which) & 1;
      return layout.codebook.levels[low | high << low_bits];
    };
    const uint32_t pair = PackPair(level(0), level(1));
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {  // Each row starts at another piece, and so in other banks.
      Shared<uint4>(table + row * kPairTableRowBytes + (row + i) % kPieces * 16) = {pair, pair,
                                                                                    pair, pair};
    }
  }
}

// A run of kWidth-bit fields, each of which moves an address by kUnit. dp4a picks a byte, scales it
// and adds it in one instruction, on a pipe that the shifts and masks do not use. A field that
// straddles bytes, or whose weight would not fit one, is taken from the run shifted by a nibble.
template <int kWidth, int kUnit>
struct Fields {
  static constexpr int Shift(int field) {
    const int position = field * kWidth % 8;
    if (position + kWidth > 8) return 4;
    return kUnit >> position > 0xFF ? -4 : 0;
  }

  static constexpr int Bit(int field) { return field * kWidth - Shift(field); }

  // Fields that lie in different bytes of a word share one mask.
  static constexpr uint32_t Mask(int field, int fields) {
    uint32_t mask = 0;
    for (int other = 0; other < fields; ++other) {
      if (Shift(other) == Shift(field) && Bit(other) / 32 == Bit(field) / 32 &&
          (kWidth > 4 || Bit(other) % 8 == Bit(field) % 8)) {
        mask |= ((1U << kWidth) - 1) << Bit(other) % 32;
      }
    }
    return mask;
  }

  template <int kField, int kBytes>
  static KVFOLD_DEVICE uint32_t Add(uint32_t address, const Run<kBytes>& run) {
    constexpr int kBit = Bit(kField);
    constexpr int kWord = kBit / 32;
    constexpr int kNext = kWord + 1 < Run<kBytes>::kWords ? kWord + 1 : kWord;
    constexpr uint32_t kMask = Mask(kField, Run<kBytes>::kWords * 32 / kWidth);
    constexpr uint32_t kWeights = static_cast<uint32_t>(kUnit >> kBit % 8) << kBit % 32 / 8 * 8;
    uint32_t word = run.words[kWord];
    if constexpr (Shift(kField) > 0) word = __funnelshift_r(word, run.words[kNext], 4);
    if constexpr (Shift(kField) < 0) word <<= 4;
    return __dp4a(word & kMask, kWeights, address);
  }
};

// The codes of two vectors, as one run of their even elements and one of their odd ones.
template <int kWidth, int kBytes>
KVFOLD_DEVICE void Interleave(const Run<kBytes>& a, const Run<kBytes>& b, Run<kBytes>& even,
                              Run<kBytes>& odd) {
  static_assert(8 % (2 * kWidth) == 0, "no value codec packs codebook codes across bytes");
  constexpr uint32_t kEvenFields = 0xFFFFFFFFU / ((1U << kWidth) + 1);
#pragma unroll
  for (int i = 0; i < Run<kBytes>::kWords; ++i) {
    even.words[i] = SelectBits(kEvenFields, a.words[i], b.words[i] << kWidth);
    odd.words[i] = SelectBits(kEvenFields, a.words[i] >> kWidth, b.words[i]);
  }
}

template <Family kFamily, int kBits>
struct CodebookReader {
  static constexpr bool kHasHighPlane = HasHighPlane(kFamily, kBits);
  static constexpr int kLowBits = kHasHighPlane ? 2 : kBits;

  template <int kCount>
  struct Codes {
    Run<kCount * kLowBits / 8> low;
    Run<kCount / 8> high;
  };

  template <int kCount>
  static KVFOLD_DEVICE Codes<kCount> Load(const Source& source, Place vector, int chunk,
                                          int first) {
    constexpr int kChunkBytes = kTurboBlockDim * kBits / 8;
    if constexpr (kFamily == Family::kTurbo) {
      vector.offset += chunk * (kBlockHeaderBytes + kChunkBytes) + kBlockHeaderBytes;
    } else {
      // A vector shorter than the chunk repeats, so that its squares add up to a known multiple.
      vector.offset += chunk * kChunkBytes;
      if (source.coded_dim < kTurboBlockDim) first &= source.coded_dim - 1;
    }
    constexpr int kLowBytes = kCount * kLowBits / 8;
    Codes<kCount> codes = {
        LoadRun<kLowBytes>(vector + first / 8 * kLowBits, source.even && kLowBytes % 2 == 0), {}};
    if constexpr (kHasHighPlane) {
      const Place high = vector + kTurboLowPlaneBytes + first / 8;
      if (kCount == 16 && source.even) {
        codes.high.words[0] = Shared<uint16_t>(high.Address());
      } else {
        codes.high = LoadRun<kCount / 8>(high);
      }
    }
    return codes;
  }

  // oracle[mse-read]: triton_turboquant_decode.py:178-223
  template <int kCount>
  static KVFOLD_DEVICE void Along(const Source& source, const Codes<kCount>& codes,
                                  uint32_t (&pairs)[kCount / 2]) {
    Unrolled<kCount / 2>([&](auto i) {
      using Low = Fields<2 * kLowBits, kPairTableRowBytes>;
      uint32_t address = Low::template Add<i>(source.table, codes.low);
      if constexpr (kHasHighPlane) {
        address =
            Fields<2, (kPairTableRowBytes << 2 * kLowBits)>::template Add<i>(address, codes.high);
      }
      pairs[i] = Shared<uint32_t>(address);
    });
  }

  template <int kCount>
  static KVFOLD_DEVICE void Across(const Source& source, const Codes<kCount>& a,
                                   const Codes<kCount>& b, uint32_t (&pairs)[kCount]) {
    Codes<kCount> by_parity[2];
    Interleave<kLowBits>(a.low, b.low, by_parity[0].low, by_parity[1].low);
    Interleave<1>(a.high, b.high, by_parity[0].high, by_parity[1].high);
#pragma unroll
    for (int parity = 0; parity < 2; ++parity) {
      uint32_t found[kCount / 2];
      Along<kCount>(source, by_parity[parity], found);
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) pairs[2 * i + parity] = found[i];
    }
  }
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_CODEBOOK_READER_CUH_
