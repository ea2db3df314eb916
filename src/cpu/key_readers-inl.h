// Key readers. Each turns one chunk of kStripLanes keys into steps of a panel, a key to a lane.
#if defined(SRC_CPU_KEY_READERS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_KEY_READERS_INL_H_
#undef SRC_CPU_KEY_READERS_INL_H_
#else
#define SRC_CPU_KEY_READERS_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/multiply-inl.h"
#include "src/cpu/sizes.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

enum class KeyOrder : uint8_t {
  kInOrder,
  // Such that InterleaveLower takes the first kLanes keys, and InterleaveUpper the others.
  kForInterleave,
};

inline constexpr int kWordsPerBlock = kBlockBytes / 2;

// Transposes kBlockBytes of each key, and calls emit(w, word w of every key) for its 16-bit words.
template <KeyOrder kOrder, class Emit>
HWY_INLINE void TransposeWords(const uint8_t* const* keys, int64_t offset, const Emit& emit) {
  constexpr hn::Repartition<uint64_t, F32Tag> kU64;
  const auto load = [&](int lane) HWY_ATTR {
    return LoadBlocks(kU16, [&](int block) {
      const bool in_order = kOrder == KeyOrder::kInOrder;
      return keys[in_order ? 8 * block + lane : lane / 4 * kLanes + 4 * block + lane % 4] + offset;
    });
  };
  U32s quads[2][4];  // Two words of four keys.
  HWY_UNROLL(2)
  for (int half = 0; half < 2; ++half) {
    U32s pairs[2][2];  // Four words of two keys.
    HWY_UNROLL(2)
    for (int i = 0; i < 2; ++i) {
      const U16s a = load(4 * half + 2 * i);
      const U16s b = load(4 * half + 2 * i + 1);
      pairs[i][0] = hn::BitCast(kU32, hn::InterleaveLower(kU16, a, b));
      pairs[i][1] = hn::BitCast(kU32, hn::InterleaveUpper(kU16, a, b));
    }
    HWY_UNROLL(2)
    for (int i = 0; i < 2; ++i) {
      quads[half][2 * i] = hn::InterleaveLower(kU32, pairs[0][i], pairs[1][i]);
      quads[half][2 * i + 1] = hn::InterleaveUpper(kU32, pairs[0][i], pairs[1][i]);
    }
  }
  HWY_UNROLL(4)
  for (int i = 0; i < 4; ++i) {
    const auto a = hn::BitCast(kU64, quads[0][i]);
    const auto b = hn::BitCast(kU64, quads[1][i]);
    emit(2 * i, hn::BitCast(kI16, hn::InterleaveLower(kU64, a, b)));
    emit(2 * i + 1, hn::BitCast(kI16, hn::InterleaveUpper(kU64, a, b)));
  }
}

template <typename Lane>
HWY_INLINE void StoreInterleaved(I16s low, I16s high, Lane* strip) {
  StoreBytes(hn::InterleaveLower(kI16, low, high), strip);
  StoreBytes(hn::InterleaveUpper(kI16, low, high), strip + kLanes);
}

inline void ReadF32Keys(const uint8_t* const* keys, int offset, float* panel) {
  for (int i = 0; i < kChunkDim; i += kWordsPerBlock / 2) {
    I16s low = hn::Zero(kI16);
    TransposeWords<KeyOrder::kForInterleave>(keys, offset + 4 * i, [&](int w, I16s word) HWY_ATTR {
      if (w % 2 == 1) StoreInterleaved(low, word, panel + (i + w / 2) * kStripLanes);
      low = word;
    });
  }
}

inline void ReadBf16Keys(const uint8_t* const* keys, int offset, float* panel) {
  for (int i = 0; i < kChunkDim; i += kWordsPerBlock) {
    TransposeWords<KeyOrder::kForInterleave>(keys, offset + 2 * i, [&](int w, I16s word) HWY_ATTR {
      StoreInterleaved(hn::Zero(kI16), word, panel + (i + w) * kStripLanes);
    });
  }
}

inline void ReadF16Keys(const uint8_t* const* keys, int offset, hwy::float16_t* panel) {
  for (int i = 0; i < kChunkDim; i += kWordsPerBlock) {
    TransposeWords<KeyOrder::kInOrder>(keys, offset + 2 * i, [&](int w, I16s word) HWY_ATTR {
      StoreBytes(word, panel + (i + w) * kStripLanes);
    });
  }
}

// The signed low (0) or high (1) byte of each word, times a factor.
template <int kByte, int kFactor>
HWY_INLINE I16s ScaledByte(I16s words) {
  const U8s factors = hn::BitCast(kU8, hn::Set(kU16, kFactor << 8 * kByte));
  return hn::SatWidenMulPairwiseAdd(kI16, factors,
                                    hn::BitCast(hn::Repartition<int8_t, F32Tag>(), words));
}

// oracle[k8v4-key-read]: triton_turboquant_decode.py:164-167
template <Coding kCoding>
void ReadFp8Keys(const uint8_t* const* keys, int offset, hwy::float16_t* panel) {
  for (int i = 0; i < kChunkDim; i += kBlockBytes) {
    TransposeWords<KeyOrder::kInOrder>(keys, offset + i, [&](int w, I16s word) HWY_ATTR {
      hwy::float16_t* strip = panel + (i + 2 * w) * kStripLanes;
      StoreBytes(Fp8ToHalves<kCoding>(ScaledByte<0, 128>(word)), strip);
      StoreBytes(Fp8ToHalves<kCoding>(ScaledByte<1, 128>(word)), strip + kStripLanes);
    });
  }
}

// oracle[q8-0-read]: ggml-quants.c:553-567
inline void ReadInt8Keys(const uint8_t* const* keys, int offset, IntegerPair* panel) {
  for (int i = 0; i < kChunkDim; i += kBlockBytes) {
    TransposeWords<KeyOrder::kForInterleave>(keys, offset + i, [&](int w, I16s word) HWY_ATTR {
      StoreInterleaved(ScaledByte<0, 1>(word), ScaledByte<1, 1>(word),
                       panel + (i / 2 + w) * kStripLanes);
    });
  }
}

// Steps pair the low nibbles of two bytes, then their high nibbles.
constexpr int CodeOfNibbleKeyTerm(int term) { return term / 4 * 4 + term % 2 * 2 + term % 4 / 2; }

// With kSumSquares, adds each key's squared levels to `squares`.
template <bool kSumSquares>
HWY_INLINE void ReadNibbleKeys(const uint8_t* const* keys, int offset,
                               const LevelTable<decltype(kI16)>& table, IntegerPair* panel,
                               F32s (&squares)[2]) {
  I32s sums[2] = {hn::Zero(kI32), hn::Zero(kI32)};
  TransposeWords<KeyOrder::kForInterleave>(keys, offset, [&](int w, I16s word) HWY_ATTR {
    table.LookUpNibbles(word, [&](int nibble, int half, I16s levels) HWY_ATTR {
      StoreBytes(levels, panel + (2 * w + nibble) * kStripLanes + half * kLanes);
      if constexpr (kSumSquares) sums[half] = MulAddPairs(levels, levels, sums[half]);
    });
  });
  HWY_UNROLL(2)
  for (int half = 0; kSumSquares && half < 2; ++half) {
    // The sums take all 32 bits, and only signed lanes convert quickly.
    const I32s halved = hn::BitCast(kI32, hn::ShiftRight<1>(hn::BitCast(kU32, sums[half])));
    squares[half] = hn::MulAdd(hn::ConvertTo(kF32, halved), hn::Set(kF32, 2), squares[half]);
  }
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_KEY_READERS_INL_H_
