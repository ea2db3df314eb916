// Shares the batch's tiles evenly among the ranges. Lengths live on the device, so every warp works
// out its own share.
#ifndef SRC_CUDA_DECODE_SCHEDULE_CUH_
#define SRC_CUDA_DECODE_SCHEDULE_CUH_

#include <cstdint>

#include "kvfold/health.h"
#include "src/core/arithmetic.h"
#include "src/cuda/decode/params.h"
#include "src/cuda/device/health.cuh"
#include "src/cuda/device/warp.cuh"
#include "src/cuda/softmax/sequence.cuh"

namespace kvfold::cuda {

// The part of an item that lies in one range.
struct Segment {
  int index;  // Of the sequence.
  Sequence sequence;
  Columns columns;
  int first_token;  // Of its first tile.
  int end_token;
  int first_range;  // Of the whole item.
  int last_range;
};

template <int kColumns>
class Schedule {
 public:
  KVFOLD_DEVICE Schedule(const DecodeParams& params, int range) : params_(params), range_(range) {
    const int batch = params.call.batch;
    const int first_cost = Describe(Lane()).Cost();
    int total = first_cost;
    for (int i = kLanes + Lane(); i < batch; i += kLanes) total += Describe(i).Cost();
    total = __reduce_add_sync(kAllLanes, total);
    // A range too short to give each warp a tile would only add work for the combine kernel.
    quota_ = max(CeilDiv<uint32_t>(total, params.ranges), params.item_cost + params.team_warps);
    position_ = range * quota_;
    end_ = min(position_ + quota_, total);
    if (position_ >= end_) return;

    for (int cost = first_cost;; cost = Describe(index_ + Lane()).Cost()) {
      int through = cost;
      for (int step = 1; step < kLanes; step *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, step);
        if (Lane() >= step) through += earlier;
      }
      const int passed = __popc(__ballot_sync(kAllLanes, start_ + through <= position_));
      if (passed > 0) start_ += __shfl_sync(kAllLanes, through, passed - 1);
      index_ += passed;
      if (passed < kLanes) return;
    }
  }

  KVFOLD_DEVICE bool Done() const { return position_ >= end_; }

  KVFOLD_DEVICE Segment Next() {
    Work work = Describe(index_);
    while (start_ + work.Cost() <= position_) {
      start_ += work.Cost();
      work = Describe(++index_);
    }
    const int item = work.items == 1 ? 0 : Quotient(position_ - start_, work.item_cost);
    const int item_start = start_ + item * work.item_cost;
    const int item_end = item_start + work.item_cost;
    const int stop = min(item_end, end_);
    const Sequence& sequence = work.sequence;
    const auto token_at = [&](int position) {
      const int units = max(position - item_start - params_.item_cost, 0);
      return (sequence.FirstTile() + min(units << params_.unit_shift, sequence.Tiles())) * kTileTokens;
    };
    const int columns = sequence.queries.size() * params_.group_size - item * kColumns;
    const Segment segment = {
        .index = index_,
        .sequence = sequence,
        .columns = {sequence.queries.begin, item * kColumns, min(columns, kColumns)},
        .first_token = token_at(position_),
        .end_token = token_at(stop),
        .first_range = item_start == position_ ? range_ : Quotient(item_start, quota_),
        .last_range = item_end == stop ? range_ : Quotient(item_end - 1, quota_)};
    position_ = stop;
    return segment;
  }

 private:
  struct Work {
    Sequence sequence;
    int items;
    int item_cost;

    KVFOLD_DEVICE int Cost() const { return items * item_cost; }
  };

  static KVFOLD_DEVICE int Quotient(uint32_t a, uint32_t b) { return static_cast<int>(a / b); }

  KVFOLD_DEVICE Work Describe(int index) const {
    if (index >= params_.call.batch) return {};
    const Sequence sequence = ReadSequence(params_.call, index);
    if (blockIdx.x == 0 && threadIdx.x < kLanes) ReportFaults(params_.health, sequence.faults);
    const int queries = sequence.queries.size();
    const int units = (sequence.Tiles() + (1 << params_.unit_shift) - 1) >> params_.unit_shift;
    return {sequence,
            queries > params_.max_queries ? 0 : CeilDiv(queries * params_.group_size, kColumns),
            units + params_.item_cost};
  }

  const DecodeParams& params_;
  int range_;
  int quota_;
  int position_;
  int end_;
  int index_ = 0;  // No sequence before this one reaches position_.
  int start_ = 0;  // Of that sequence.
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_SCHEDULE_CUH_
