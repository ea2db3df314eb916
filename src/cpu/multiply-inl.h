// The one matrix kernel, for queries times keys and for weights times values.
//
// Its right side comes from a reader, a step of the sum at a time. A step is a strip of two
// vectors. A lane holds an f32, or two 16-bit integers, which make the step cover two terms. A
// reader has:
//   Term         float or int16_t
//   Read(phase)  the next step, where the phase counts steps modulo kStepsPerTick
//   kFusedRows   the most rows for which it should decode inside the multiplication, where it uses
//                ports that are otherwise idle. For more rows it decodes once, into a Panel.
#if defined(SRC_CPU_MULTIPLY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_MULTIPLY_INL_H_
#undef SRC_CPU_MULTIPLY_INL_H_
#else
#define SRC_CPU_MULTIPLY_INL_H_
#endif

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/tile-inl.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

inline constexpr int kStripLanes = 2 * kLanes;

// Two vectors of sums for each of these rows stay in registers.
inline constexpr int kGroupRows = kLanes == 16 ? 8 : 4;

template <typename Term>
inline constexpr int kTermsPerStep = std::is_same_v<Term, float> ? 1 : 2;

template <class V>
struct Strip {
  V first;
  V second;
};

template <class V>
HWY_INLINE Strip<V> Interleave(V low, V high) {
  const hn::DFromV<V> d;
  return {hn::InterleaveLower(d, low, high), hn::InterleaveUpper(d, low, high)};
}

template <class D, class V>
HWY_INLINE Strip<hn::Vec<D>> BitCastStrip(D d, Strip<V> strip) {
  return {hn::BitCast(d, strip.first), hn::BitCast(d, strip.second)};
}

// Reads steps that are already decoded.
template <typename T>
class Panel {
 public:
  using Term = T;

  explicit Panel(const void* steps) : next_(static_cast<const Term*>(steps)) {}

  HWY_INLINE auto Read(int /*phase*/) {
    constexpr hn::Repartition<Term, F32Tag> kTerms;
    constexpr int kCount = kLanes * kTermsPerStep<Term>;
    next_ += 2 * kCount;
    return Strip{hn::Load(kTerms, next_ - 2 * kCount), hn::Load(kTerms, next_ - kCount)};
  }

 private:
  const Term* next_;
};

// The baseline target emulates table lookups and f16, which is too slow to repeat for any row.
template <class Reader>
inline constexpr int kFusedRowsOf = kLanes == 4 ? 0 : Reader::kFusedRows;

// Writes the next steps as a Panel reads them. `steps` is a multiple of kStepsPerTick.
template <class Reader>
HWY_INLINE void WritePanel(Reader& reader, int steps, float* panel) {
  for (int step = 0; step < steps; step += kStepsPerTick) {
    HWY_UNROLL(4)
    for (int phase = 0; phase < kStepsPerTick; ++phase, panel += kStripLanes) {
      const auto strip = reader.Read(phase);
      StoreBytes(strip.first, panel);
      StoreBytes(strip.second, panel + kLanes);
    }
  }
}

HWY_INLINE F32s BroadcastStep(const float* term) { return hn::Set(kF32, *term); }
HWY_INLINE I16s BroadcastStep(const int16_t* terms) {
  return hn::BitCast(kI16, hn::Set(kI32, LoadScalar<int32_t>(terms)));
}

HWY_INLINE F32s AddProduct(F32s a, F32s b, F32s sum) { return InRegister(hn::MulAdd(a, b, sum)); }
HWY_INLINE I32s AddProduct(I16s a, I16s b, I32s sum) { return MulAddPairs(a, b, sum); }

// Multiplies kRows rows by the reader's next steps, a multiple of kStepsPerTick, and calls
// emit(row, strip of sums).
template <int kRows, int kRowStride, class Reader, class Emit>
HWY_INLINE void Multiply(const typename Reader::Term* rows, Reader& reader, int steps,
                         Prefetcher& prefetcher, const Emit& emit) {
  using Term = Reader::Term;
  constexpr bool kIsFloat = std::is_same_v<Term, float>;
  constexpr hn::Repartition<std::conditional_t<kIsFloat, float, int32_t>, F32Tag> kSum;
  // With few rows, steps take turns among several sums, to hide the latency of a multiply-add.
  constexpr int kChains = kRows <= 2 && (kIsFloat || kLanes == 16) ? 4 / kRows : 1;
  Strip<hn::Vec<decltype(kSum)>> sums[kChains * kRows];
  HWY_UNROLL(8)
  for (auto& sum : sums) sum = {hn::Zero(kSum), hn::Zero(kSum)};

  const Term* const end = rows + steps * kTermsPerStep<Term>;
  do {
    prefetcher.Tick();
    HWY_UNROLL(4)
    for (int phase = 0; phase < kStepsPerTick; ++phase, rows += kTermsPerStep<Term>) {
      const auto strip = reader.Read(phase);
      const auto first = InRegister(strip.first);
      const auto second = InRegister(strip.second);
      HWY_UNROLL(8)
      for (int row = 0; row < kRows; ++row) {
        const auto factor = BroadcastStep(rows + row * kRowStride);
        auto& sum = sums[phase % kChains * kRows + row];
        sum = {AddProduct(factor, first, sum.first), AddProduct(factor, second, sum.second)};
      }
    }
  } while (rows != end);

  HWY_UNROLL(8)
  for (int row = 0; row < kRows; ++row) {
    auto total = sums[row];
    HWY_UNROLL(4)
    for (int chain = 1; chain < kChains; ++chain) {
      const auto& other = sums[chain * kRows + row];
      total = {hn::Add(total.first, other.first), hn::Add(total.second, other.second)};
    }
    emit(row, total);
  }
}

// Calls visit(first_row, count) for groups that cover the rows, with the count as a constant.
template <class Visit>
HWY_INLINE void ForEachRowGroup(int rows, const Visit& visit) {
  int row = 0;
  for (; row + kGroupRows <= rows; row += kGroupRows) {
    visit(row, std::integral_constant<int, kGroupRows>());
  }
  if constexpr (kGroupRows > 4) {
    if ((rows & 4) != 0) visit(rows & ~7, std::integral_constant<int, 4>());
  }
  if ((rows & 2) != 0) visit(rows & ~3, std::integral_constant<int, 2>());
  if ((rows & 1) != 0) visit(rows & ~1, std::integral_constant<int, 1>());
}

// How often the keys or the values of a whole tile tick the Prefetcher.
inline int TicksPerTile(const ChunkFormat& format, int rows, bool in_integers) {
  int groups = 0;
  ForEachRowGroup(rows, [&](int, auto) { ++groups; });
  const int terms_per_step = in_integers ? kTermsPerStep<int16_t> : kTermsPerStep<float>;
  return groups * (kTileTokens / kStripLanes) * (format.Columns() / kStepsPerTick) / terms_per_step;
}

HWY_INLINE void AddScaled(I32s sum, F32s gain, float* total) {
  hn::Store(hn::MulAdd(hn::ConvertTo(kF32, sum), gain, hn::Load(kF32, total)), kF32, total);
}

// The unit in which to round factors up to `peak`, so that they fit 16 bits.
HWY_INLINE float UnitForPeak(float peak) { return peak * 0x1.001p-15F; }

// The unit in which to round factors whose magnitudes have this sum, so that their products with
// levels up to `level_peak` sum within 32 bits. The margin covers the rounding.
HWY_INLINE float UnitForSum(float sum_of_magnitudes, float level_peak) {
  return sum_of_magnitudes * (level_peak * 0x1.01p-31F);
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_MULTIPLY_INL_H_
