// The 16 columns that a consumer warp has in one segment. They are the rows of its products.
#ifndef SRC_CUDA_PREFILL_WARP_COLUMNS_CUH_
#define SRC_CUDA_PREFILL_WARP_COLUMNS_CUH_

#include <cstdint>

#include "src/cuda/prefill/schedule.cuh"
#include "src/cuda/prefill/stages.cuh"
#include "src/cuda/softmax/columns.cuh"

namespace kvfold::cuda {

template <PrefillShape kShape>
class WarpColumns {
 public:
  // Those of the Query in a column.
  struct alignas(8) QueryTerms {
    float factor;
    float shift;
  };

  KVFOLD_DEVICE WarpColumns(const PrefillParams& params, const PrefillSegment& segment,
                            uint32_t shared, int warp)
      : params_(params),
        segment_(segment),
        shared_(shared),
        warp_(kShares > 1 ? warp % kWarpgroupWarps : warp),
        share_(kShares > 1 ? warp / kWarpgroupWarps : 0) {}

  KVFOLD_DEVICE const PrefillParams& params() const { return params_; }
  KVFOLD_DEVICE const PrefillSegment& segment() const { return segment_; }
  KVFOLD_DEVICE int share() const { return share_; }

  KVFOLD_DEVICE int First() const { return FirstColumn(warp_); }
  // A lane has two rows.
  KVFOLD_DEVICE int Column(int row) const { return First() + 8 * row + LaneRow(); }
  KVFOLD_DEVICE ColumnOwner Owner(int column) const {
    return OwnerOf(params_, segment_.columns, column);
  }
  // Whether the item ends before the columns of all the warps that multiply together.
  KVFOLD_DEVICE bool AreSpare() const {
    return Uniform(FirstColumn(FirstPartner()) - segment_.columns.count) >= 0;
  }

  // Of its share of the sums.
  KVFOLD_DEVICE int FirstDim() const { return share_ * kShape.SumDim(); }
  KVFOLD_DEVICE uint32_t FirstOctetOffset() const { return FirstDim() / 8 * kOctetStride; }
  KVFOLD_DEVICE bool LeadsRow() const { return share_ == 0 && LaneInRow() == 0; }

  KVFOLD_DEVICE uint32_t Queries() const { return QueriesOf(warp_); }
  KVFOLD_DEVICE uint32_t PartnersQueries() const { return QueriesOf(FirstPartner()); }
  // `column` counts from its first.
  KVFOLD_DEVICE QueryTerms& Terms(int column) const {
    return Shared<QueryTerms>(shared_ + params_.terms_offset +
                              8 * (warp_ * kConsumerColumns + column));
  }
  KVFOLD_DEVICE float Shift(int row) const { return Terms(8 * row + LaneRow()).shift; }

  // With those that hold the columns' other sums too.
  KVFOLD_DEVICE void SyncPartners() const {
    if constexpr (kShape.warpgroups) {
      SyncWarps(1 + warp_ / kWarpgroupWarps, kShares * kWarpgroupWarps);
    } else {
      __syncwarp();
    }
  }

  // The keys that all of the warp's columns see.
  KVFOLD_DEVICE KeyRange CommonKeys(KeyRange keys) const {
    const int first = First();
    const KeyRange common = params_.call.VisibleKeys(PositionOf(first + kConsumerColumns - 1),
                                                     PositionOf(first), keys.end);
    return {Uniform(max(common.begin, keys.begin)), Uniform(common.end)};
  }

  // The tokens of those stages in which any column of the partners sees a key.
  KVFOLD_DEVICE KeyRange SeenStages(const Phase& phase) const {
    const int first = FirstColumn(FirstPartner());
    const KeyRange keys = params_.call.VisibleKeys(
        PositionOf(first), PositionOf(first + kPartners * kConsumerColumns - 1), phase.keys.end);
    const auto stage_of = [&](int key) {
      return Uniform(
          min(phase.first_token + (max(key - phase.first_token, 0) & -kKeys), phase.end_token));
    };
    const int begin = stage_of(keys.begin);
    return {begin, max(begin, stage_of(keys.end + kKeys - 1))};
  }

 private:
  static constexpr int kDim = kShape.dim;
  static constexpr int kShares = kShape.Shares();
  static constexpr int kKeys = kShape.StageKeys();
  static constexpr int kPartners = kShape.warpgroups ? kWarpgroupWarps : 1;

  // The first of the warps that multiply together.
  KVFOLD_DEVICE int FirstPartner() const { return warp_ & -kPartners; }
  KVFOLD_DEVICE uint32_t QueriesOf(int warp) const {
    return shared_ + params_.queries_offset + RowOffset<kDim>(warp * kConsumerColumns);
  }
  // Blocks take warpgroups' worth of columns in turn, which keeps both busy on a short item.
  static KVFOLD_DEVICE int FirstColumn(int warp) {
    const int group = warp / kWarpgroupWarps * kShape.Blocks() + RankOf<kShape>();
    return (group * kWarpgroupWarps + warp % kWarpgroupWarps) * kConsumerColumns;
  }
  KVFOLD_DEVICE int PositionOf(int column) const {
    return segment_.sequence.Position(Owner(column).query);
  }

  const PrefillParams& params_;
  const PrefillSegment& segment_;  // In shared memory.
  uint32_t shared_;
  int warp_;  // Among those of its share.
  int share_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_WARP_COLUMNS_CUH_
