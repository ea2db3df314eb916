// Weights times values.
#if defined(SRC_CPU_ACCUMULATOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_ACCUMULATOR_INL_H_
#undef SRC_CPU_ACCUMULATOR_INL_H_
#else
#define SRC_CPU_ACCUMULATOR_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/multiply-inl.h"
#include "src/cpu/nibbles-inl.h"
#include "src/cpu/reader_parts-inl.h"
#include "src/cpu/rotation-inl.h"
#include "src/cpu/sizes.h"
#include "src/cpu/tile-inl.h"
#include "src/cpu/value_readers-inl.h"
#include "src/cpu/vectors-inl.h"
#include "src/cpu/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// Keeps the rows' sums in the codec's basis, and in the order of its reader's columns.
class Accumulator {
 public:
  Accumulator(const ChunkFormat& format, const Scratch& scratch, int rows)
      : format_(format),
        scratch_(scratch),
        rows_(rows),
        is_minmax_(format.layout.family == Family::kMinmax),
        locate_codes_(format, scratch.nibbles, kTileTokens) {
    for (int strip = 0; strip < format.chunks * kStripsPerChunk; ++strip) {
      strip_offsets_[strip] = format.offset[strip / kStripsPerChunk] +
                              strip % kStripsPerChunk * format.ChunkBytes() / kStripsPerChunk;
    }
    for (int column = 0; column < kChunkDim; ++column) {
      element_of_column_[column] = format.ElementOfCode(
          column / kStripLanes * kStripLanes + CodeOfValueColumn(format, column % kStripLanes));
    }
  }

  void Add(const Tile& tile, Prefetcher& prefetcher) const {
    switch (format_.coding) {
      case Coding::kF32:
        return AddWith<FloatValues<Coding::kF32>>(tile, prefetcher);
      case Coding::kF16:
        return AddWith<FloatValues<Coding::kF16>>(tile, prefetcher);
      case Coding::kBf16:
        return AddWith<FloatValues<Coding::kBf16>>(tile, prefetcher);
      case Coding::kE4m3:
        return AddWith<Fp8Values<Coding::kE4m3>>(tile, prefetcher);
      case Coding::kE5m2:
        return AddWith<Fp8Values<Coding::kE5m2>>(tile, prefetcher);
      case Coding::kInt8:
        return AddWith<Int8Values>(tile, prefetcher);
      default:
        if (is_minmax_) return AddWith<MinmaxValues>(tile, prefetcher);
        return AddWith<NibbleValues>(tile, prefetcher);
    }
  }

  // Writes a row's weighted mean, in the original basis, to format.Columns() floats.
  void Mean(int row, float sum_of_weights, float* mean) const {
    const float* sums = SumsOf(row);
    std::fill_n(mean + format_.Columns() - kChunkDim, kChunkDim, 0.0F);
    for (int chunk = 0; chunk < format_.chunks; ++chunk) {
      float* elements = mean + format_.first_element[chunk];
      HWY_UNROLL(8)
      for (int i = 0; i < kChunkDim; ++i) {
        elements[element_of_column_[i]] = sums[chunk * kChunkDim + i];
      }
    }
    const float unit = format_.IsFloat() ? GainOfReading(format_.coding) : format_.integers.unit;
    const F32s gain = hn::Set(kF32, unit / sum_of_weights);
    const F32s offsets = hn::SumOfLanes(kF32, hn::Load(kF32, OffsetsOf(row)));
    for (int i = 0; i < format_.Columns(); i += kLanes) {
      hn::Store(hn::Mul(hn::Add(hn::Load(kF32, mean + i), offsets), gain), kF32, mean + i);
    }
    RotateBack(format_.layout, mean);
  }

 private:
  static constexpr int kStripsPerChunk = kChunkDim / kStripLanes;

  // Strips [begin, end) of the values of a tile.
  struct StripRange {
    const uint8_t* const* vectors;
    int begin;
    int end;
    int steps;
  };

  float* SumsOf(int row) const { return scratch_.sums + row * scratch_.SumsStride(); }
  float* OffsetsOf(int row) const { return SumsOf(row) + scratch_.columns + kMaxLanes; }

  template <class Reader>
  HWY_NOINLINE void AddWith(const Tile& tile, Prefetcher& prefetcher) const {
    using Term = Reader::Term;
    const int steps = RoundUp(CeilDiv(tile.count, kTermsPerStep<Term>), kStepsPerTick);
    const uint8_t* const* codes = locate_codes_(tile.values.data(), steps * kTermsPerStep<Term>);
    const int block_strips = format_.chunks_per_block * kStripsPerChunk;
    for (int block = 0; block < format_.layout.blocks; ++block) {
      if (!format_.IsFloat()) PrepareWeights(tile, block);
      const StripRange strips = {codes, block * block_strips, (block + 1) * block_strips, steps};
      AddStrips<Reader>(strips, prefetcher);
    }
  }

  template <class Reader>
  HWY_INLINE Reader ReaderOf(const StripRange& strips, int strip) const {
    if constexpr (std::is_same_v<Reader, Panel<typename Reader::Term>>) {
      return Reader(scratch_.panel);
    } else {
      return Reader(ValueStrip{format_.integers.rounded, strips.vectors, strip_offsets_[strip],
                               scratch_.ring});
    }
  }

  template <class Reader>
  HWY_INLINE void AddStrips(const StripRange& strips, Prefetcher& prefetcher) const {
    if constexpr (kFusedRowsOf<Reader> > 0) {
      if (rows_ <= kFusedRowsOf<Reader>) return MultiplyStrips<Reader>(strips, prefetcher);
    }
    for (int strip = strips.begin; strip < strips.end; ++strip) {
      auto reader = ReaderOf<Reader>(strips, strip);
      WritePanel(reader, strips.steps, scratch_.panel);
      MultiplyStrips<Panel<typename Reader::Term>>({nullptr, strip, strip + 1, strips.steps},
                                                   prefetcher);
    }
  }

  template <class Reader>
  HWY_INLINE void MultiplyStrips(const StripRange& strips, Prefetcher& prefetcher) const {
    ForEachRowGroup(rows_, [&](int first_row, auto count) HWY_ATTR {
      MultiplyGroup<Reader, count()>(strips, first_row, prefetcher);
    });
  }

  template <class Reader, int kRows>
  HWY_NOINLINE void MultiplyGroup(const StripRange& strips, int first_row,
                                  Prefetcher& shared_prefetcher) const {
    Prefetcher prefetcher = shared_prefetcher;  // A copy can stay in registers.
    const ptrdiff_t stride = scratch_.SumsStride();
    const RowState* states = scratch_.rows + first_row;
    const bool is_minmax = is_minmax_;
    float* totals = SumsOf(first_row) + strips.begin * kStripLanes;
    for (int strip = strips.begin; strip < strips.end; ++strip, totals += kStripLanes) {
      auto reader = ReaderOf<Reader>(strips, strip);
      if constexpr (std::is_same_v<typename Reader::Term, float>) {
        const auto add = [&](int row, Strip<F32s> sums) HWY_ATTR {
          AddTo(sums.first, totals + row * stride);
          AddTo(sums.second, totals + row * stride + kLanes);
        };
        Multiply<kRows, kTileTokens>(scratch_.scores + first_row * kTileTokens, reader,
                                     strips.steps, prefetcher, add);
      } else {
        const auto add = [&](int row, Strip<I32s> sums) HWY_ATTR {
          if (is_minmax) sums = MinmaxValues::Separate(sums, hn::Set(kI32, states[row].middle_sum));
          const F32s unit = hn::Set(kF32, states[row].weight_unit);
          AddScaled(sums.first, unit, totals + row * stride);
          AddScaled(sums.second, unit, totals + row * stride + kLanes);
        };
        Multiply<kRows, kTileTokens>(scratch_.integer_weights + first_row * kTileTokens, reader,
                                     strips.steps, prefetcher, add);
      }
    }
    shared_prefetcher = prefetcher;
  }

  // Folds the scales of one block of the values into integer weights.
  HWY_NOINLINE void PrepareWeights(const Tile& tile, int block) const {
    HWY_ALIGN float scales[2][kTileTokens];
    if (!is_minmax_) {
      GatherHalves<1>(tile.values, format_.ScaleOffset(block), scales);
      for (int row = 0; row < rows_; ++row) QuantizeWeights<false>(row, scales[0]);
      return;
    }

    // What the middle code stands for is the same in every element, so it has a sum of its own.
    GatherHalves<2>(tile.values, format_.ScaleOffset(block), scales);
    const float* steps = scales[0];
    float* offsets = scales[1];
    const F32s middle = hn::Set(kF32, static_cast<float>(MiddleCode(format_.layout.bits)));
    for (int i = 0; i < kTileTokens; i += kLanes) {
      const F32s minimum = hn::Load(kF32, offsets + i);
      hn::Store(hn::MulAdd(hn::Load(kF32, steps + i), middle, minimum), kF32, offsets + i);
    }
    for (int row = 0; row < rows_; ++row) {
      const float* weights = scratch_.scores + row * kTileTokens;
      F32s sum = hn::Zero(kF32);
      HWY_UNROLL(8)
      for (int i = 0; i < kTileTokens; i += kLanes) {
        sum = hn::MulAdd(hn::Load(kF32, weights + i), hn::Load(kF32, offsets + i), sum);
      }
      AddTo(sum, OffsetsOf(row));
      QuantizeWeights<true>(row, steps);
    }
  }

  // Rounds a row's weights, times the values' gains, to 16 bits.
  template <bool kIsMinmax>
  HWY_INLINE void QuantizeWeights(int row, const float* gains) const {
    constexpr int kVectors = kTileTokens / kLanes;
    const float* weights = scratch_.scores + row * kTileTokens;
    F32s products[kVectors];
    F32s peaks = hn::Set(kF32, 0x1p-111F);  // The unit stays a normal number.
    F32s magnitudes = hn::Zero(kF32);
    HWY_UNROLL(16)
    for (int i = 0; i < kVectors; ++i) {
      products[i] =
          hn::Mul(hn::Load(kF32, weights + i * kLanes), hn::Load(kF32, gains + i * kLanes));
      const F32s magnitude = hn::Abs(products[i]);
      peaks = hn::Max(peaks, magnitude);
      magnitudes = hn::Add(magnitudes, magnitude);
    }
    float unit = UnitForPeak(hn::ReduceMax(kF32, peaks));
    // minmax cannot overflow, and its offsets carry any NaN. Here std::max keeps one in the unit.
    if constexpr (!kIsMinmax) {
      unit = std::max(UnitForSum(hn::ReduceSum(kF32, magnitudes), format_.integers.peak), unit);
    }
    RowState& state = scratch_.rows[row];
    state.weight_unit = unit;

    const float inverse = 1 / unit;
    I32s sum = hn::Zero(kI32);
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; i += 2) {
      const I16s rounded = RoundProducts(products[i], products[i + 1], inverse);
      hn::Store(rounded, kI16, scratch_.integer_weights + row * kTileTokens + i * kLanes);
      if constexpr (kIsMinmax) {
        sum = MulAddPairs(
            rounded, hn::Set(kI16, static_cast<int16_t>(MiddleCode(format_.layout.bits))), sum);
      }
    }
    if constexpr (kIsMinmax) state.middle_sum = hn::ReduceSum(kI32, sum);
  }

  const ChunkFormat& format_;
  const Scratch& scratch_;
  int rows_;
  bool is_minmax_;
  CodeLocator locate_codes_;
  std::array<int, kMaxChunks * kStripsPerChunk> strip_offsets_;
  std::array<uint8_t, kChunkDim> element_of_column_;
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_ACCUMULATOR_INL_H_
