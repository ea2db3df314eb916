// Value readers. Each turns one chunk of a tile's values into a panel, an element to a lane. A step
// is one token for floats, and two for integers.
#if defined(SRC_CPU_VALUE_READERS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_VALUE_READERS_INL_H_
#undef SRC_CPU_VALUE_READERS_INL_H_
#else
#define SRC_CPU_VALUE_READERS_INL_H_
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

template <Coding kCoding>
void ReadWideValues(const uint8_t* const* values, int count, int64_t offset, float* panel) {
  constexpr int kBytes = kCoding == Coding::kF32 ? 4 : 2;
  for (int token = 0; token < count; ++token, panel += kChunkDim) {
    const uint8_t* bytes = values[token] + offset;
    HWY_UNROLL(4)
    for (int i = 0; i < kChunkDim; i += kLanes) {
      hn::Store(LoadFloats<kCoding>(kF32, bytes + i * kBytes), kF32, panel + i);
    }
  }
}

template <Coding kCoding>
void ReadHalfValues(const uint8_t* const* values, int count, int64_t offset,
                    hwy::float16_t* panel) {
  HWY_UNROLL(2)
  for (int token = 0; token < count; ++token, panel += kChunkDim) {
    const uint8_t* bytes = values[token] + offset;
    HWY_UNROLL(4)
    for (int i = 0; i < kChunkDim; i += 2 * kLanes) {
      if constexpr (kCoding == Coding::kF16) {
        StoreBytes(LoadBytes(kI16, bytes + 2 * i), panel + i);
      } else {
        StoreBytes(LoadFp8AsHalves<kCoding>(kI16, bytes + i), panel + i);
      }
    }
  }
}

// A chunk of nibbles fills no more than 256 bits, so the integer readers use no wider vectors. Each
// writes a step as four quarters.
inline constexpr int kQuarterLanes = kChunkDim / 4;
using QuarterTag = hn::CappedTag<int16_t, 2 * kQuarterLanes>;
inline constexpr QuarterTag kQuarter;
using Quarter = hn::Vec<QuarterTag>;

// Calls read(first token's chunk, second token's chunk, lane, step + lane) to fill each quarter.
template <class Read>
HWY_INLINE void ForEachTokenPair(const uint8_t* const* values, int count, int64_t offset,
                                 IntegerPair* panel, const Read& read) {
  HWY_UNROLL(2)
  for (int token = 0; token < count; token += 2, panel += kChunkDim) {
    const uint8_t* first = values[token] + offset;
    const uint8_t* second = values[token + 1] + offset;
    HWY_UNROLL(2)
    for (int lane = 0; lane < kQuarterLanes; lane += static_cast<int>(hn::MaxLanes(kQuarter)) / 2) {
      read(first, second, lane, panel + lane);
    }
  }
}

// Which of 16 bytes a column holds, once an interleave has split them between two quarters.
constexpr int ByteOfInterleavedColumn(int column) {
  return column % kQuarterLanes / 4 * 8 + column / kQuarterLanes % 2 * 4 + column % 4;
}

constexpr int CodeOfInt8Column(int column) {
  return column / 16 * 16 + ByteOfInterleavedColumn(column);
}

inline void ReadInt8Values(const uint8_t* const* values, int count, int offset,
                           IntegerPair* panel) {
  const auto read = [](const uint8_t* a, const uint8_t* b, int lane, IntegerPair* out) HWY_ATTR {
    HWY_UNROLL(2)
    for (int i = 0; i < kChunkDim; i += 2 * kQuarterLanes) {
      const Quarter first = LoadWidened<int8_t>(kQuarter, a + i + 2 * lane);
      const Quarter second = LoadWidened<int8_t>(kQuarter, b + i + 2 * lane);
      StoreBytes(hn::InterleaveLower(kQuarter, first, second), out + i);
      StoreBytes(hn::InterleaveUpper(kQuarter, first, second), out + i + kQuarterLanes);
    }
  };
  ForEachTokenPair(values, count, offset, panel, read);
}

constexpr int CodeOfLevelColumn(int column) {
  return 2 * ByteOfInterleavedColumn(column) + column / 16;
}

// oracle[turbo-read]: ggml-turbo-quant.c:339-352
inline void ReadLevelValues(const uint8_t* const* values, int count, int offset,
                            const IntegerLevels& levels, IntegerPair* panel) {
  const LevelTable<QuarterTag> table(levels);
  const auto read = [&](const uint8_t* a, const uint8_t* b, int lane, IntegerPair* out) HWY_ATTR {
    const Quarter bytes = hn::Or(LoadWidened<uint8_t>(kQuarter, a + 2 * lane),
                                 hn::ShiftLeft<8>(LoadWidened<uint8_t>(kQuarter, b + 2 * lane)));
    table.LookUpNibbles(bytes, [&](int nibble, int half, Quarter pairs) HWY_ATTR {
      StoreBytes(pairs, out + (2 * nibble + half) * kQuarterLanes);
    });
  };
  ForEachTokenPair(values, count, offset, panel, read);
}

constexpr int CodeOfMinmaxColumn(int column) {
  return column % kQuarterLanes * 4 + column / kQuarterLanes;
}

// Uniform codes need no table.
// oracle[minmax-read]: triton_turboquant_decode.py:236-299
inline void ReadMinmaxValues(const uint8_t* const* values, int count, int offset, int bits,
                             IntegerPair* panel) {
  static constexpr hn::Repartition<uint32_t, QuarterTag> kPairs;
  static constexpr hn::RebindToUnsigned<QuarterTag> kWords;
  const auto middle = hn::Set(kWords, MiddleCode(bits));
  const auto read = [&](const uint8_t* a, const uint8_t* b, int lane, IntegerPair* out) HWY_ATTR {
    const auto words =
        hn::BitCast(kWords, hn::Or(LoadWidened<uint16_t>(kPairs, a + 2 * lane),
                                   hn::ShiftLeft<16>(LoadWidened<uint16_t>(kPairs, b + 2 * lane))));
    const auto nibble = hn::Set(kWords, 0xF);
    StoreBytes(hn::Sub(hn::And(words, nibble), middle), out);
    StoreBytes(hn::Sub(hn::And(hn::ShiftRight<4>(words), nibble), middle), out + kQuarterLanes);
    StoreBytes(hn::Sub(hn::And(hn::ShiftRight<8>(words), nibble), middle), out + 2 * kQuarterLanes);
    StoreBytes(hn::Sub(hn::ShiftRight<12>(words), middle), out + 3 * kQuarterLanes);
  };
  ForEachTokenPair(values, count, offset, panel, read);
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_VALUE_READERS_INL_H_
