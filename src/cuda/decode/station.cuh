// A warp's place in its team, and where it keeps things in shared memory.
#ifndef SRC_CUDA_DECODE_STATION_CUH_
#define SRC_CUDA_DECODE_STATION_CUH_

#include <cstdint>

#include "src/cuda/codecs/readers.cuh"
#include "src/cuda/codecs/tile_ring.cuh"
#include "src/cuda/decode/keys.cuh"
#include "src/cuda/decode/params.h"
#include "src/cuda/decode/schedule.cuh"

namespace kvfold::cuda {

// Where a warp stands.
struct Post {
  int warp;
  int local_team;  // Within the block.
  int crew;        // Within the team.
  int seat;        // Within the crew.
  int range;
  int head;
};

KVFOLD_DEVICE Post FindPost(const DecodeParams& params) {
  const int warp = Warp();
  const int local_team = params.by_team_warps.Divide(warp);
  const int member = warp - local_team * params.team_warps;
  const int crew = params.by_crew.Divide(member);
  const int seat = member - crew * params.tiles.crew;
  const int team = static_cast<int>(blockIdx.x) * params.teams_per_block + local_team;
  const int range = params.by_head_groups.Divide(team);
  return {warp, local_team, crew,
          seat, range,      (team - range * params.head_groups) * params.tiles.crew + seat};
}

template <int kDim, int kColumnTiles, int kKey, int kValue>
struct Station {
  static constexpr int kColumns = kColumnTiles * kTileColumns;

  struct Notes {
    Schedule<kColumns> schedule;
    Segment segment;
    TileWalk walk;
    Post post;
  };
  static_assert(sizeof(Notes) <= kNoteBytes);

  KVFOLD_DEVICE Station(const DecodeParams& params, uint32_t shared)
      : params(params),
        shared(Uniform(shared)),
        post(FindPost(params)),
        notes(Uniform(shared + params.notes_offset + post.warp * kNoteBytes)),
        keys(params.call.cache.key.layout, params.tiles.key, this->shared),
        values(params.call.cache.value.layout, params.tiles.value, this->shared),
        queries(shared + params.queries_offset +
                (post.local_team * params.tiles.crew + post.seat) * params.query_bytes),
        ring(params.call.cache, params.tiles, params.stages, RingOf(post.warp - post.seat),
             shared + params.barriers_offset +
                 (post.warp - post.seat) * params.stages * 2 * Barrier::kBytes,
             post.seat) {}

  KVFOLD_DEVICE Notes& Note() const { return Shared<Notes>(notes); }

  KVFOLD_DEVICE uint32_t RingOf(int warp) const {
    return shared + params.rings_offset + warp * params.ring_bytes;
  }

  // Only warps that prepare queries fill theirs, and a team's first crew always does.
  KVFOLD_DEVICE StagedBalance<kDim> BalanceOf(int warp) const {
    return StagedBalance<kDim>(shared + params.balances_offset +
                               warp * BalanceBytes(params.call.cache, kDim));
  }

  KVFOLD_DEVICE void SyncTeam() const {
    if (params.team_warps == 1) {
      __syncwarp();
    } else {
      SyncWarps(1 + post.local_team, params.team_warps);
    }
  }

  const DecodeParams& params;
  uint32_t shared;
  Post post;
  uint32_t notes;
  SideReader<Sides::kKeys, kKey, kDim> keys;
  SideReader<Sides::kValues, kValue, kDim> values;
  TeamQueries<kDim, kColumnTiles> queries;
  TileRing ring;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_STATION_CUH_
