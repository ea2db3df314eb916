// The dot products of a tile's 16 keys with a team's queries.
#ifndef SRC_CUDA_DECODE_KEYS_CUH_
#define SRC_CUDA_DECODE_KEYS_CUH_

#include <cstdint>

#include "src/cuda/codecs/readers.cuh"
#include "src/cuda/decode/params.h"
#include "src/cuda/decode/variants.h"
#include "src/cuda/device/async.cuh"
#include "src/cuda/softmax/columns.cuh"
#include "src/cuda/softmax/query.cuh"

namespace kvfold::cuda {

// A team's queries for one head, in shared memory, in the order that MMAs take them. Lane 4g + t
// reads the t-th quarter of each chunk of column g, in octets of 8 elements.
template <int kDim, int kColumnTiles>
class TeamQueries {
 public:
  static constexpr int kColumns = kColumnTiles * kTileColumns;

  explicit KVFOLD_DEVICE TeamQueries(uint32_t address) : address_(Uniform(address)) {}

  // Each of the team's crews writes its share of the columns. It calls start_copies() once the
  // first queries have been asked for, as they would otherwise queue behind the tiles.
  template <typename StartCopies>
  KVFOLD_DEVICE void Write(const DecodeParams& params, const Columns& columns, const Source& keys,
                           int crew, StagedBalance<kDim> balance, StartCopies start_copies) const {
    const Operand operand = keys.family == Family::kBf16 ? Operand::kBf16 : Operand::kF16;
    const float key_scale = params.call.cache.key.Scale(columns.kv_head);
    const int first = crew * OneQuery::kPerWarp;
#pragma unroll 1
    for (int column = first; column == first || column < kColumns;
         column += params.team_crews * OneQuery::kPerWarp) {
      RowPart<4, kPart> loaded;
      if (column < columns.count) loaded = OneQuery::Load(params, columns, column);
      const bool balances = column < columns.count && params.call.cache.balance.IsPresent();
      typename StagedBalance<kDim>::Loads loads = {};
      if (balances) loads = StagedBalance<kDim>::Load(params.call.cache, columns.kv_head);
      if (column == first) start_copies();
      const bool valid = !balances || balance.Write(loads);
      OneQuery query;
      if (column < columns.count)
        query.Prepare(params.call, loaded, balance, /*in_tail=*/false, key_scale, operand);
      if (!valid) query.shift = NAN;
      if (column < kColumns) WriteColumn(query, column + OneQuery::Column(), keys);
    }
  }

  KVFOLD_DEVICE float2 Factors(int column_tile) const {
    return Shared<float2>(address_ + 4 * (column_tile * kTileColumns + 2 * LaneInRow()));
  }

  KVFOLD_DEVICE float& Shift(int column) const {
    return Shared<float>(address_ + 4 * (kColumns + column));
  }

  KVFOLD_DEVICE bool HasBadBalance() const { return isnan(Shift(0)); }

  // The second plane holds what rounding to bf16 left over.
  KVFOLD_DEVICE uint4 Octet(int plane, int column_tile, int octet) const {
    return Shared<uint4>(OctetAddress(plane, column_tile, octet, Lane()));
  }

 private:
  // Short parts, as a team waits for its slowest column.
  static constexpr int kPart = kDim > 8 * kLanes ? kDim / kLanes : 8;
  using OneQuery = Query<kDim, kPart>;

  KVFOLD_DEVICE uint32_t OctetAddress(int plane, int column_tile, int octet, int lane) const {
    return address_ + QueryHeaderBytes(kColumns) + plane * QueryPlaneBytes(kColumns, kDim) +
           ((column_tile * kDim / 32 + octet) * kLanes + lane) * 16;
  }

  KVFOLD_DEVICE void WriteColumn(const OneQuery& query, int column, const Source& keys) const {
    const int chunk_dim = ChunkDim(keys.family, kDim);
    if (OneQuery::FirstDim() == 0) {
      Shift(column) = query.shift;
      // The reader repeats a short mse vector to fill a chunk, which lengthens it.
      const bool repeats = keys.family == Family::kMse && keys.coded_dim < chunk_dim;
      Shared<float>(address_ + 4 * column) =
          query.factor * (repeats ? InverseSqrt(__fdividef(static_cast<float>(keys.coded_dim),
                                                           static_cast<float>(chunk_dim)))
                                  : 1.0F);
    }
    const int quarter_shift = __ffs(chunk_dim / 4) - 1;
#pragma unroll
    for (int i = 0; i < kPart / 8; ++i) {
      const int dim = OneQuery::FirstDim() + 8 * i;
      const int octet = (dim & -chunk_dim) / 32 + (dim & (chunk_dim / 4 - 1)) / 8;
      const int lane = column % kTileColumns * 4 + (dim >> quarter_shift) % 4;
      const auto write = [&](int plane, auto pack) {
        Shared<uint4>(OctetAddress(plane, column / kTileColumns, octet, lane)) =
            query.Octet(i, pack);
      };
      if (keys.family == Family::kBf16) {
        write(0, [](float a, float b) { return PackPair<Operand::kBf16>(a, b); });
        write(1, [](float a, float b) { return Bf16Remainder(a, b); });
      } else {
        write(0, [](float a, float b) { return PackPair(a, b); });
      }
    }
  }

  uint32_t address_;
};

// Short sums in f16, which an MMA with ones then adds up in f32, across the lanes of a row too.
template <int kPairs>
KVFOLD_DEVICE void AddSquares(const uint32_t (&keys)[2][kPairs], float (&squares)[4]) {
  uint32_t sums[4];
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    __half2 sum = {};
#pragma unroll
    for (int i = 0; i < kPairs / 2; ++i) {
      const auto pair = BitCast<__half2>(keys[part % 2][part / 2 * kPairs / 2 + i]);
      sum = __hfma2(pair, pair, sum);
    }
    sums[part] = BitCast<uint32_t>(sum);
  }
  Mma(squares, sums, PackPair(1, 1), PackPair(1, 1));
}

// Lane 4g + t gets columns 2t and 2t + 1 for key g, then for key g + 8. Keys are never dequantized:
// their scales multiply the products.
template <typename KeyReader, int kDim, int kColumnTiles>
KVFOLD_DEVICE void DotKeys(const Source& source, const Place (&vectors)[2],
                           const TeamQueries<kDim, kColumnTiles>& queries,
                           float (&dots)[kColumnTiles][4]) {
  constexpr Family kFamily = KeyReader::kFamily;
  constexpr Operand kOperand = KeyReader::kOperand;
  constexpr int kChunk = ChunkDim(kFamily, kDim);
  constexpr int kCount = kChunk / 4;
  constexpr int kUnroll = kTurboBlockDim / kChunk;

  float squares[4] = {};  // Of mse's levels, laid out like the dots.
#pragma unroll
  for (int i = 0; i < 4 * kColumnTiles; ++i) dots[i / 4][i % 4] = 0;

#pragma unroll kUnroll
  for (int chunk = 0; chunk < kDim / kChunk; ++chunk) {
    if (chunk > 0 && chunk * kChunk >= source.coded_dim) break;
    uint32_t keys[2][kCount / 2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      ReadQuarter<KeyReader, kChunk>(source, vectors[row], chunk, LaneInRow(), keys[row]);
    }

    constexpr bool kScaledByChunk = kFamily == Family::kBlockInt || kFamily == Family::kTurbo;
    float chunk_dots[kColumnTiles][4] = {};
    auto& sums = kScaledByChunk ? chunk_dots : dots;
#pragma unroll
    for (int octet = 0; octet < kCount / 8; ++octet) {
      const uint32_t* upper = keys[0] + 4 * octet;
      const uint32_t* lower = keys[1] + 4 * octet;
      const uint32_t a[2][4] = {{upper[0], lower[0], upper[1], lower[1]},
                                {upper[2], lower[2], upper[3], lower[3]}};
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) {
#pragma unroll
        for (int plane = 0; plane < (kOperand == Operand::kBf16 ? 2 : 1); ++plane) {
          const uint4 b = queries.Octet(plane, tile, chunk * kCount / 8 + octet);
          Mma<kOperand>(sums[tile], a[0], b.x, b.y);
          Mma<kOperand>(sums[tile], a[1], b.z, b.w);
        }
      }
    }
    if constexpr (kFamily == Family::kMse) AddSquares(keys, squares);
    if constexpr (kScaledByChunk) {
      const float scales[2] = {source.Scale(vectors[0], chunk), source.Scale(vectors[1], chunk)};
#pragma unroll
      for (int i = 0; i < 4 * kColumnTiles; ++i) {
        dots[i / 4][i % 4] += chunk_dots[i / 4][i % 4] * scales[i % 4 / 2];
      }
    }
  }

  if constexpr (kFamily == Family::kMse) {  // oracle[mse-read]: triton_turboquant_decode.py:178-223
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float gain = source.Scale(vectors[row], 0) * InverseSqrt(squares[2 * row]);
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; ++i) dots[i / 2][2 * row + i % 2] *= gain;
    }
  }
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_KEYS_CUH_
