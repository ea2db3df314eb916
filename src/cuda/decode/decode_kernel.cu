// Attention for sequences with few queries: each slot is read once for all the query heads of its
// KV head, and goes from packed bytes to tensor cores. params.h describes how the work is shared.
#include <array>
#include <cstdint>
#include <utility>

#include "src/cuda/decode/finisher.cuh"
#include "src/cuda/decode/guess.cuh"
#include "src/cuda/decode/params.h"
#include "src/cuda/decode/schedule.cuh"
#include "src/cuda/decode/station.cuh"
#include "src/cuda/decode/tile_loop.cuh"
#include "src/cuda/decode/variants.h"
#include "src/cuda/device/health.cuh"

namespace kvfold::cuda {
namespace {

// One warp's part in its team.
template <int kDim, int kColumnTiles, int kKey, int kValue>
class TeamMember {
 public:
  static constexpr int kColumns = kColumnTiles * kTileColumns;

  KVFOLD_DEVICE TeamMember(const DecodeParams& params, uint32_t shared)
      : params_(params), station_(params, shared) {}

  KVFOLD_DEVICE void Run(Guess guess) {
    guess.ShareLengths();
    if (!guess.IsOpen()) AwaitPreviousKernelOnly();
    for (bool first = true; Begin(first, guess); first = false) {
      TileLoop(station_).Run();
      SegmentFinisher(station_).Run();
      if (station_.Note().schedule.Done()) return;
      FenceAsync();
      station_.SyncTeam();
      guess.Close();  // Again, so that the compiler keeps none of it over the tile loop.
    }
  }

 private:
  // Tells the combine kernel of the item that the range begins inside. The last crew has the least
  // to do for the queries.
  KVFOLD_DEVICE void Record(bool busy) const {
    const Post& post = station_.post;
    if (post.range >= params_.ranges || post.crew != params_.team_crews - 1 || Lane() != 0) return;
    const auto& note = station_.Note();
    const bool inside = busy && note.segment.item_start < note.segment.start;
    params_.split_items[post.range * params_.call.cache.kv_heads + post.head] =
        inside ? note.schedule.Split(note.segment) : SplitItem{};
  }

  // Notes the next segment, starts its copies and prepares its queries, if there is one. The guess,
  // its correction and later segments share this body, so that their code exists once.
  KVFOLD_DEVICE bool Begin(bool first, Guess& guess) {
    const Post& post = station_.post;
    for (;; guess.Close()) {
      uint32_t faults = 0;
      const Schedule<kColumns> schedule =
          first ? Schedule<kColumns>(params_, guess, station_.shared, post.warp, post.range, faults)
                : station_.Note().schedule;
      const bool busy = !schedule.Done();
      if (busy) NoteNext(schedule, guess);
      const TileWalk walk = busy ? NotedWalk() : TileWalk{};
      station_.ring.Aim(walk);
      Guess::Inputs truth = {};
      if (guess.IsOpen()) {
        FenceAsync();
        __syncthreads();  // The rings are about to replace the copy of the lengths.
        guess.Add(station_.ring.Prefetch(walk));
        AwaitPreviousKernelOnly();
        truth = guess.Read();
      }
      if (busy) {
        const Columns columns = station_.Note().segment.columns;
        station_.queries.Write(params_, columns, station_.keys.source(), post.crew,
                               station_.BalanceOf(post.warp), [&] { station_.ring.Start(walk); });
      }
      if (!first) {
        station_.SyncTeam();
        return true;
      }
      Record(busy);
      if (!guess.Held(truth)) [[unlikely]] {
        station_.ring.Abandon(walk);
        continue;
      }
      if (blockIdx.x == 0) ReportFaults(params_.health, faults);
      if (threadIdx.x == blockDim.x - 1) {
        __threadfence();  // The combine kernel reads the records before this one has ended.
        AllowNextKernel();
      }
      return busy;
    }
  }

  KVFOLD_DEVICE void NoteNext(Schedule<kColumns> schedule, const Guess& guess) const {
    const Post& post = station_.post;
    const Segment segment = schedule.Next(params_, guess, post.head);
    const TileWalk walk = {.pages = params_.call.page_table +
                                    segment.columns.sequence * params_.call.page_table_stride,
                           .first_head = post.head - post.seat,
                           .keys = segment.keys,
                           .first = segment.first_token + post.crew * kTileTokens,
                           .step = params_.team_crews * kTileTokens,
                           .end = segment.end_token};
    __syncwarp();
    if (Lane() == 0) station_.Note() = {schedule, segment, walk, post};
    __syncwarp();
  }

  KVFOLD_DEVICE TileWalk NotedWalk() const {
    TileWalk walk = station_.Note().walk;
    walk.first = Uniform(walk.first);
    walk.end = Uniform(walk.end);
    walk.step = params_.team_crews * kTileTokens;
    return walk;
  }

  const DecodeParams& params_;
  Station<kDim, kColumnTiles, kKey, kValue> station_;
};

template <int kDim, int kColumnTiles, int kKey, int kValue>
constexpr int kMaxRegisters = Variant{kDim, kColumnTiles, kKey, kValue}.MaxRegisters(kArch);

template <int kDim, int kColumnTiles, int kKey, int kValue>
__global__ __maxnreg__((kMaxRegisters<kDim, kColumnTiles, kKey, kValue>)) void DecodeKernel(
    const __grid_constant__ DecodeParams params) {
  extern __shared__ uint4 shared_memory[];  // NOLINT(bugprone-dynamic-static-initializers)
  const uint32_t shared = SharedAddress(shared_memory);
  const Guess guess(params, shared);
  FillPairTables(shared, params.call.cache, params.tiles.value.table_offset);
  TeamMember<kDim, kColumnTiles, kKey, kValue> member(params, shared);
  member.Run(guess);
}

template <size_t kIndex>
Kernel<DecodeParams> KernelAt() {
  constexpr Variant kVariant = kVariants[kIndex];
  return KernelOf<DecodeParams, DecodeKernel<kVariant.dim, kVariant.column_tiles, kVariant.key,
                                             kVariant.value>>();
}

template <size_t... kIndex>
Kernel<DecodeParams> KernelOfVariant(int variant, std::index_sequence<kIndex...> /*all*/) {
  constexpr std::array kGetters = {&KernelAt<kIndex>...};
  return kGetters[variant]();
}

}  // namespace

Kernel<DecodeParams> GetDecodeKernel(int variant) {
  return KernelOfVariant(variant, std::make_index_sequence<kVariants.size()>());
}

}  // namespace kvfold::cuda
