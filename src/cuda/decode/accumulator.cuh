// A warp's running softmax and weighted sum of values, for every column of an item.
#ifndef SRC_CUDA_DECODE_ACCUMULATOR_CUH_
#define SRC_CUDA_DECODE_ACCUMULATOR_CUH_

#include <cstdint>

#include "src/cuda/codecs/readers.cuh"
#include "src/cuda/decode/params.h"
#include "src/cuda/decode/variants.h"
#include "src/cuda/softmax/state.cuh"

namespace kvfold::cuda {

// The scales of the values of rows g and g + 8.
struct ValueScales {
  float first[2];  // Of the first block.
  float peak[2];   // The largest magnitude of any block.
  float bias[2];   // What the middle code stands for.
};

KVFOLD_DEVICE ValueScales ReadValueScales(const Source& source, const Place (&vectors)[2]) {
  ValueScales scales = {{1, 1}, {1, 1}, {0, 0}};
  if (IsFloat(source.family)) return scales;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    scales.first[row] = source.Scale(vectors[row], 0);
    if (source.family == Family::kMinmax) scales.bias[row] = MiddleValue(source, vectors[row]);
    // The floor, f16's smallest step, bounds the weights of vectors whose scale is zero.
    scales.peak[row] = fmaxf(fabsf(scales.first[row]), 0x1p-24F);
  }
  if (source.blocks > 1) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll 1
      for (int block = LaneInRow(); block < source.blocks; block += 4) {
        scales.peak[row] = fmaxf(scales.peak[row], fabsf(source.Scale(vectors[row], block)));
      }
      scales.peak[row] = Max(scales.peak[row], 1, 4);
    }
  }
  return scales;
}

// Tensor cores multiply values by weight * scale in f16. So a column's reference logit follows the
// largest such product, not the largest weight, and keeps it near the top of f16's range.
template <int kDim, int kColumnTiles>
class Accumulator {
 public:
  // As DotKeys lays them out.
  using PerKey = float[kColumnTiles][4];

  KVFOLD_DEVICE Accumulator() {
#pragma unroll
    for (int column = 0; column < kOwnColumns; ++column) reference_[column] = kNoLogit;
  }

  // Turns logits into weights, and adds them up.
  KVFOLD_DEVICE void Weigh(PerKey& logits, const ValueScales& scales, bool has_bias) {
    PerKey weights;
    float peak = 0;
    ForEachKey([&](int column, int row) {
      At(weights, column, row) = Exp2(At(logits, column, row) - reference_[column]);
      peak = fmaxf(peak, At(weights, column, row) * scales.peak[row]);
    });
    if (Any(peak > kF16Max)) [[unlikely]] {
      RaiseReferences(logits, scales);
      ForEachKey([&](int column, int row) {
        At(weights, column, row) = Exp2(At(logits, column, row) - reference_[column]);
      });
    }
    ForEachKey([&](int column, int row) {
      const float weight = At(logits, column, row) = At(weights, column, row);
      weights_[column] += weight;
      if (has_bias) bias_[column] += weight * scales.bias[row];
    });
  }

  // Values are the MMA's a, transposed: lane 4g + t sums the g-th eighth of each chunk.
  template <typename ValueReader>
  KVFOLD_DEVICE void AddValues(const Source& source, const Place (&vectors)[4],
                               const Place (&scale_vectors)[2], const ValueScales& scales,
                               const PerKey& weights) {
    constexpr Family kFamily = ValueReader::kFamily;
    constexpr Operand kOperand = ValueReader::kOperand;
    constexpr int kPlanes = kOperand == Operand::kBf16 ? 2 : 1;
    constexpr int kChunk = ChunkDim(kFamily, kDim);
    constexpr int kCount = kChunk / 8;
    constexpr bool kUncentred = kFamily == Family::kMinmax;
    uint32_t b[kColumnTiles][2][kPlanes];
#pragma unroll
    for (int chunk = 0; chunk < kDim / kChunk; ++chunk) {
      if (chunk > 0 && chunk * kChunk >= source.coded_dim) break;
      if (chunk == 0 || kFamily == Family::kBlockInt || kFamily == Family::kTurbo) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          float scale = kOperand == Operand::kBf16 ? kHeadroomFactor : 1.0F;
          if (!IsFloat(kFamily)) {
            scale = chunk == 0 ? scales.first[row] : source.Scale(scale_vectors[row], chunk);
          }
          if (kUncentred && IsMirrored(row)) scale = -scale;
#pragma unroll
          for (int tile = 0; tile < kColumnTiles; ++tile) {
            const float low = weights[tile][2 * row] * scale;
            const float high = weights[tile][2 * row + 1] * scale;
            const uint32_t pair = PackPair<kOperand>(low, high);
            if (kUncentred) Centre(tile, pair, source.bits, IsMirrored(row));
            b[tile][row][0] = Transpose(pair);
            if constexpr (kPlanes > 1) b[tile][row][1] = Transpose(Bf16Remainder(low, high));
          }
        }
      }

      uint32_t values[2][kCount];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto load = [&](Place vector) {
          return ValueReader::template Load<kCount>(source, vector, chunk, LaneRow() * kCount);
        };
        const auto first = load(vectors[2 * half]);
        const auto second = load(vectors[2 * half + 1]);
        if constexpr (kUncentred) {
          ValueReader::template AcrossUncentred<kCount>(first, second, IsMirrored(half),
                                                        values[half]);
        } else {
          ValueReader::template Across<kCount>(source, first, second, values[half]);
        }
      }
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const uint32_t a[4] = {values[0][i], values[0][i + 1], values[1][i], values[1][i + 1]};
#pragma unroll
        for (int j = 0; j < kColumnTiles * kPlanes; ++j) {
          const int tile = j / kPlanes;
          Mma<kOperand>(sums_[tile][(chunk * kCount + i) / 2], a, b[tile][0][j % kPlanes],
                        b[tile][1][j % kPlanes]);
        }
      }
    }
  }

  // Writes a partial result to shared memory. A poisoned one makes its rows NaN.
  KVFOLD_DEVICE void Write(uint32_t partial, int columns, const Source& values,
                           bool poisoned) const {
    const int count = ChunkDim(values.family, kDim) / 8;
#pragma unroll
    for (int column = 0; column < kOwnColumns; ++column) {
      const float weights = Sum(weights_[column], 4, kLanes);
      const float bias = Sum(bias_[column], 4, kLanes);
      const int index = column / 2 * kTileColumns + 2 * LaneInRow() + column % 2;
      if (index >= columns) continue;
      const uint32_t row = partial + 4 * PartialFloats(index, kDim);
      if (LaneRow() == 0)
        Shared<float2>(row + 4 * kDim) = {reference_[column], poisoned ? NAN : weights};
#pragma unroll
      for (int i = 0; i < kDim / 8; i += 4) {
        const auto sum = [&](int j) {
          const float unit =
              values.family == Family::kMinmax ? UnitOfUncentred(values.bits, i + j) : 1.0F;
          return fmaf(sums_[column / 2][(i + j) / 2][j % 2 * 2 + column % 2], unit, bias);
        };
        const int dim = (i & -count) * 8 + LaneRow() * count + (i & (count - 1));
        Shared<float4>(row + 4 * dim) = {sum(0), sum(1), sum(2), sum(3)};
      }
    }
  }

 private:
  static constexpr int kOwnColumns = 2 * kColumnTiles;

  static KVFOLD_DEVICE float& At(PerKey& x, int column, int row) {
    return x[column / 2][2 * row + column % 2];
  }

  template <typename Body>
  static KVFOLD_DEVICE void ForEachKey(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kOwnColumns; ++i) body(i / 2, i % 2);
  }

  // Half of a tile's minmax codes are mirrored and their weights negated. Their sums then stay as
  // small as those of centred codes.
  static constexpr bool IsMirrored(int half) { return half == 1; }

  // Takes away what the middle code adds to the sums, by the very weights that tensor cores get.
  KVFOLD_DEVICE void Centre(int tile, uint32_t weights, int bits, bool mirrored) {
    const auto middle =
        static_cast<float>(mirrored ? LargestCode(bits) - MiddleCode(bits) : MiddleCode(bits));
    const float2 rounded = UnpackPair<Operand::kF16>(weights);
    bias_[2 * tile] -= rounded.x * middle;
    bias_[2 * tile + 1] -= rounded.y * middle;
  }

  // Brings the largest product down to 2^10, so that logits can rise by 6 before the next time.
  // Where a logit is too large to take the offset, rounding up leaves a weight of 1, which is safe.
  KVFOLD_DEVICE void RaiseReferences(PerKey& logits, const ValueScales& scales) {
    const float offsets[2] = {fminf(Log2(scales.peak[0]) - 10, 0),
                              fminf(Log2(scales.peak[1]) - 10, 0)};
#pragma unroll
    for (int column = 0; column < kOwnColumns; ++column) {
      float reference = reference_[column];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float& logit = At(logits, column, row);
        logit = MinOrNan(logit, kLogitLimit);
        reference = fmaxf(reference, __fadd_ru(logit, offsets[row]));
      }
      reference = Max(reference, 4, kLanes);
      const float factor = Exp2(reference_[column] - reference);
      reference_[column] = reference;
      weights_[column] *= factor;
      bias_[column] *= factor;
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) sums_[column / 2][i / 2][i % 2 * 2 + column % 2] *= factor;
    }
  }

  float reference_[kOwnColumns];
  float weights_[kOwnColumns] = {};  // Over this lane's keys.
  float bias_[kOwnColumns] = {};     // Likewise, and the same for every element.
  float sums_[kColumnTiles][kDim / 16][4] = {};
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_ACCUMULATOR_CUH_
