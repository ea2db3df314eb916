// Brings a query into the basis, order and number type in which a codec's keys are read.
#if defined(SRC_CPU_QUERY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_QUERY_INL_H_
#undef SRC_CPU_QUERY_INL_H_
#else
#define SRC_CPU_QUERY_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/key_readers-inl.h"
#include "src/cpu/multiply-inl.h"
#include "src/cpu/rotation-inl.h"
#include "src/cpu/sizes.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// Codes are scored in 16-bit integers while the expected error of a logit stays below this, and in
// f32 otherwise. The relative error of the output is about the same number.
inline constexpr double kLogitTolerance = 5e-4;

// Scales a query by a power of two until its magnitudes sum to less than 1, so that no product with
// a finite key overflows. Returns the inverse of that power, or 0 for a query of zeros.
inline double NormalizeQuery(float* query, int count) {
  constexpr float kHeadroom = 8 * kMaxHeadDim;
  const float peak = PeakMagnitude(query, count);
  if (peak == 0 && SumOfMagnitudes(query, count) == 0) return 0;
  const float power =
      std::clamp(BitCast<float>(BitCast<uint32_t>(peak) & 0x7F800000U), 0x1p-126F, 0x1p126F);
  Scale(query, count, 1 / power);
  Scale(query, count, 1 / kHeadroom);
  return double{power} * kHeadroom;
}

// Puts a query in the order of the terms that the key reader gives.
inline void ReorderQuery(const ChunkFormat& format, int dim, float* query) {
  if (format.IsFloat()) {
    // Where the last chunk overlaps the one before it, the repeated elements meet zeros.
    const int repeated = format.Columns() - dim;
    float* chunk = query + format.Columns() - kChunkDim;
    std::memmove(chunk + repeated, chunk, (kChunkDim - repeated) * sizeof(float));
    std::fill_n(chunk, repeated, 0.0F);
  } else if (format.coding == Coding::kNibbles) {
    for (float* chunk = query; chunk != query + format.Columns(); chunk += kChunkDim) {
      std::array<float, kChunkDim> elements;
      std::memcpy(elements.data(), chunk, sizeof(elements));
      HWY_UNROLL(32)
      for (int term = 0; term < kChunkDim; ++term) {
        chunk[term] = elements[format.ElementOfCode(CodeOfNibbleKeyTerm(term))];
      }
    }
  }
}

// Scales a query as far as 16 bits, and a chunk's sum in 32, allow, and writes it rounded. Returns
// what 1 now stands for.
inline float QuantizeQuery(const ChunkFormat& format, float* query, int16_t* integers) {
  const int count = format.Columns();
  float unit = std::max(UnitForPeak(PeakMagnitude(query, count)), 0x1p-64F);
  for (int i = 0; i < count; i += kChunkDim) {
    unit = std::max(unit, UnitForSum(SumOfMagnitudes(query + i, kChunkDim), format.integers.peak));
  }
  Scale(query, count, 1 / unit);
  for (int i = 0; i < count; i += 2 * kLanes) {
    hn::Store(RoundProducts(hn::Load(kF32, query + i), hn::Load(kF32, query + i + kLanes), 1), kI16,
              integers + i);
  }
  return unit;
}

// The deviation of an integer score: the query's rounding times a typical level, and the levels'
// rounding times the query.
inline float RoundingError(const ChunkFormat& format, const float* query) {
  const IntegerLevels& levels = format.integers;
  const float typical_level = levels.peak / 2;
  return std::sqrt(static_cast<float>(format.Columns()) / 12 * typical_level * typical_level +
                   SumOfSquares(query, format.Columns()) * levels.mean_squared_error);
}

struct PreparedQuery {
  float logit_scale;
  float gain_limit;  // The largest gain of a key's integers that meets kLogitTolerance.
};

// Writes the query to `floats`, and for keys that are codes also to `integers`.
// oracle[mse-query-rotation]: triton_turboquant_decode.py:522-528
inline PreparedQuery PrepareQuery(const ChunkFormat& format, const std::byte* query, DType dtype,
                                  int dim, double scale, float* floats, int16_t* integers) {
  ReadRow(query, dtype, dim, format.Columns(), floats);
  scale *= GainOfReading(format.coding) * NormalizeQuery(floats, format.Columns());
  Rotate(format.layout, floats);
  ReorderQuery(format, dim, floats);
  double gain_limit = kF32Max;
  if (!format.IsFloat()) {
    scale *= QuantizeQuery(format, floats, integers);
    const double error = std::fabs(scale) * RoundingError(format, floats);
    // Integers would lose a NaN, so no gain is small enough for it.
    gain_limit = std::isnan(error) ? -1 : kLogitTolerance / std::max(error, 1e-40);
  }
  return {.logit_scale = static_cast<float>(std::clamp<double>(scale, -kF32Max, kF32Max)),
          .gain_limit = static_cast<float>(gain_limit)};
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_QUERY_INL_H_
