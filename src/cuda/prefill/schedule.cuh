// Shares the stages of all heads' items evenly among the blocks. One warp of each block works out
// its share from the lengths on the device.
#ifndef SRC_CUDA_PREFILL_SCHEDULE_CUH_
#define SRC_CUDA_PREFILL_SCHEDULE_CUH_

#include <cstdint>
#include <functional>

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
    int64_t head_cost = 0;
    int64_t first_cost = 0;
#pragma unroll 1
    for (int first = 0; first < params.call.batch; first += kLanes) {
      const int64_t cost = SequenceCost(params, first);
      if (first == 0) first_cost = cost;
      head_cost += cost;
    }
    head_cost = Reduce(head_cost, 1, kLanes, std::plus());
    if (head_cost == 0) return;
    const int64_t total = head_cost * params.call.cache.kv_heads;
    quota_ = max(CeilDiv<int64_t>(total, params.ranges), int64_t{2 * params.least_stages});
    begin_ = range * quota_;
    if (begin_ >= total) return;
    end_ = min(begin_ + quota_, total);

    head_ = static_cast<int>(begin_ / head_cost);
    start_ = head_ * head_cost;
    for (int64_t cost = first_cost; SkipFinished(cost, begin_, start_, index_);) {
      cost = SequenceCost(params, index_);
    }
    const Sequence sequence = ReadSequence(params.call, index_);
    while (SkipFinished<int64_t>(ItemOf(params, sequence, item_ + Lane()).cost, begin_, start_,
                                 item_)) {
    }
  }

  // If the segment begins inside its item, `split` gets the record for the combine
  // kernel.
  KVFOLD_DEVICE PrefillSegment Next(const PrefillParams& params, SplitItem& split) {
#pragma unroll 1
    while (start_ < end_) {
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
      const Columns columns = {index_, head_, sequence.queries.begin, item_ * params.columns,
                               item.columns};
      const int64_t start = start_;
      start_ += item.cost;
      ++item_;
      // Its stages lie in the middle of its cost. No cut near either end is worth another segment,
      // so it belongs to the ranges that meet its core.
      const int margin = params.item_cost / 2;
      const int core_first = min(margin + params.least_stages, item.cost / 2);
      const int core_last = max(item.cost - 1 - margin - params.least_stages, core_first);
      const auto from = static_cast<int>(max(begin_ - start, int64_t{0}));
      const auto to = static_cast<int>(min(end_ - start, int64_t{item.cost}));
      if (from > core_last || to <= core_first) continue;

      PrefillSegment segment = {.sequence = sequence,
                                .columns = columns,
                                .opens_item = from <= core_first,
                                .closes_item = to > core_last};
      int skipped = margin;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int stages = RunsOver<kStageKeys>(item.keys[i]);
        const auto token_at = [&](int position) {
          return FirstTileToken(item.keys[i]) +
                 min(max(position - skipped, 0), stages) * kStageKeys;
        };
        segment.phases[i] = {item.keys[i], token_at(segment.opens_item ? 0 : from),
                             token_at(segment.closes_item ? item.cost : to)};
        skipped += stages;
      }
      if (!segment.opens_item) {
        const auto first_range = static_cast<int>((start + core_first) / quota_);
        split = {columns, first_range,
                 static_cast<int>((start + core_last) / quota_) - first_range};
      }
      return segment;
    }
    return {};
  }

 private:
  struct Item {
    int columns;
    KeyRange keys[2];
    int cost;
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
    const KeyRange cached = sequence.Keys(params.call, first_query, last_query, /*in_tail=*/false);
    const KeyRange tail = sequence.Keys(params.call, first_query, last_query, /*in_tail=*/true);
    const int cost = params.item_cost + RunsOver<kStageKeys>(cached) + RunsOver<kStageKeys>(tail);
    return {columns, {cached, tail}, columns > 0 ? cost : 0};
  }

  // Of this lane's sequence among the 32 from `first` on. Lanes without one help with the items.
  static KVFOLD_DEVICE int64_t SequenceCost(const PrefillParams& params, int first) {
    const int left = params.call.batch - first;
    const int lanes = left > kLanes / 2 ? kLanes : 1 << (32 - __clz(left - 1));
    const int own = Lane() & (lanes - 1);
    const Sequence sequence = own < left ? ReadSequence(params.call, first + own) : Sequence{};
    const int items = ItemCount(params, sequence);
    const int shift = __popc(lanes - 1);
    int64_t cost = 0;
#pragma unroll 1
    for (int item = Lane() >> shift; item < items; item += kLanes >> shift)
      cost += ItemOf(params, sequence, item).cost;
    cost = Reduce(cost, lanes, kLanes, std::plus());
    return Lane() < lanes ? cost : 0;
  }

  int64_t quota_ = 0;
  int64_t begin_ = 0;
  int64_t end_ = 0;
  int64_t start_ = 0;  // Of the item that comes next:
  int head_ = 0;
  int index_ = 0;
  int item_ = 0;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_SCHEDULE_CUH_
