// A producer warp: fills its share of each stage, from packed pages or from the exact tail.
#ifndef SRC_CUDA_PREFILL_PRODUCER_CUH_
#define SRC_CUDA_PREFILL_PRODUCER_CUH_

#include <cmath>
#include <cstdint>

#include "src/cuda/codecs/readers.cuh"
#include "src/cuda/device/health.cuh"
#include "src/cuda/prefill/expand.cuh"
#include "src/cuda/prefill/packed_ring.cuh"
#include "src/cuda/prefill/schedule.cuh"
#include "src/cuda/prefill/stages.cuh"

namespace kvfold::cuda {

template <PrefillShape kShape>
class Producer {
 public:
  KVFOLD_DEVICE Producer(const PrefillParams& params, uint32_t shared, int warp)
      : params_(params), shared_(shared), warp_(warp), turn_(warp), stages_(params, shared) {}

  KVFOLD_DEVICE void FromCache(const PrefillSegment& segment) {
    const Cache& cache = params_.call.cache;
    const Phase phase = segment.phases[0].MadeUniform();
    Ring packed(
        params_, segment.columns, phase.keys, phase.first_token + turn_ * kTileTokens,
        min(phase.end_token, phase.keys.end),
        shared_ + params_.rings_offset + warp_ * params_.packed_stages * params_.packed_bytes);
    const auto expand = [&](int /*token*/, int side, const uint32_t (&rows)[2],
                            float (&factors)[2]) {
      const int own_side = side - RankOf<kShape>();
      if (own_side == 0) {
        packed.FindNext();
        packed.Acquire();
      }
      const SideReader<Sides::kBoth, kAnyCodec, kDim> reader(
          (side == 0 ? cache.key : cache.value).layout,
          side == 0 ? params_.tiles.key : params_.tiles.value, shared_);
      const Place vectors[2] = {packed.Vector(own_side, 0), packed.Vector(own_side, 1)};
      reader.With([&](auto codec) {
        using Codec = decltype(codec);
        ExpandBoth<kDim <= 128 && Codec::kFamily != Family::kBlockInt>(
            vectors, rows, factors,
            [&](auto&... some) { ExpandPacked<Codec, kDim>(reader.source(), some...); });
      });
      // An infinite factor makes every column NaN.
      if (packed.MetBadPage()) factors[0] = INFINITY;
    };
    ForEachTile(phase, expand, [&] { packed.Refill(); });
    if (packed.MetBadPage()) ReportFaults(params_.health, Health::kBadPage);
  }

  KVFOLD_DEVICE void FromTail(const PrefillSegment& segment) {
    const AttendCall& call = params_.call;
    const Phase phase = segment.phases[1].MadeUniform();
    const auto expand = [&](int token, int side, const uint32_t (&rows)[2], float (&factors)[2]) {
      const ConstRows& tail = side == 0 ? call.tail_keys : call.tail_values;
      const auto vector = [&](int half) {
        return tail.Row(
            segment.sequence.TailRow(NearestKey(phase.keys, token + 8 * half + Lane() % 8)),
            segment.columns.kv_head);
      };
      const std::byte* const vectors[2] = {vector(0), vector(1)};
      const uint32_t balance = side == 0 ? segment.balance : 0;
      bool done = params_.tail_aligned;
      if (done) {
        ExpandBoth<kDim <= 128>(vectors, rows, factors, [&](auto&... some) {
          done &= ExpandAligned<kDim>(tail.dtype, call.cache.head_dim, balance, some...);
        });
      }
      if (!done) {
        __syncwarp();  // It shares a row out differently.
        ExpandBoth<false>(vectors, rows, factors, [&](auto& vector, auto& row, auto& factor) {
          factor[0] = ExpandAny<kDim>(vector[0], tail.dtype, call.cache.head_dim, balance, row[0]);
        });
      }
    };
    ForEachTile(phase, expand, [] {});
  }

 private:
  using Ring = PackedRing<kShape>;
  static constexpr int kDim = kShape.dim;
  static constexpr int kTiles = StageRing<kShape>::kTiles;
  static_assert(kTiles == kProducerWarps || 2 * kTiles == kProducerWarps);

  // The warps take the phase's tiles in turn. Those past its last key are zeros. A lane works on
  // rows r and r + 8.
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
      if (token < phase.keys.end) done();
    }
  }

  const PrefillParams& params_;
  uint32_t shared_;
  int warp_;
  int turn_;  // Its next tile, counted from the start of the next stage.
  StageRing<kShape> stages_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_PRODUCER_CUH_
