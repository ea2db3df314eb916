// Takes a warp through its share of a segment's tiles in the cache.
#ifndef SRC_CUDA_DECODE_TILE_LOOP_CUH_
#define SRC_CUDA_DECODE_TILE_LOOP_CUH_

#include <cstdint>

#include "src/cuda/decode/accumulator.cuh"
#include "src/cuda/decode/station.cuh"
#include "src/cuda/device/health.cuh"
#include "src/cuda/softmax/logits.cuh"

namespace kvfold::cuda {

// Where the vectors that this lane reads lie in a stage. Lane 4g + t reads the keys and the scales
// of rows g and g + 8, and the values of rows 2t, 2t + 1, 2t + 8 and 2t + 9.
struct TileRows {
  uint32_t keys[2];
  uint32_t scales[2];
  uint32_t values[4];
};

template <int kDim, int kColumnTiles, int kKey, int kValue>
class TileLoop {
 public:
  explicit KVFOLD_DEVICE TileLoop(Station<kDim, kColumnTiles, kKey, kValue>& station)
      : station_(station), params_(station.params), call_(params_.call) {}

  // Leaves this warp's partial result in its ring.
  KVFOLD_DEVICE void Run() {
    Sums sums;
    const TileWalk& noted_walk = station_.Note().walk;
    const int step = params_.team_crews * kTileTokens;
    for (int token = Uniform(noted_walk.first); token < Uniform(noted_walk.end);) {
      // Every query sees these keys, so tiles within them need no mask. The first tile is masked
      // all the same, which keeps its logits above -inf.
      const Sequence& noted = station_.Note().segment.sequence;
      const KeyRange common = call_.VisibleKeys(noted.length - 1, noted.Position(0), noted.cached);
      const bool inside = token >= common.begin && token + kTileTokens <= common.end;
      const bool rows_stay = inside && !params_.tiles.rows_wander;
      const int stop =
          Uniform(rows_stay ? min(noted_walk.end, common.end - kTileTokens + 1) : token + 1);
      const bool plain = inside && call_.softcap == 0 && call_.alibi == nullptr;
      const int special_until = Uniform(!plain ? stop : noted_walk.first + 1);
      const TileRows rows = Locate(noted_walk.keys.begin - token, noted_walk.keys.end - 1 - token);
#pragma unroll 1
      do {
        AttendTile(station_.ring.Acquire(), rows, sums, [&](typename Sums::PerKey& logits) {
          if (token < special_until) [[unlikely]]
            ApplyOptions(token, !inside || token == noted_walk.first, logits);
        });
        station_.ring.Release(noted_walk, token);
        token += step;
      } while (token < stop);
    }

    station_.post = station_.Note().post;
    // This also waits until the rest of the crew has stopped reading the ring.
    const bool bad_page = params_.tiles.crew > 1
                              ? SyncWarpsAny(1 + station_.post.local_team, params_.team_warps,
                                             station_.ring.MetBadPage())
                              : Any(station_.ring.MetBadPage());
    const uint32_t faults = (bad_page ? Health::kBadPage : 0) |
                            ScaleFaults(call_.cache, station_.post.head) |
                            (station_.queries.HasBadBalance() ? Health::kBadScale : 0);
    // Through a shuffle, or the compiler would keep its address in registers over the tile loop.
    auto* health = BitCast<Health*>(Uniform(BitCast<uint64_t>(params_.health)));
    if (Lane() == 0) ReportFaults(health, faults);
    sums.Write(station_.RingOf(station_.post.warp), station_.Note().segment.columns.count,
               station_.values.source(), (faults | station_.Note().segment.sequence.faults) != 0);
  }

 private:
  using Sums = Accumulator<kDim, kColumnTiles>;

  // Rows outside [first, last] may hold anything, NaN too, so their nearest neighbour stands in.
  KVFOLD_DEVICE TileRows Locate(int first, int last) const {
    const auto key = [&](int row) { return station_.ring.Offset(0, min(max(row, first), last)); };
    const auto value = [&](int row) { return station_.ring.Offset(1, min(max(row, first), last)); };
    const int g = LaneRow();
    const int t = LaneInRow();
    return {{key(g), key(g + 8)},
            {value(g), value(g + 8)},
            {value(2 * t), value(2 * t + 1), value(2 * t + 8), value(2 * t + 9)}};
  }

  template <typename Adjust>
  KVFOLD_DEVICE void AttendTile(uint32_t stage, const TileRows& rows, Sums& sums,
                                Adjust adjust) const {
    // With every reader's offsets hoisted out of the loop, registers would run out.
    const auto at = [&](uint32_t row) {
      return kKey == kAnyCodec ? Place{0, stage + row} : Place{stage, row};
    };
    const Place keys[2] = {at(rows.keys[0]), at(rows.keys[1])};
    const Place scaled[2] = {at(rows.scales[0]), at(rows.scales[1])};
    const Place values[4] = {at(rows.values[0]), at(rows.values[1]), at(rows.values[2]),
                             at(rows.values[3])};
    typename Sums::PerKey logits;
    station_.keys.With([&](auto reader) {
      DotKeys<decltype(reader)>(station_.keys.source(), keys, station_.queries, logits);
    });
    const ValueScales scales = ReadValueScales(station_.values.source(), scaled);
#pragma unroll
    for (int i = 0; i < 4 * kColumnTiles; ++i) {
      // Unfused, so that a huge logit equals the reference that is made from it.
      const float2 factors = station_.queries.Factors(i / 4);
      logits[i / 4][i % 4] = __fmul_rn(logits[i / 4][i % 4], i % 2 == 0 ? factors.x : factors.y);
    }
    adjust(logits);
    sums.Weigh(logits, scales, station_.values.source().family == Family::kMinmax);
    station_.values.With([&](auto reader) {
      sums.template AddValues<decltype(reader)>(station_.values.source(), values, scaled, scales,
                                                logits);
    });
  }

  // oracle[attend-score-order]: triton_unified_attention.py:536-554
  KVFOLD_DEVICE void ApplyOptions(int token, bool masked, typename Sums::PerKey& logits) const {
    const Segment& segment = station_.Note().segment;
    if (call_.softcap > 0) {
#pragma unroll
      for (int i = 0; i < 4 * kColumnTiles; ++i)
        logits[i / 4][i % 4] =
            Softcap(call_, logits[i / 4][i % 4],
                    station_.queries.Shift(i / 4 * kTileColumns + 2 * LaneInRow() + i % 2));
    }
    if (!masked && call_.alibi == nullptr) return;
#pragma unroll
    for (int i = 0; i < 2 * kColumnTiles; ++i) {
      const ColumnOwner owner =
          OwnerOf(params_, segment.columns, i / 2 * kTileColumns + 2 * LaneInRow() + i % 2);
      const int query = segment.sequence.Position(owner.query);
      const float slope = AlibiSlope(call_, owner.query_head);
      const int key = token + LaneRow();
      const KeyRange visible = VisibleFrom(call_, query, segment.keys, key);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float& logit = logits[i / 2][2 * row + i % 2];
        logit = Mask(
            Saturate(Alibi(logit, slope, static_cast<float>(key + 8 * row - query)), kLogitLimit),
            8 * row, visible);
      }
    }
  }

  Station<kDim, kColumnTiles, kKey, kValue>& station_;
  const DecodeParams& params_;
  const AttendCall& call_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_TILE_LOOP_CUH_
