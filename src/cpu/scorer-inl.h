// Queries times keys.
#if defined(SRC_CPU_SCORER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_SCORER_INL_H_
#undef SRC_CPU_SCORER_INL_H_
#else
#define SRC_CPU_SCORER_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/decode-inl.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/key_readers-inl.h"
#include "src/cpu/multiply-inl.h"
#include "src/cpu/nibbles-inl.h"
#include "src/cpu/rotation-inl.h"
#include "src/cpu/sizes.h"
#include "src/cpu/tile.h"
#include "src/cpu/vectors-inl.h"
#include "src/cpu/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// Codes are scored in 16-bit integers while the expected error of a logit stays below this, and in
// f32 otherwise. The relative error of the output is about the same number.
inline constexpr float kLogitTolerance = 5e-4F;

class Scorer {
 public:
  Scorer(const ChunkFormat& format, const Scratch& scratch, int rows)
      : format_(format),
        scratch_(scratch),
        rows_(rows),
        locate_codes_(format, scratch.nibbles, kTileTokens) {}

  // Prepares a row's query. `scale` turns its products with the keys' values into logits.
  // oracle[mse-query-rotation]: triton_turboquant_decode.py:522-528
  void SetQuery(int row, const std::byte* query, DType dtype, int dim, double scale) {
    float* values = scratch_.queries + row * scratch_.columns;
    ReadRow(query, dtype, dim, format_.Columns(), values);
    scale *= GainOfReading(format_.coding) * Normalize(values);
    Rotate(format_.layout, values);
    if (format_.IsFloat()) {
      MatchLastChunk(values, dim);
    } else {
      scale = Quantize(values, scale, scratch_.integer_queries + row * scratch_.columns);
    }
    scratch_.rows[row].logit_scale =
        static_cast<float>(std::clamp<double>(scale, -kF32Max, kF32Max));
  }

  // Sets the scores of at least tile.count tokens.
  void Score(const Tile& tile, Prefetcher& prefetcher) {
    const int count = RoundUp(tile.count, kStripLanes);
    if (format_.IsFloat()) {
      for (int token = 0; token < count; token += kStripLanes) {
        ScoreFloats(&tile.keys[token], scratch_.scores + token, prefetcher);
      }
      return;
    }
    for (int block = 0; block < format_.layout.blocks; ++block) {
      GatherHalves(tile.keys, format_.ScaleOffset(block), gains_[block]);
    }
    const uint8_t* const* codes = locate_codes_(tile.keys.data(), count);
    for (int token = 0; token < count; token += kStripLanes) {
      prefetcher.Advance(kLanes / 2);
      const bool is_accurate = ReadCodes(codes + token, token);
      prefetcher.Advance(kLanes / 2);
      if (is_accurate) {
        MultiplyIntegers(token);
      } else {
        ScoreDecoded(&tile.keys[token], codes + token, scratch_.scores + token);
      }
    }
  }

 private:
  // Scales a query by a power of two until its magnitudes sum to less than 1, so that no product
  // with a finite key overflows. Returns the inverse of that power.
  double Normalize(float* query) const {
    constexpr float kHeadroom = 8 * kMaxHeadDim;
    const float peak = PeakMagnitude(query, format_.Columns());
    if (peak == 0 && SumOfSquares(query, format_.Columns()) == 0) return 0;
    const float power =
        std::clamp(BitCast<float>(BitCast<uint32_t>(peak) & 0x7F800000U), 0x1p-126F, 0x1p126F);
    Scale(query, format_.Columns(), 1 / power);
    Scale(query, format_.Columns(), 1 / kHeadroom);
    return double{power} * kHeadroom;
  }

  // Where the last chunk overlaps the one before it, the repeated elements meet zeros.
  void MatchLastChunk(float* query, int dim) const {
    const int repeated = format_.Columns() - dim;
    if (repeated == 0) return;
    float* chunk = query + format_.Columns() - kChunkDim;
    std::memmove(chunk + repeated, chunk, (kChunkDim - repeated) * sizeof(float));
    std::fill_n(chunk, repeated, 0.0F);
  }

  // Scales a query as far as 16 bits, and a chunk's sum in 32, allow. Writes it rounded, in the
  // order of the panel, and returns what `scale` has become.
  double Quantize(float* query, double scale, int16_t* integers) {
    const int columns = format_.Columns();
    const IntegerLevels& levels = format_.integers;
    float unit = std::max(PeakMagnitude(query, columns) / INT16_MAX, 0x1p-64F);
    for (int chunk = 0; chunk < columns; chunk += kChunkDim) {
      unit = std::max(unit, UnitForSum(SumOfMagnitudes(query + chunk, kChunkDim), levels.peak));
    }
    Scale(query, columns, 1 / unit);
    scale *= unit;

    for (int i = 0; i < columns; i += kChunkDim) {
      HWY_ALIGN std::array<int32_t, kChunkDim> rounded;
      for (int j = 0; j < kChunkDim; j += kLanes) {
        hn::Store(hn::NearestInt(hn::LoadU(kF32, query + i + j)), kI32, &rounded[j]);
      }
      for (int term = 0; term < kChunkDim; ++term) {
        const int code = format_.coding == Coding::kNibbles ? CodeOfNibbleKeyTerm(term) : term;
        integers[i + term] = static_cast<int16_t>(rounded[format_.ElementOfCode(code)]);
      }
    }

    // The query's rounding times a typical level, and the levels' rounding times the query.
    const float typical_level = levels.peak / 2;
    const float variance = static_cast<float>(columns) / 12 * typical_level * typical_level +
                           SumOfSquares(query, columns) * levels.mean_squared_error;
    const double error = std::fabs(scale) * std::sqrt(variance);
    // With a NaN the limit is negative, which sends it down the path that keeps it.
    gain_limit_ = std::isnan(error) ? -1
                                    : static_cast<float>(std::min<double>(
                                          gain_limit_, kLogitTolerance / std::max(error, 1e-40)));
    return scale;
  }

  template <typename Lane>
  HWY_NOINLINE void MultiplyFloats(const Lane* panel, float* scores) const {
    const ptrdiff_t stride = scratch_.columns;
    const int steps = format_.Columns();
    ForEachRowGroup(rows_, [&](int first, auto count) HWY_ATTR {
      Multiply<count(), kStripLanes>(
          scratch_.queries + first * stride, stride, panel, steps,
          [&](int row, int lane, F32s sum)
              HWY_ATTR { hn::Store(sum, kF32, scores + (first + row) * kTileTokens + lane); });
    });
  }

  template <typename Lane>
  HWY_INLINE void ScoreFloatsWith(void (*read)(const uint8_t* const*, int, Lane*),
                                  const uint8_t* const* keys, float* scores,
                                  Prefetcher& prefetcher) const {
    auto* panel = static_cast<Lane*>(scratch_.panel);
    prefetcher.Advance(kLanes / 2);
    for (int chunk = 0; chunk < format_.chunks; ++chunk) {
      read(keys, format_.offset[chunk], panel + chunk * kChunkDim * kStripLanes);
    }
    prefetcher.Advance(kLanes / 2);
    if (sizeof(Lane) == sizeof(float) || !ShouldWidenHalves(rows_)) {
      return MultiplyFloats(panel, scores);
    }
    WidenHalves(panel, format_.Columns() * kStripLanes, scratch_.spare_panel);
    MultiplyFloats(scratch_.spare_panel, scores);
  }

  void ScoreFloats(const uint8_t* const* keys, float* scores, Prefetcher& prefetcher) const {
    switch (format_.coding) {
      case Coding::kF32:
        return ScoreFloatsWith(ReadF32Keys, keys, scores, prefetcher);
      case Coding::kBf16:
        return ScoreFloatsWith(ReadBf16Keys, keys, scores, prefetcher);
      case Coding::kF16:
        return ScoreFloatsWith(ReadF16Keys, keys, scores, prefetcher);
      case Coding::kE4m3:
        return ScoreFloatsWith(ReadFp8Keys<Coding::kE4m3>, keys, scores, prefetcher);
      case Coding::kE5m2:
        return ScoreFloatsWith(ReadFp8Keys<Coding::kE5m2>, keys, scores, prefetcher);
      default:
        return ScoreFloatsWith(ReadFp8Keys<Coding::kE4b15>, keys, scores, prefetcher);
    }
  }

  // Fills the panel, and turns the keys' scales into the gains of its integers. Returns whether
  // integers are accurate enough for these keys.
  // oracle[mse-read]: triton_turboquant_decode.py:178-223
  HWY_NOINLINE bool ReadCodes(const uint8_t* const* codes, int token) {
    const bool has_norm = format_.layout.family == Family::kMse;
    const LevelTable<decltype(kI16)> table(format_.integers);
    auto* panel = static_cast<IntegerPair*>(scratch_.panel);
    F32s squares[2] = {hn::Zero(kF32), hn::Zero(kF32)};
    for (int chunk = 0; chunk < format_.chunks; ++chunk, panel += kChunkDim / 2 * kStripLanes) {
      if (format_.coding == Coding::kInt8) {
        ReadInt8Keys(codes, format_.offset[chunk], panel);
      } else if (has_norm) {
        ReadNibbleKeys<true>(codes, format_.offset[chunk], table, panel, squares);
      } else {
        ReadNibbleKeys<false>(codes, format_.offset[chunk], table, panel, squares);
      }
    }

    auto is_accurate = hn::FirstN(kF32, kLanes);
    HWY_UNROLL(2)
    for (int half = 0; half < 2; ++half) {
      const F32s unit = has_norm ? hn::Div(hn::Set(kF32, 1), hn::Sqrt(squares[half]))
                                 : hn::Set(kF32, format_.integers.unit);
      for (int block = 0; block < format_.layout.blocks; ++block) {
        float* gains = gains_[block] + token + half * kLanes;
        const F32s gain = hn::Mul(hn::Load(kF32, gains), unit);
        hn::Store(gain, kF32, gains);
        is_accurate = hn::And(is_accurate, hn::Le(hn::Abs(gain), hn::Set(kF32, gain_limit_)));
      }
    }
    return hn::AllTrue(kF32, is_accurate);
  }

  HWY_NOINLINE void MultiplyIntegers(int token) const {
    const ptrdiff_t stride = scratch_.columns;
    const int blocks = format_.layout.blocks;
    const int chunks_per_block = format_.chunks_per_block;
    ForEachRowGroup(rows_, [&](int first, auto count) HWY_ATTR {
      float* scores = scratch_.scores + first * kTileTokens + token;
      HWY_UNROLL(16)
      for (int i = 0; i < 2 * decltype(count)::value; ++i) {
        hn::Store(hn::Zero(kF32), kF32, scores + i / 2 * kTileTokens + i % 2 * kLanes);
      }
      const int16_t* queries = scratch_.integer_queries + first * stride;
      const auto* panel = static_cast<const IntegerPair*>(scratch_.panel);
      for (int block = 0; block < blocks; ++block) {
        const float* gains = gains_[block] + token;
        const auto add = [&](int row, int lane, I32s sum) HWY_ATTR {
          AddScaled(sum, hn::Load(kF32, gains + lane), scores + row * kTileTokens + lane);
        };
        for (int chunk = 0; chunk < chunks_per_block; ++chunk) {
          Multiply<count(), kStripLanes>(queries, stride, panel, kChunkDim / 2, add);
          queries += kChunkDim;
          panel += kChunkDim / 2 * kStripLanes;
        }
      }
    });
  }

  HWY_NOINLINE void ScoreDecoded(const uint8_t* const* keys, const uint8_t* const* codes,
                                 float* scores) const {
    const Decoder decode(format_);
    std::array<const uint8_t*, kStripLanes> decoded;
    for (int i = 0; i < kStripLanes; ++i) {
      float* key = scratch_.spare_panel + i * format_.Columns();
      decode(keys[i], codes[i], key);
      decoded[i] = reinterpret_cast<const uint8_t*>(key);
    }
    auto* panel = static_cast<float*>(scratch_.panel);
    for (int i = 0; i < format_.Columns(); i += kChunkDim) {
      ReadF32Keys(decoded.data(), i * static_cast<int>(sizeof(float)), panel + i * kStripLanes);
    }
    MultiplyFloats(panel, scores);
  }

  const ChunkFormat& format_;
  const Scratch& scratch_;
  int rows_;
  CodeLocator locate_codes_;
  float gain_limit_ = kF32Max;  // The largest gain that meets kLogitTolerance in every row.
  HWY_ALIGN float gains_[kMaxChunks][kTileTokens];
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_SCORER_INL_H_
