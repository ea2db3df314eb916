// Joins the partial results of the items that were split among ranges. An item's later ranges each
// left a record of it, and the blocks that find those records share its rows.
#include <cstdint>

#include "src/core/arithmetic.h"
#include "src/cuda/device/async.cuh"
#include "src/cuda/softmax/output.cuh"
#include "src/cuda/softmax/params.h"
#include "src/cuda/softmax/state.cuh"

namespace kvfold::cuda {
namespace {

// From this many parts on, the block's warps share a row.
constexpr int kManyParts = 16;

// Rows rank, rank + item.later_ranges, ... of an item. A row is one span of one column.
struct Share {
  SplitItem item;
  int stream;
  int rank;

  KVFOLD_DEVICE Share FromLane(int lane) const {
    const auto take = [&](int x) { return __shfl_sync(kAllLanes, x, lane); };
    const Columns columns = {take(item.columns.sequence), take(item.columns.kv_head),
                             take(item.columns.first_token), take(item.columns.first),
                             take(item.columns.count)};
    return {{columns, take(item.first_range), take(item.later_ranges)}, take(stream), take(rank)};
  }
};

template <int kInFlight>
KVFOLD_DEVICE void CombineRow(const AttendParams& params, const Share& share, int column, int span,
                              bool together, int warp) {
  __shared__ alignas(16) float exchange[kCombineWarps][PartialFloats(1, kSpanDim)];
  const int stride = PartialFloats(params.columns, params.dim);
  const float* first = params.PartialOf(share.stream, share.item.first_range, false) +
                       PartialFloats(column, params.dim);
  const int skipped = together ? warp : 0;
  const int step = together ? kCombineWarps : 1;
  const auto row_of_part = [&](int i) {
    return first + static_cast<uint32_t>(max(2 * (skipped + i * step), 1) * stride);
  };
  const int parts =
      together ? (share.item.later_ranges - warp) / kCombineWarps + 1 : share.item.later_ranges + 1;
  SoftmaxState state = kInFlight > 4 && parts <= 4
                           ? Gather<4>(row_of_part, parts, params.dim, span)
                           : Gather<kInFlight>(row_of_part, parts, params.dim, span);
  if (together) {
    __syncthreads();
    state.Write(exchange[warp], kSpanDim, 0);
    __syncthreads();
    if (warp > 0) return;
    state =
        Gather<kInFlight>([&](int other) { return exchange[other]; }, kCombineWarps, kSpanDim, 0);
  }
  WriteOutput(params, state, share.item.columns, column, span);
}

// Blocks that differ only in y take the same rows in turn.
template <int kInFlight, int kBlocks>
__global__ __launch_bounds__(kCombineWarps* kLanes, kBlocks) void CombineKernel(
    const __grid_constant__ AttendParams params) {
  AllowNextKernel();
  const int span_shift = __popc((params.dim - 1) / kSpanDim);
  const int warp = Warp();
  AwaitPreviousKernel();
  for (auto first = static_cast<int>(blockIdx.x); first < params.SplitItemCount();
       first += kLanes * static_cast<int>(gridDim.x)) {
    const int index = first + Lane() * static_cast<int>(gridDim.x);
    const int range = params.by_streams.Divide(index);
    Share found = {.stream = index - range * params.streams};
    if (index < params.SplitItemCount()) found.item = params.split_items[index];
    found.rank = range - found.item.first_range - 1;
    const int later_ranges = found.item.later_ranges;
    const int item_rows = found.item.columns.count << span_shift;
    // Sequences of one length would otherwise all give their few rows to the same blocks.
    if (later_ranges >= kManyParts)
      found.rank = (found.rank + found.item.columns.sequence * item_rows) % later_ranges;
    const int rows = later_ranges > 0 && found.rank < item_rows
                         ? CeilDiv(item_rows - found.rank, later_ranges)
                         : 0;

    // Rows of few parts go to the warps in turn. Then all warps take the others, one by one.
#pragma unroll 1
    for (int together = 0; together < 2; ++together) {
      const int own_rows = (later_ranges >= kManyParts) == (together != 0) ? rows : 0;
      // NOLINTNEXTLINE(bugprone-narrowing-conversions): clang lacks the overload for int.
      const int total = __reduce_add_sync(kAllLanes, own_rows);
      const int takers = together != 0 ? 1 : kCombineWarps;
#pragma unroll 1
      for (int turn = static_cast<int>(blockIdx.y) * takers + (together != 0 ? 0 : warp);
           turn < total; turn += static_cast<int>(gridDim.y) * takers) {
        int earlier_rows = 0;
        int lane = 0;
        SkipFinished(own_rows, turn, earlier_rows, lane);
        const Share share = found.FromLane(lane);
        const int row = share.rank + (turn - earlier_rows) * share.item.later_ranges;
        CombineRow<kInFlight>(params, share, row >> span_shift, row & ((1 << span_shift) - 1),
                              together != 0, warp);
      }
    }
  }
}

}  // namespace

Kernel<AttendParams> GetCombineKernel(bool wide) {
  return wide ? KernelOf<AttendParams, CombineKernel<4, kWideCombineBlocks>>()
              : KernelOf<AttendParams, CombineKernel<16, 1>>();
}

}  // namespace kvfold::cuda
