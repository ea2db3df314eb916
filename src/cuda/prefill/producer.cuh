// A producer warp: fills its share of each stage, from packed pages or from the exact tail.
#ifndef SRC_CUDA_PREFILL_PRODUCER_CUH_
#define SRC_CUDA_PREFILL_PRODUCER_CUH_

#include <cmath>
#include <cstdint>

#include "src/cuda/codecs/readers.cuh"
#include "src/cuda/codecs/tile_ring.cuh"
#include "src/cuda/device/health.cuh"
#include "src/cuda/prefill/expand.cuh"
#include "src/cuda/prefill/schedule.cuh"
#include "src/cuda/prefill/stages.cuh"

namespace kvfold::cuda {

template <PrefillShape kShape>
class Producer {
 public:
  static constexpr int kBarrierBytes = kProducerWarps * kMaxPackedStages * 2 * Barrier::kBytes;

  KVFOLD_DEVICE Producer(const PrefillParams& params, uint32_t shared, uint32_t barriers, int warp)
      : params_(params),
        shared_(shared),
        turn_(warp),
        stages_(params, shared),
        packed_(
            params.call.cache, params.tiles, params.packed_stages,
            shared + params.rings_offset + warp * params.packed_stages * params.tiles.stage_bytes,
            barriers + warp * (kBarrierBytes / kProducerWarps), /*seat=*/0) {
    __syncwarp();
  }

  KVFOLD_DEVICE void FromCache(const PrefillSegment& segment) {
    const AttendCall& call = params_.call;
    const Phase phase = segment.phases[0].MadeUniform();
    const TileWalk walk = {
        .pages = call.page_table + segment.columns.sequence * call.page_table_stride,
        .first_head = segment.columns.kv_head,
        .keys = phase.keys,
        .first = phase.first_token + turn_ * kTileTokens,
        .step = kProducerWarps * kTileTokens,
        .end = min(phase.end_token, phase.keys.end)};
    packed_.Start(walk);
    const auto expand = [&](int token, int side, const uint32_t (&rows)[2], float (&factors)[2]) {
      const uint32_t stage = packed_.Acquire();
      const SideReader<Sides::kBoth, kAnyCodec, kDim> reader(
          (side == 0 ? call.cache.key : call.cache.value).layout,
          side == 0 ? params_.tiles.key : params_.tiles.value, shared_);
      const auto vector = [&](int half) {
        return Place{0, stage + packed_.Offset(side, Key(phase.keys, token, half) - token)};
      };
      const Place vectors[2] = {vector(0), vector(1)};
      reader.With([&](auto codec) {
        using Codec = decltype(codec);
        ExpandBoth<kDim <= 128 && Codec::kFamily != Family::kBlockInt>(
            vectors, rows, factors,
            [&](auto&... some) { ExpandPacked<Codec, kDim>(reader.source(), some...); });
      });
      // An infinite factor makes every column NaN.
      if (Any(packed_.MetBadPage())) factors[0] = INFINITY;
    };
    ForEachTile(phase, expand, [&](int token) { packed_.Release(walk, token); });
    if (packed_.MetBadPage()) ReportFaults(params_.health, Health::kBadPage);
  }

  KVFOLD_DEVICE void FromTail(const PrefillSegment& segment) {
    const AttendCall& call = params_.call;
    const Phase phase = segment.phases[1].MadeUniform();
    const auto expand = [&](int token, int side, const uint32_t (&rows)[2], float (&factors)[2]) {
      const ConstRows& tail = side == 0 ? call.tail_keys : call.tail_values;
      const auto vector = [&](int half) {
        return tail.Row(segment.sequence.TailRow(Key(phase.keys, token, half)),
                        segment.columns.kv_head);
      };
      const std::byte* const vectors[2] = {vector(0), vector(1)};
      if (params_.tail_aligned) {
        ExpandBoth<kDim <= 128>(vectors, rows, factors, [&](auto&... some) {
          ExpandAligned<kDim>(tail.dtype, call.cache.head_dim, some...);
        });
      } else {
        ExpandBoth<false>(vectors, rows, factors, [&](auto& vector, auto& row, auto& factor) {
          factor[0] = ExpandAny<kDim>(vector[0], tail.dtype, call.cache.head_dim, row[0]);
        });
      }
    };
    ForEachTile(phase, expand, [](int) {});
  }

 private:
  static constexpr int kDim = kShape.dim;
  static constexpr int kTiles = StageRing<kShape>::kTiles;
  static_assert(kTiles == kProducerWarps || 2 * kTiles == kProducerWarps);

  // A lane works on rows r and r + 8 of a tile. Rows outside the keys may hold anything, NaN too,
  // so their nearest neighbour stands in.
  static KVFOLD_DEVICE int Key(KeyRange keys, int token, int half) {
    return min(max(token + 8 * half + Lane() % 8, keys.begin), keys.end - 1);
  }

  // The warps take the phase's tiles in turn. Those past its last key are zeros.
  template <typename Expand, typename Done>
  KVFOLD_DEVICE void ForEachTile(const Phase& phase, Expand expand, Done done) {
#pragma unroll 1
    for (int first = phase.first_token; first < phase.end_token;
         first += kShape.StageKeys(), stages_.Advance()) {
      const int tile = turn_;
      turn_ ^= kTiles % kProducerWarps;
      if (tile >= kTiles) continue;
      const int token = first + tile * kTileTokens;
      stages_.AwaitEmpty();
#pragma unroll 1
      for (int i = 0; i < 2 / kShape.Blocks(); ++i) {
        const int side = i + RankOf<kShape>();
        const uint32_t row =
            stages_.Matrix(side) + RowOffset<kDim>(tile * kTileTokens + Lane() % 8);
        const uint32_t rows[2] = {row, row + RowOffset<kDim>(8)};
        float factors[2] = {1, 1};
        if (token < phase.keys.end) [[likely]] {
          expand(token, side, rows, factors);
        } else {
          Quarters<kDim, 32>().Write(rows[0]);
          Quarters<kDim, 32>().Write(rows[1]);
        }
        if (Lane() < kTileTokens) {
          Shared<uint8_t>(stages_.Exponents(side) + tile * kTileTokens + Lane()) =
              __float_as_uint(Lane() < 8 ? factors[0] : factors[1]) >> 23;
        }
      }
      stages_.Publish(tile);
      if (token < phase.keys.end) done(token);
    }
  }

  const PrefillParams& params_;
  uint32_t shared_;
  int turn_;  // Its next tile, counted from the start of the next stage.
  StageRing<kShape> stages_;
  TileRing packed_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_PRODUCER_CUH_
