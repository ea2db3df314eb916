// Ends a segment: adds its exact tail to each crew's partial result, and then sums those.
#ifndef SRC_CUDA_DECODE_FINISHER_CUH_
#define SRC_CUDA_DECODE_FINISHER_CUH_

#include <cstdint>

#include "src/cuda/decode/station.cuh"
#include "src/cuda/decode/tail.cuh"
#include "src/cuda/softmax/output.cuh"
#include "src/cuda/softmax/state.cuh"

namespace kvfold::cuda {

template <int kDim, int kColumnTiles, int kKey, int kValue>
class SegmentFinisher {
 public:
  explicit KVFOLD_DEVICE SegmentFinisher(const Station<kDim, kColumnTiles, kKey, kValue>& station)
      : station_(station), params_(station.params), call_(params_.call) {}

  KVFOLD_DEVICE void Run() const {
    if (HasTail(station_.Note().segment)) [[unlikely]]
      AttendToTail(station_.Note().segment);
    station_.SyncTeam();
    SumCrews(station_.Note().segment);
  }

 private:
  // A lane's four elements of the columns laid end to end. Past them, it repeats the last column.
  struct Four {
    int column;
    int element;
    bool used;

    KVFOLD_DEVICE Four(int span, int columns)
        : column(
              min(static_cast<int>(static_cast<uint32_t>(DimInSpan(span, 0)) / kDim), columns - 1)),
          element(DimInSpan(span, 0) & (kDim - 1)),
          used(kDim >= kSpanDim || DimInSpan(span, 0) < columns * kDim) {}
  };

  static KVFOLD_DEVICE bool HasTail(const Segment& segment) {
    return Uniform(segment.end_tail_tile - segment.first_tail_tile) > 0;
  }

  KVFOLD_DEVICE void AttendToTail(const Segment& segment) const {
    const uint32_t partial = station_.RingOf(station_.post.warp);
    __syncwarp();
#pragma unroll 1
    for (int span = 0; span * kSpanDim < segment.columns.count * kDim; ++span) {
      const auto [column, element, used] = Four(span, segment.columns.count);
      float* row = &Shared<float>(partial) + PartialFloats(column, kDim);
      SoftmaxState state = SoftmaxState::Read(row, kDim, element);
      LeaveValueCodec(state);
      __syncwarp();
      if (used) state.Write(row, kDim, element);
      __syncwarp();
    }
    TailReader<kDim, kColumnTiles>(
        params_, segment, station_.queries,
        station_.BalanceOf(station_.post.warp - station_.post.crew * params_.tiles.crew), partial)
        .Run(station_.post.crew);
  }

  // Undoes what was kept out of the tile loop: a rotation, an FP8 scale or bf16's headroom.
  KVFOLD_DEVICE void LeaveValueCodec(SoftmaxState& state) const {
    const Family family = station_.values.source().family;
    if (family == Family::kBf16) {
      state.reference += kValueHeadroom;
      state.weights *= kHeadroomFactor;
    }
    if (family != Family::kTurbo && !IsFp8(family)) return;
    if (family == Family::kTurbo) Rotate(state.values, family, kLanes, Direction::kOutOfCodec);
    state.ScaleValues(family == Family::kTurbo ? rsqrtf(kTurboBlockDim)
                                               : call_.cache.value.Scale(station_.post.head));
  }

  // Sums the team's partial results, into the output if they make up the whole item.
  KVFOLD_DEVICE void SumCrews(const Segment& segment) const {
    const bool has_tail = HasTail(segment);
    const Post& post = station_.post;
    const Columns columns = segment.columns;
    const bool opens_item = segment.item_start == segment.start;
    const bool whole = opens_item && segment.item_end == segment.end;
#pragma unroll 1
    for (int span = post.crew; span * kSpanDim < columns.count * kDim; span += params_.team_crews) {
      const Four four(span, columns.count);
      const auto row_of_crew = [&](int crew) {
        const int warp = post.warp + (crew - post.crew) * params_.tiles.crew;
        return &Shared<float>(station_.RingOf(warp)) + PartialFloats(four.column, kDim);
      };
      SoftmaxState state = params_.team_crews <= 2
                               ? Gather<2>(row_of_crew, params_.team_crews, kDim, four.element)
                               : Gather<8>(row_of_crew, params_.team_crews, kDim, four.element);
      if (has_tail) {
        state.ScaleValues(1);  // Each crew has left the codec, but their sum may overflow.
      } else {
        LeaveValueCodec(state);
      }
      state.reference += LateShift(call_, station_.queries.Shift(four.column));
      if (!four.used) continue;
      if (whole) {
        WriteOutput(params_, state, columns, four.column, four.element);
      } else {
        float* partial = params_.PartialOf(post.head, post.range, opens_item);
        state.Write(partial + PartialFloats(four.column, kDim), kDim, four.element);
      }
    }
  }

  const Station<kDim, kColumnTiles, kKey, kValue>& station_;
  const DecodeParams& params_;
  const AttendCall& call_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_FINISHER_CUH_
