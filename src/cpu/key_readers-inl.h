// Readers, for Multiply, of a strip of keys that their kTranspose has laid out.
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
#include "src/cpu/reader_parts-inl.h"
#include "src/cpu/transpose-inl.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

struct KeyStrip {
  const LevelTable& levels;
  const int16_t* words;
  int16_t* ring;  // For an Fp8Reader.
};

// Gives each vector of words kRepeats times.
template <int kRepeats>
class WordStream {
 public:
  explicit WordStream(const KeyStrip& keys) : next_(keys.words) {}

  HWY_INLINE const int16_t* Address(int phase) {
    const int16_t* words = next_;
    if (phase % kRepeats == kRepeats - 1) next_ += kStripLanes;
    return words;
  }
  HWY_INLINE I16s Read(int phase) { return hn::Load(kI16, Address(phase)); }

 private:
  const int16_t* next_;
};

// f32, bf16 or f16.
template <Coding kCoding>
class FloatKeys {
 public:
  using Term = float;
  static constexpr int kFusedRows = kCoding == Coding::kF32 ? 0 : 2 * kGroupRows;
  static constexpr auto kTranspose =
      TransposeWords < kCoding == Coding::kF16 ? KeyOrder::kInOrder : KeyOrder::kForInterleave > ;

  explicit FloatKeys(const KeyStrip& keys) : words_(keys) {}

  HWY_INLINE Strip<F32s> Read(int phase) {
    if constexpr (kCoding == Coding::kF16) return LoadHalfStrip(words_.Address(phase));
    const I16s low = kCoding == Coding::kF32 ? words_.Read(phase) : hn::Zero(kI16);
    return BitCastStrip(kF32, Interleave(low, words_.Read(phase)));
  }

 private:
  WordStream<1> words_;
};

// The signed low (0) or high (1) byte of each word, times a factor.
HWY_INLINE I16s ScaledByte(I16s words, int byte, int factor) {
  const U8s factors = hn::BitCast(kU8, hn::Set(kU16, factor << 8 * byte));
  return hn::SatWidenMulPairwiseAdd(kI16, factors,
                                    hn::BitCast(hn::Repartition<int8_t, F32Tag>(), words));
}

struct Fp8KeyBytes {
  WordStream<2> words;

  HWY_INLINE I16s ReadTimes128(int phase) { return ScaledByte(words.Read(phase), phase % 2, 128); }
};

// oracle[k8v4-key-read]: triton_turboquant_decode.py:164-167
template <Coding kCoding>
struct Fp8Keys : Fp8Reader<kCoding, Fp8KeyBytes> {
  // e4m3 that has no NaN is read as e4b15, whose fields are the same.
  static constexpr int kFusedRows = kCoding == Coding::kE4b15 ? kGroupRows : 0;
  static constexpr auto kTranspose = TransposeWords<KeyOrder::kInOrder>;

  explicit Fp8Keys(const KeyStrip& keys)
      : Fp8Reader<kCoding, Fp8KeyBytes>({WordStream<2>(keys)}, keys.ring) {}
};

// oracle[q8-0-read]: ggml-quants.c:553-567
class Int8Keys {
 public:
  using Term = int16_t;
  static constexpr int kFusedRows = 2 * kGroupRows;
  static constexpr auto kTranspose = TransposeWords<KeyOrder::kForInterleave>;

  explicit Int8Keys(const KeyStrip& keys) : words_(keys) {}

  HWY_INLINE Strip<I16s> Read(int phase) {
    const I16s words = words_.Read(phase);
    return Interleave(ScaledByte(words, 0, 1), ScaledByte(words, 1, 1));
  }

 private:
  WordStream<1> words_;
};

// Steps pair the low nibbles of two bytes, then their high nibbles.
constexpr int CodeOfNibbleKeyTerm(int term) { return term / 4 * 4 + term % 2 * 2 + term % 4 / 2; }

class NibbleKeys {
 public:
  using Term = int16_t;
  static constexpr int kFusedRows = 2 * kGroupRows;
  static constexpr auto kTranspose = TransposeNibbles;

  explicit NibbleKeys(const KeyStrip& keys) : words_(keys), look_up_(keys.levels) {}

  HWY_INLINE Strip<I16s> Read(int phase) { return look_up_(hn::BitCast(kU8, words_.Read(phase))); }

 private:
  WordStream<1> words_;
  LevelLookup look_up_;
};

// Also sums the squares of each key's levels, for mse.
class MeasuredNibbleKeys : public NibbleKeys {
 public:
  static constexpr int kFusedRows = kGroupRows;

  explicit MeasuredNibbleKeys(const KeyStrip& keys)
      : NibbleKeys(keys), sums_{hn::Zero(kI32), hn::Zero(kI32)} {}

  HWY_INLINE Strip<I16s> Read(int phase) {
    const Strip<I16s> levels = NibbleKeys::Read(phase);
    sums_ = {MulAddPairs(levels.first, levels.first, sums_.first),
             MulAddPairs(levels.second, levels.second, sums_.second)};
    return levels;
  }

  // Adds half of the sums since the last call, which is at most a chunk ago. They take all 32 bits,
  // and only signed lanes convert quickly.
  HWY_INLINE void AddHalfSquares(float* totals) {
    const auto add = [](I32s sum, float* total) HWY_ATTR {
      const I32s half = hn::BitCast(kI32, hn::ShiftRight<1>(hn::BitCast(kU32, sum)));
      AddTo(hn::ConvertTo(kF32, half), total);
    };
    add(sums_.first, totals);
    add(sums_.second, totals + kLanes);
    sums_ = {hn::Zero(kI32), hn::Zero(kI32)};
  }

 private:
  Strip<I32s> sums_;
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_KEY_READERS_INL_H_
