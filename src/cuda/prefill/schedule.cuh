// Shares the stages of all heads' items evenly among the blocks. One warp of each block works out
// its share from the lengths on the device.
#ifndef SRC_CUDA_PREFILL_SCHEDULE_CUH_
#define SRC_CUDA_PREFILL_SCHEDULE_CUH_

#include <cstdint>

#include "src/core/arithmetic.h"
#include "src/cuda/device/warp.cuh"
#include "src/cuda/prefill/params.h"
#include "src/cuda/softmax/columns.cuh"
#include "src/cuda/softmax/sequence.cuh"

namespace kvfold::cuda {

// The stages of a segment that come from the cache, or those that come from the exact tail.
struct Phase {
  KeyRange keys;
  int first_token;
  int end_token;

  KVFOLD_DEVICE Phase MadeUniform() const {
    return {{Uniform(keys.begin), Uniform(keys.end)}, Uniform(first_token), Uniform(end_token)};
  }
};

// The part of an item that lies in one range.
struct PrefillSegment {
  Sequence sequence;
  Columns columns;   // None if the range is done.
  Phase phases[2];   // The cache, then the tail.
  uint32_t balance;  // The address of its head's StagedBalance, or 0.
  bool opens_item;
  bool closes_item;
};

template <int kStageKeys>
class PrefillSchedule {
 public:
  KVFOLD_DEVICE PrefillSchedule(const PrefillParams& params, int range) {
    const int batch = params.call.batch;
    int64_t head_cost = 0;
    const int64_t first_cost = SequenceCost(params, Lane());
#pragma unroll 1
    for (int i = Lane(); i < batch; i += kLanes)
      head_cost += i < kLanes ? first_cost : SequenceCost(params, i);
    head_cost = Reduce(head_cost, 1, kLanes, [](int64_t a, int64_t b) { return a + b; });
    if (head_cost == 0) return;
    const int64_t total = head_cost * params.call.cache.kv_heads;
    quota_ = max(CeilDiv<int64_t>(total, params.ranges), int64_t{2 * kItemCost});
    position_ = range * quota_;
    end_ = min(position_ + quota_, total);
    if (position_ >= end_) return;

    head_ = static_cast<int>(position_ / head_cost);
    start_ = head_ * head_cost;
    for (int64_t cost = first_cost; SkipFinished(cost, position_, start_, index_);) {
      cost = SequenceCost(params, index_ + Lane());
    }
    const Sequence sequence = ReadSequence(params.call, index_);
    while (SkipFinished<int64_t>(ItemOf(params, sequence, item_ + Lane()).Cost(), position_, start_,
                                 item_)) {
    }
  }

  // If the segment begins inside its item, `split`, unless null, gets the record for the combine
  // kernel.
  KVFOLD_DEVICE PrefillSegment Next(const PrefillParams& params, SplitItem* split) {
    if (position_ >= end_) return {};
    Sequence sequence = ReadSequence(params.call, index_);
    while (item_ >= ItemCount(params, sequence)) {
      item_ = 0;
      if (++index_ == params.call.batch) {
        index_ = 0;
        ++head_;
      }
      sequence = ReadSequence(params.call, index_);
    }
    const Item item = ItemOf(params, sequence, item_);
    const int64_t item_end = start_ + item.Cost();
    const int64_t stop = min(item_end, end_);
    PrefillSegment segment = {
        .sequence = sequence,
        .columns = {index_, head_, sequence.queries.begin, item_ * params.columns, item.columns},
        .opens_item = position_ == start_,
        .closes_item = stop == item_end};
    int skipped = kItemCost;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int stages = RunsOver<kStageKeys>(item.keys[i]);
      const auto token_at = [&](int64_t position) {
        return FirstTileToken(item.keys[i]) +
               min(max(static_cast<int>(position - start_) - skipped, 0), stages) * kStageKeys;
      };
      segment.phases[i] = {item.keys[i], token_at(position_), token_at(stop)};
      skipped += stages;
    }
    if (!segment.opens_item && split != nullptr) {
      const auto first_range = static_cast<int>(start_ / quota_);
      *split = {segment.columns, first_range,
                static_cast<int>((item_end - 1) / quota_) - first_range};
    }
    position_ = stop;
    start_ = item_end;
    ++item_;
    return segment;
  }

 private:
  // Reading an item's queries and writing its output takes about as long as this many stages.
  static constexpr int kItemCost = 384 / kStageKeys;

  struct Item {
    int columns;
    KeyRange keys[2];

    KVFOLD_DEVICE int Cost() const {
      return columns <= 0
                 ? 0
                 : kItemCost + RunsOver<kStageKeys>(keys[0]) + RunsOver<kStageKeys>(keys[1]);
    }
  };

  static KVFOLD_DEVICE int ItemCount(const PrefillParams& params, const Sequence& sequence) {
    const int queries = sequence.queries.size();
    return queries > params.max_decode_queries
               ? CeilDiv(queries * params.group_size, params.columns)
               : 0;
  }

  static KVFOLD_DEVICE Item ItemOf(const PrefillParams& params, const Sequence& sequence,
                                   int item) {
    const int first = item * params.columns;
    const int columns = min(sequence.queries.size() * params.group_size - first, params.columns);
    const int first_query = params.by_group_size.Divide(first);
    const int last_query = params.by_group_size.Divide(first + columns - 1);
    return {columns,
            {sequence.Keys(params.call, first_query, last_query, /*in_tail=*/false),
             sequence.Keys(params.call, first_query, last_query, /*in_tail=*/true)}};
  }

  static KVFOLD_DEVICE int64_t SequenceCost(const PrefillParams& params, int index) {
    const Sequence sequence =
        index < params.call.batch ? ReadSequence(params.call, index) : Sequence{};
    const int items = ItemCount(params, sequence);
    int64_t cost = 0;
#pragma unroll 1
    for (int item = 0; item < items; ++item) cost += ItemOf(params, sequence, item).Cost();
    return cost;
  }

  int64_t quota_ = 0;
  int64_t position_ = 0;
  int64_t end_ = 0;
  int64_t start_ = 0;  // Of the item that comes next:
  int head_ = 0;
  int index_ = 0;
  int item_ = 0;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_SCHEDULE_CUH_
