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
  static constexpr int kBarrierBytes = kProducerWarps * 2 * 2 * Barrier::kBytes;

  KVFOLD_DEVICE Producer(const PrefillParams& params, uint32_t shared, uint32_t barriers, int warp)
      : params_(params),
        shared_(shared),
        turn_(warp),
        stages_(params, shared),
        packed_(params.call.cache, params.tiles, params.packed_stages,
                shared + params.rings_offset + warp * params.packed_stages * params.tiles.stage_bytes,
                barriers + warp * (kBarrierBytes / kProducerWarps), /*seat=*/0) {
    __syncwarp();
  }

  KVFOLD_DEVICE void FromCache(const PrefillSegment& segment) {
    const AttendCall& call = params_.call;
    const Phase& phase = segment.phases[0];
    const TileWalk walk = {.pages = call.page_table + segment.columns.sequence * call.page_table_stride,
                           .first_head = segment.columns.kv_head,
                           .keys = phase.keys,
                           .first = phase.first_token + turn_ * kTileTokens,
                           .step = kProducerWarps * kTileTokens,
                           .end = min(phase.end_token, phase.keys.end)};
    packed_.Start(walk);
    ForEachTile(phase, [&](int token, Tile& tile) {
      const uint32_t stage = packed_.Acquire();
      // Keys and values share this code, which halves it.
#pragma unroll 1
      for (int first = 0; first < 4; first += kTogether) {
        const int side = first / 2;
        const SideReader<Sides::kBoth, kAnyCodec, kDim> reader(
            (side == 0 ? call.cache.key : call.cache.value).layout, side == 0 ? params_.tiles.key : params_.tiles.value, shared_);
        Place vectors[kTogether];
        uint32_t rows[kTogether];
        float factors[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const int half = (first + i) % 2;
          vectors[i] = {0, stage + packed_.Offset(side, Key(walk.keys, token, half) - token)};
          rows[i] = tile.Row(side, half);
        }
        reader.With([&](auto codec) { ExpandPacked<decltype(codec), kDim>(reader.source(), vectors, rows, factors); });
#pragma unroll
        for (int i = 0; i < kTogether; ++i) tile.Set(first + i, factors[i]);
      }
      if (packed_.MetBadPage()) [[unlikely]] {
        ReportFaults(params_.health, Health::kBadPage);
        tile.poisoned = true;
      }
      packed_.Release(walk, token);
    });
  }

  KVFOLD_DEVICE void FromTail(const PrefillSegment& segment) {
    const AttendCall& call = params_.call;
    ForEachTile(segment.phases[1], [&](int token, Tile& tile) {
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        const ConstRows& rows = i < 2 ? call.tail_keys : call.tail_values;
        const std::byte* vector = rows.Row(segment.sequence.TailRow(Key(segment.phases[1].keys, token, i % 2)), segment.columns.kv_head);
        const uint32_t row = tile.Row(i / 2, i % 2);
        tile.Set(i, params_.tail_aligned ? ExpandAligned<kDim>(vector, rows.dtype, call.cache.head_dim, row)
                                                    : ExpandAny<kDim>(vector, rows.dtype, call.cache.head_dim, row));
      }
    });
  }

 private:
  static constexpr int kDim = kShape.dim;
  static constexpr int kTiles = StageRing<kShape>::kTiles;

  static constexpr int kTogether = kDim > 128 ? 1 : 2;  // As many vectors as registers hold.
  static_assert(kTiles == kProducerWarps || 2 * kTiles == kProducerWarps);

  // A tile of a stage while it is written. This lane works on rows r and r + 8 of each side.
  struct Tile {
    uint32_t stage;
    int index;
    bool poisoned = false;
    float factor = 1;  // Of the row that this lane's quarter stands for.

    KVFOLD_DEVICE int Token(int half) const { return index * kTileTokens + 8 * half + Lane() % 8; }
    KVFOLD_DEVICE uint32_t Row(int side, int half) const {
      return stage + side * kShape.MatrixBytes() + RowOffset<kDim>(Token(half));
    }
    KVFOLD_DEVICE void Set(int quarter, float row_factor) {
      if (Quarter() == quarter) factor = row_factor;
    }
    KVFOLD_DEVICE void Seal() {
      if (__any_sync(kAllLanes, poisoned)) factor = NAN;
      const int entry = Quarter() / 2 * kShape.StageKeys() + Token(Quarter() % 2);
      Shared<float>(stage + kShape.FactorsOffset() + 4 * entry) = factor;
      const bool scaled = __any_sync(kAllLanes, factor != 1) != 0;
      if (Lane() == 0) Shared<uint8_t>(stage + kShape.FlagsOffset() + index) = scaled ? 1 : 0;
    }
  };

  // Rows outside the keys may hold anything, NaN too, so their nearest neighbour stands in.
  static KVFOLD_DEVICE int Key(KeyRange keys, int token, int half) {
    return min(max(token + 8 * half + Lane() % 8, keys.begin), keys.end - 1);
  }

  // The warps take the phase's tiles in turn. Those past its last key are zeros.
  template <typename Fill>
  KVFOLD_DEVICE void ForEachTile(const Phase& phase, Fill fill) {
    const int end = phase.end_token;
    const int last_key = phase.keys.end - 1;
#pragma unroll 1
    for (int first = phase.first_token; first < end; first += kShape.StageKeys(), stages_.Advance()) {
      const int index = turn_;
      turn_ ^= kTiles % kProducerWarps;
      if (index >= kTiles) continue;
      stages_.AwaitEmpty();
      Tile tile = {stages_.Address(), index};
      if (first + index * kTileTokens <= last_key) [[likely]] {
        fill(first + index * kTileTokens, tile);
      } else {
#pragma unroll 1
        for (int i = 0; i < 4; ++i) Quarters<kDim, 32>().Write(tile.Row(i / 2, i % 2));
      }
      tile.Seal();
      FenceAsync();
      __syncwarp();
      if (Lane() == 0) stages_.Full().Arrive();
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
