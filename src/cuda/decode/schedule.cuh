// Shares the batch's tiles evenly among the ranges. Lengths live on the device, so every block
// works out its own shares.
#ifndef SRC_CUDA_DECODE_SCHEDULE_CUH_
#define SRC_CUDA_DECODE_SCHEDULE_CUH_

#include <cstdint>

#include "src/core/arithmetic.h"
#include "src/cuda/decode/guess.cuh"
#include "src/cuda/decode/params.h"
#include "src/cuda/device/warp.cuh"
#include "src/cuda/softmax/sequence.cuh"

namespace kvfold::cuda {

// The part of an item that lies in one range.
struct Segment {
  Sequence sequence;
  KeyRange keys;  // Those in the cache that any of its queries sees.
  Columns columns;
  int first_token;  // Of its first tile.
  int end_token;
  int first_tail_tile;  // Counted from the first key in the exact tail that a query sees.
  int end_tail_tile;
  int start;  // Positions among the costs of the whole batch.
  int end;
  int item_start;
  int item_end;
};

template <int kColumns>
class Schedule {
 public:
  Schedule() = default;

  // The whole block calls this. Each warp adds up a run of sequences, whose faults it gets.
  KVFOLD_DEVICE Schedule(const DecodeParams& params, const Guess& guess, uint32_t shared, int warp,
                         int range, uint32_t& faults)
      : padded_cost_(0), index_(0), start_(0) {
    const int batch = params.call.batch;
    RunCost run = {};
#pragma unroll 1
    for (int i = warp * params.warp_sequences + Lane();
         i < min((warp + 1) * params.warp_sequences, batch); i += kLanes) {
      const Work work = Describe(params, guess, i);
      faults |= work.sequence.faults;
      run.total += work.Cost();
      run.costliest =
          max(run.costliest, work.items == params.usual_items ? work.item_cost : kNotAlike);
    }
    auto* runs = &Shared<RunCost>(shared + params.run_costs_offset);
    run = run.OverLanes();
    if (Lane() == 0) runs[warp] = run;
    __syncthreads();
    run = Lane() * params.warp_sequences < batch ? runs[Lane()] : RunCost{};
    const auto [total, costliest] = run.OverLanes();
    // A range too short to give each crew a tile would only add work for the combine kernel.
    quota_ = max(params.by_ranges.Divide(total + params.ranges - 1),
                 params.item_cost + params.team_crews);

    const int parts = params.ranges_per_item;
    const int part =
        max(params.by_ranges_per_item.Divide(costliest - params.item_cost + parts - 1), 1);
    if (parts > 0 && costliest != kNotAlike && part <= quota_ + params.item_cost) {
      quota_ = part;
      padded_cost_ = part * parts;
      index_ = params.by_ranges_per_sequence.Divide(range);
      start_ = index_ * params.usual_items * padded_cost_;
      position_ = range * quota_;
      end_ = index_ < batch ? position_ + quota_ : 0;
      return;
    }

    position_ = range * quota_;
    end_ = min(position_ + quota_, total);
    if (position_ >= end_) return;
    SkipFinished(run.total, position_, start_, index_);
    index_ *= params.warp_sequences;
    while (
        SkipFinished(Describe(params, guess, index_ + Lane()).Cost(), position_, start_, index_)) {
    }
  }

  KVFOLD_DEVICE bool Done() const { return Uniform(position_ - end_) >= 0; }

  KVFOLD_DEVICE Segment Next(const DecodeParams& params, const Guess& guess, int kv_head) {
    Work work;
#pragma unroll 1
    for (;; ++index_) {
      work = Describe(params, guess, index_);
      if (start_ + work.Cost() > position_) break;
      start_ += work.Cost();
    }
    const int item = work.items == 1 ? 0 : Quotient(position_ - start_, work.item_cost);
    const int item_start = start_ + item * work.item_cost;
    const int item_end = item_start + work.item_cost;
    const int stop = min(item_end, end_);
    const Sequence& sequence = work.sequence;
    const int tiles = RunsOver<kTileTokens>(work.keys);
    const auto tiles_before = [&](int position) {
      return max(position - item_start - (padded_cost_ > 0 ? 0 : params.item_cost), 0)
             << params.unit_shift;
    };
    const auto token_at = [&](int position) {
      return FirstTileToken(work.keys) + min(tiles_before(position), tiles) * kTileTokens;
    };
    const auto tail_tile_at = [&](int position) {
      return min(params.by_tail_cost.Divide(max(tiles_before(position) - tiles, 0)),
                 work.tail_tiles);
    };
    const int columns = sequence.queries.size() * params.group_size - item * kColumns;
    const Segment segment = {.sequence = sequence,
                             .keys = work.keys,
                             .columns = {index_, kv_head, sequence.queries.begin, item * kColumns,
                                         min(columns, kColumns)},
                             .first_token = token_at(position_),
                             .end_token = token_at(stop),
                             .first_tail_tile = tail_tile_at(position_),
                             .end_tail_tile = tail_tile_at(stop),
                             .start = position_,
                             .end = stop,
                             .item_start = item_start,
                             .item_end = item_end};
    position_ = stop;
    return segment;
  }

  KVFOLD_DEVICE SplitItem Split(const Segment& segment) const {
    const int first_range = Quotient(segment.item_start, quota_);
    return {segment.columns, first_range, Quotient(segment.item_end - 1, quota_) - first_range};
  }

 private:
  static constexpr int kNotAlike = 1 << 30;

  struct RunCost {
    int total;
    int costliest;  // Of its items.

    KVFOLD_DEVICE RunCost OverLanes() const {
      return {static_cast<int>(__reduce_add_sync(kAllLanes, total)),
              __reduce_max_sync(kAllLanes, costliest)};
    }
  };
  static_assert(sizeof(RunCost) == kRunCostBytes);

  struct Work {
    Sequence sequence;
    KeyRange keys;
    int tail_tiles;
    int items;
    int item_cost;

    KVFOLD_DEVICE int Cost() const { return items * item_cost; }
  };

  static KVFOLD_DEVICE int Quotient(uint32_t a, uint32_t b) { return static_cast<int>(a / b); }

  KVFOLD_DEVICE Work Describe(const DecodeParams& params, const Guess& guess, int index) const {
    if (index >= params.call.batch) return {};
    const Sequence sequence = CheckSequence(params.call, guess.Of(index));
    const int queries = sequence.queries.size();
    const KeyRange keys = sequence.Keys(params.call, 0, queries - 1, /*in_tail=*/false);
    int tail_tiles = 0;
    if (params.call.tail_keys.data != nullptr) [[unlikely]] {
      const KeyRange tail = sequence.Keys(params.call, 0, queries - 1, /*in_tail=*/true);
      tail_tiles = RunsOver<kTileTokens>({0, tail.end - tail.begin});
    }
    const int tiles = RunsOver<kTileTokens>(keys) + tail_tiles * params.tail_cost;
    const int units = (tiles + (1 << params.unit_shift) - 1) >> params.unit_shift;
    return {
        sequence, keys, tail_tiles,
        queries > params.max_decode_queries ? 0 : CeilDiv(queries * params.group_size, kColumns),
        padded_cost_ > 0 ? padded_cost_ : units + params.item_cost};
  }

  int quota_;
  int position_;
  int end_;
  int padded_cost_;  // Of every item, if they have ranges of their own.
  int index_;        // No sequence before this one reaches position_.
  int start_;        // Of that sequence.
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_SCHEDULE_CUH_
