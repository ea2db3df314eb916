// What the key readers and the value readers have in common.
#if defined(SRC_CPU_READER_PARTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_READER_PARTS_INL_H_
#undef SRC_CPU_READER_PARTS_INL_H_
#else
#define SRC_CPU_READER_PARTS_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/multiply-inl.h"
#include "src/cpu/tile-inl.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

HWY_INLINE Strip<F32s> LoadHalfStrip(const void* halves) {
  const auto* bytes = static_cast<const uint8_t*>(halves);
  return {LoadFloats<Coding::kF16>(kF32, bytes),
          LoadFloats<Coding::kF16>(kF32, bytes + 2 * kLanes)};
}

// Reads the f16 steps that a source of FP8 makes. They pass through memory a tick ahead of their
// use, because converting from there costs less than converting from a register.
template <Coding kCoding, class Source>
class Fp8Reader {
 public:
  using Term = float;

  // `ring` holds kStepsPerTick vectors. The source is read that many steps beyond those used.
  Fp8Reader(Source source, int16_t* ring) : source_(source), ring_(ring) {
    HWY_UNROLL(4)
    for (int phase = 0; phase < kStepsPerTick; ++phase) Refill(phase);
  }

  HWY_INLINE Strip<F32s> Read(int phase) {
    const Strip<F32s> strip = LoadHalfStrip(ring_ + phase * kStripLanes);
    Refill(phase);
    return strip;
  }

 private:
  HWY_INLINE void Refill(int phase) {
    StoreBytes(Fp8ToHalves<kCoding>(source_.ReadTimes128(phase)), ring_ + phase * kStripLanes);
  }

  Source source_;
  int16_t* ring_;
};

// Turns codes, one to a byte, into integer levels, without leaving registers.
class LevelLookup {
 public:
  explicit LevelLookup(const LevelTable& table)
      : low_(hn::LoadDup128(kU8, table.low_bytes.data())),
        high_(hn::LoadDup128(kU8, table.high_bytes.data())) {}

  // The first vector gets the lower half of each 128-bit block, and the second the upper.
  HWY_INLINE Strip<I16s> operator()(U8s codes) const {
    return BitCastStrip(
        kI16, Interleave(hn::TableLookupBytes(low_, codes), hn::TableLookupBytes(high_, codes)));
  }

 private:
  U8s low_;
  U8s high_;
};

// Reads kCount consecutive f16, one or two, at `offset` in each vector of a tile.
template <int kCount>
HWY_INLINE void GatherHalves(const TileVectors& vectors, int64_t offset,
                             float (*out)[kTileTokens]) {
  using Fields = hwy::UnsignedFromSize<2 * kCount>;
  HWY_ALIGN Fields fields[kTileTokens];
  HWY_UNROLL(8)
  for (int i = 0; i < kTileTokens; ++i) fields[i] = LoadScalar<Fields>(vectors[i] + offset);

  for (int i = 0; i < kTileTokens; i += kLanes) {
    if constexpr (kCount == 1) {
      hn::Store(LoadFloats<Coding::kF16>(kF32, fields + i), kF32, out[0] + i);
    } else {
      constexpr hn::Rebind<hwy::float16_t, F32Tag> kHalves;
      const U16s pairs = LoadBytes(kU16, fields + i);
      const auto first = hn::LowerHalf(hn::ConcatEven(kU16, pairs, pairs));
      const auto second = hn::LowerHalf(hn::ConcatOdd(kU16, pairs, pairs));
      hn::Store(hn::PromoteTo(kF32, hn::BitCast(kHalves, first)), kF32, out[0] + i);
      hn::Store(hn::PromoteTo(kF32, hn::BitCast(kHalves, second)), kF32, out[1] + i);
    }
  }
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_READER_PARTS_INL_H_
