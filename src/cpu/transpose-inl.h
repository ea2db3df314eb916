// Transposes kStripLanes keys as 16-bit words, whatever their codec, so that each key has a lane
// and no sum ever crosses lanes.
#if defined(SRC_CPU_TRANSPOSE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_TRANSPOSE_INL_H_
#undef SRC_CPU_TRANSPOSE_INL_H_
#else
#define SRC_CPU_TRANSPOSE_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/multiply-inl.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

enum class KeyOrder : uint8_t {
  kInOrder,
  // Such that InterleaveLower takes the first kLanes keys, and InterleaveUpper the others.
  kForInterleave,
};

// Transposes kBlockBytes of each key, and calls emit(words) for each vector in turn.
template <KeyOrder kOrder, class Emit>
HWY_INLINE void TransposeBlock(const uint8_t* const* keys, int64_t offset, const Emit& emit) {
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
    emit(hn::BitCast(kU8, hn::InterleaveLower(kU64, a, b)));
    emit(hn::BitCast(kU8, hn::InterleaveUpper(kU64, a, b)));
  }
}

template <KeyOrder kOrder, class Emit>
HWY_INLINE void ForEachWord(const ChunkFormat& format, const uint8_t* const* keys,
                            const Emit& emit) {
  const int chunks = format.chunks;
  const int chunk_bytes = format.ChunkBytes();
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const int offset = format.offset[chunk];
    for (int i = 0; i < chunk_bytes; i += kBlockBytes)
      TransposeBlock<kOrder>(keys, offset + i, emit);
  }
}

HWY_INLINE void Append(U8s bytes, int16_t*& words) {
  StoreBytes(bytes, words);
  words += kStripLanes;
}

// Writes a vector for each word of the keys' chunks.
template <KeyOrder kOrder>
HWY_NOINLINE void TransposeWords(const ChunkFormat& format, const uint8_t* const* keys,
                                 int16_t* words) {
  ForEachWord<kOrder>(format, keys, [&](U8s bytes) HWY_ATTR { Append(bytes, words); });
}

// Like TransposeWords, in order. Returns whether any byte is a NaN.
HWY_NOINLINE inline bool TransposeE4m3(const ChunkFormat& format, const uint8_t* const* keys,
                                       int16_t* words) {
  U8s largest = hn::Zero(kU8);
  ForEachWord<KeyOrder::kInOrder>(format, keys, [&](U8s bytes) HWY_ATTR {
    Append(bytes, words);
    largest = InRegister(hn::Max(largest, hn::Add(bytes, bytes)));  // Doubling drops the sign.
  });
  return !hn::AllFalse(kU8, hn::Eq(largest, hn::Set(kU8, 0xFE)));
}

// Writes two vectors for each word: its low nibbles and its high ones, each in a byte.
HWY_NOINLINE inline void TransposeNibbles(const ChunkFormat& format, const uint8_t* const* keys,
                                          int16_t* words) {
  ForEachWord<KeyOrder::kForInterleave>(format, keys, [&](U8s bytes) HWY_ATTR {
    Append(hn::And(bytes, hn::Set(kU8, 0xF)), words);
    Append(hn::ShiftRight<4>(bytes), words);
  });
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_TRANSPOSE_INL_H_
