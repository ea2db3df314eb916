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

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/multiply-inl.h"
#include "src/cpu/nibbles-inl.h"
#include "src/cpu/rotation-inl.h"
#include "src/cpu/sizes.h"
#include "src/cpu/tile.h"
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
        tokens_to_prefetch_(DivideRoundingUp(kTileTokens / 4, format.chunks)),
        locate_codes_(format, scratch.nibbles, kTileTokens) {
    for (int column = 0; column < kChunkDim; ++column) {
      element_of_column_[column] = format.ElementOfCode(CodeOfColumn(column));
    }
  }

  void Add(const Tile& tile, Prefetcher& prefetcher) const {
    const int count = RoundUp(tile.count, 8);  // Multiply takes four steps of two tokens at a time.
    switch (format_.coding) {
      case Coding::kF32:
        return AddFloats(ReadWideValues<Coding::kF32>, tile, count, prefetcher);
      case Coding::kBf16:
        return AddFloats(ReadWideValues<Coding::kBf16>, tile, count, prefetcher);
      case Coding::kF16:
        return AddFloats(ReadHalfValues<Coding::kF16>, tile, count, prefetcher);
      case Coding::kE4m3:
        return AddFloats(ReadHalfValues<Coding::kE4m3>, tile, count, prefetcher);
      case Coding::kE5m2:
        return AddFloats(ReadHalfValues<Coding::kE5m2>, tile, count, prefetcher);
      default:
        return AddCodes(tile, count, prefetcher);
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
  float* SumsOf(int row) const { return scratch_.sums + row * scratch_.SumsStride(); }
  float* OffsetsOf(int row) const { return SumsOf(row) + scratch_.columns + kMaxLanes; }

  int CodeOfColumn(int column) const {
    if (format_.IsFloat()) return column;
    if (format_.coding == Coding::kInt8) return CodeOfInt8Column(column);
    return is_minmax_ ? CodeOfMinmaxColumn(column) : CodeOfLevelColumn(column);
  }

  // Adds the product of every row's weights and a panel to one chunk of its sums.
  template <typename Weight, typename Lane>
  HWY_NOINLINE void MultiplyChunk(const Weight* weights, const Lane* panel, int steps,
                                  int chunk) const {
    const ptrdiff_t stride = scratch_.SumsStride();
    ForEachRowGroup(rows_, [&](int first, auto count) HWY_ATTR {
      const RowState* states = scratch_.rows + first;
      for (int strip = 0; strip < kChunkDim; strip += kStripLanes) {
        float* sums = SumsOf(first) + chunk * kChunkDim + strip;
        const auto add = [&](int row, int lane, auto sum) HWY_ATTR {
          if constexpr (std::is_same_v<Weight, float>) {
            AddTo(sum, sums + row * stride + lane);
          } else {
            AddScaled(sum, hn::Set(kF32, states[row].weight_unit), sums + row * stride + lane);
          }
        };
        Multiply<count(), kChunkDim>(weights + first * kTileTokens, kTileTokens, panel + strip,
                                     steps, add);
      }
    });
  }

  template <typename Lane>
  HWY_INLINE void AddFloats(void (*read)(const uint8_t* const*, int, int64_t, Lane*),
                            const Tile& tile, int count, Prefetcher& prefetcher) const {
    auto* panel = static_cast<Lane*>(scratch_.panel);
    for (int chunk = 0; chunk < format_.chunks; ++chunk) {
      prefetcher.Advance(tokens_to_prefetch_);
      read(tile.values.data(), count, format_.offset[chunk], panel);
      prefetcher.Advance(tokens_to_prefetch_);
      if (sizeof(Lane) == sizeof(float) || !ShouldWidenHalves(rows_)) {
        MultiplyChunk(scratch_.scores, panel, count, chunk);
      } else {
        WidenHalves(panel, count * kChunkDim, scratch_.spare_panel);
        MultiplyChunk(scratch_.scores, scratch_.spare_panel, count, chunk);
      }
    }
  }

  // Adds what the middle code stands for, which is the same in every element of a value.
  HWY_NOINLINE void AddOffsets(const Tile& tile, const float* steps) const {
    HWY_ALIGN float offsets[kTileTokens];
    GatherHalves(tile.values, format_.ScaleOffset(0) + 2, offsets);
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
    }
  }

  // Rounds each row's weights, times the values' gains, to 16 bits.
  HWY_NOINLINE void QuantizeWeights(const float* gains) const {
    constexpr int kVectors = kTileTokens / kLanes;
    for (int row = 0; row < rows_; ++row) {
      const float* weights = scratch_.scores + row * kTileTokens;
      F32s products[kVectors];
      F32s peaks = hn::Zero(kF32);
      F32s sums = hn::Zero(kF32);
      HWY_UNROLL(16)
      for (int i = 0; i < kVectors; ++i) {
        products[i] =
            hn::Mul(hn::Load(kF32, weights + i * kLanes), hn::Load(kF32, gains + i * kLanes));
        peaks = hn::Max(peaks, hn::Abs(products[i]));
        sums = hn::Add(sums, hn::Abs(products[i]));
      }
      // std::max keeps a NaN in its first argument, and so the unit carries it to the sums.
      const float unit = std::max(UnitForSum(hn::ReduceSum(kF32, sums), format_.integers.peak),
                                  std::max(hn::ReduceMax(kF32, peaks) * 0x1.001p-15F, 0x1p-126F));
      scratch_.rows[row].weight_unit = unit;
      const F32s inverse = hn::Set(kF32, 1 / unit);
      HWY_UNROLL(8)
      for (int i = 0; i < kVectors; i += 2) {
        hn::Store(hn::OrderedDemote2To(kI16, RoundProduct(products[i], inverse),
                                       RoundProduct(products[i + 1], inverse)),
                  kI16, scratch_.integer_weights + row * kTileTokens + i * kLanes);
      }
    }
  }

  HWY_INLINE void AddCodes(const Tile& tile, int count, Prefetcher& prefetcher) const {
    const uint8_t* const* codes = locate_codes_(tile.values.data(), count);
    auto* panel = static_cast<IntegerPair*>(scratch_.panel);
    for (int block = 0, chunk = 0; block < format_.layout.blocks; ++block) {
      HWY_ALIGN float gains[kTileTokens];
      GatherHalves(tile.values, format_.ScaleOffset(block), gains);
      if (is_minmax_) AddOffsets(tile, gains);
      QuantizeWeights(gains);
      for (const int end = chunk + format_.chunks_per_block; chunk < end; ++chunk) {
        prefetcher.Advance(tokens_to_prefetch_);
        const int offset = format_.offset[chunk];
        if (is_minmax_) {
          ReadMinmaxValues(codes, count, offset, format_.layout.bits, panel);
        } else if (format_.coding == Coding::kInt8) {
          ReadInt8Values(codes, count, offset, panel);
        } else {
          ReadLevelValues(codes, count, offset, format_.integers, panel);
        }
        prefetcher.Advance(tokens_to_prefetch_);
        MultiplyChunk(scratch_.integer_weights, panel, count / 2, chunk);
      }
    }
  }

  const ChunkFormat& format_;
  const Scratch& scratch_;
  int rows_;
  bool is_minmax_;
  int tokens_to_prefetch_;  // Twice for each chunk, this fetches the second half of a tile.
  CodeLocator locate_codes_;
  std::array<uint8_t, kChunkDim> element_of_column_;
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_ACCUMULATOR_INL_H_
