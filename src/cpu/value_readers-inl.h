// Readers, for Multiply, of kStripLanes elements of each value in a tile. A step is one token for
// floats, and two for integers.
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
#include "src/cpu/reader_parts-inl.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

struct ValueStrip {
  const LevelTable& levels;
  const uint8_t* const* vectors;
  int offset;
  int16_t* ring;  // For an Fp8Reader.
};

// The element of a strip that one of its columns holds, counted in memory order.
inline int CodeOfValueColumn(const ChunkFormat& format, int column) {
  const bool is_minmax = format.layout.family == Family::kMinmax;
  const bool is_interleaved = format.IsFloat() ? format.coding == Coding::kBf16 : !is_minmax;
  if (is_interleaved) column = column % kLanes / 4 * 8 + column / kLanes * 4 + column % 4;
  // The low nibbles come before the high ones.
  return format.coding == Coding::kNibbles ? column % kLanes * 2 + column / kLanes : column;
}

class TokenStream {
 public:
  explicit TokenStream(const ValueStrip& values) : next_(values.vectors), offset_(values.offset) {}

  HWY_INLINE const uint8_t* Next() { return *next_++ + offset_; }

  // kLanes bytes of each of the next two tokens, in turn.
  HWY_INLINE auto NextPairInterleaved() {
    constexpr hn::Rebind<uint8_t, F32Tag> kBytes;
    constexpr hn::Twice<decltype(kBytes)> kBoth;
    const auto a = hn::LoadU(kBytes, Next());
    const auto b = hn::LoadU(kBytes, Next());
    return InterleaveBytes(kBoth, a, b);
  }

  // The same, with each byte in a 16-bit lane.
  HWY_INLINE I16s NextPairWidened() {
#if HWY_TARGET == HWY_AVX2
    // Broadcasts are free, and save a slow shuffle across 128-bit blocks.
    constexpr hn::Repartition<uint64_t, F32Tag> kU64;
    const U8s a = hn::BitCast(kU8, hn::Set(kU64, LoadScalar<uint64_t>(Next())));
    const U8s b = hn::BitCast(kU8, hn::Set(kU64, LoadScalar<uint64_t>(Next())));
    const U8s widen = hn::BitCast(kU8, hn::Iota(kU16, 0x8000));
    return hn::BitCast(kI16, hn::TableLookupBytesOr0(hn::InterleaveLower(kU8, a, b), widen));
#else
    return hn::PromoteTo(kI16, NextPairInterleaved());
#endif
  }

 private:
  template <class D, class V>
  static HWY_INLINE hn::Vec<D> InterleaveBytes(D d, V a, V b) {
    if constexpr (D().MaxBytes() <= kBlockBytes) {
      return hn::InterleaveLower(d, hn::ResizeBitCast(d, a), hn::ResizeBitCast(d, b));
    } else {
      const Strip<V> halves = Interleave(a, b);
      return hn::Combine(d, halves.second, halves.first);
    }
  }

  const uint8_t* const* next_;
  int64_t offset_;
};

// f32, bf16 or f16.
template <Coding kCoding>
class FloatValues {
 public:
  using Term = float;
  static constexpr int kFusedRows = kCoding == Coding::kF32 ? 0 : 2 * kGroupRows;

  explicit FloatValues(const ValueStrip& values) : tokens_(values) {}

  HWY_INLINE Strip<F32s> Read(int /*phase*/) {
    const uint8_t* bytes = tokens_.Next();
    if constexpr (kCoding == Coding::kF16) {
      return LoadHalfStrip(bytes);
    } else if constexpr (kCoding == Coding::kBf16) {
      return BitCastStrip(kF32, Interleave(hn::Zero(kI16), LoadBytes(kI16, bytes)));
    } else {
      return {LoadBytes(kF32, bytes), LoadBytes(kF32, bytes + kLanes * sizeof(float))};
    }
  }

 private:
  TokenStream tokens_;
};

struct Fp8ValueBytes {
  TokenStream tokens;

  HWY_INLINE I16s ReadTimes128(int /*phase*/) {
    return hn::ShiftLeft<7>(LoadWidened<int8_t>(kI16, tokens.Next()));
  }
};

template <Coding kCoding>
struct Fp8Values : Fp8Reader<kCoding, Fp8ValueBytes> {
  static constexpr int kFusedRows = kCoding == Coding::kE4m3 ? kGroupRows : 0;
  static_assert(kStepsPerTick <= kSpareTokens);

  explicit Fp8Values(const ValueStrip& values)
      : Fp8Reader<kCoding, Fp8ValueBytes>({TokenStream(values)}, values.ring) {}
};

class Int8Values {
 public:
  using Term = int16_t;
  static constexpr int kFusedRows = 2 * kGroupRows;

  explicit Int8Values(const ValueStrip& values) : tokens_(values) {}

  HWY_INLINE Strip<I16s> Read(int /*phase*/) {
    const I16s a = LoadWidened<int8_t>(kI16, tokens_.Next());
    return Interleave(a, LoadWidened<int8_t>(kI16, tokens_.Next()));
  }

 private:
  TokenStream tokens_;
};

// oracle[turbo-read]: ggml-turbo-quant.c:339-352
class NibbleValues {
 public:
  using Term = int16_t;
  static constexpr int kFusedRows = kGroupRows;

  explicit NibbleValues(const ValueStrip& values) : tokens_(values), look_up_(values.levels) {}

  HWY_INLINE Strip<I16s> Read(int /*phase*/) {
    const auto bytes = tokens_.NextPairInterleaved();
    const auto high = hn::ShiftRight<4>(hn::BitCast(hn::Rebind<uint16_t, F32Tag>(), bytes));
    const U8s codes = hn::Combine(kU8, hn::BitCast(hn::Half<decltype(kU8)>(), high), bytes);
    return look_up_(hn::And(codes, hn::Set(kU8, 0xF)));
  }

 private:
  TokenStream tokens_;
  LevelLookup look_up_;
};

// Uniform codes need no table, nor even a mask: it reads whole bytes and their high nibbles, and
// Separate takes the one sum from the other.
// oracle[minmax-read]: triton_turboquant_decode.py:236-299
class MinmaxValues {
 public:
  using Term = int16_t;
  static constexpr int kFusedRows = 2 * kGroupRows;

  explicit MinmaxValues(const ValueStrip& values) : tokens_(values) {}

  HWY_INLINE Strip<I16s> Read(int /*phase*/) {
    const I16s bytes = tokens_.NextPairWidened();
    return {bytes, hn::ShiftRight<4>(bytes)};
  }

  // Gives the sums of the low and the high nibbles, each less `middle`.
  static HWY_INLINE Strip<I32s> Separate(Strip<I32s> sums, I32s middle) {
    return {hn::Sub(hn::Sub(sums.first, hn::ShiftLeft<4>(sums.second)), middle),
            hn::Sub(sums.second, middle)};
  }

 private:
  TokenStream tokens_;
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_VALUE_READERS_INL_H_
