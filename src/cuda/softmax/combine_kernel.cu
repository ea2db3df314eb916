// Joins the partial results of the items that were split among ranges. An item's later ranges each
// left a record of it, and the blocks that find those records share its slices.
#include <cstdint>

#include "src/cuda/device/async.cuh"
#include "src/cuda/softmax/output.cuh"
#include "src/cuda/softmax/params.h"
#include "src/cuda/softmax/state.cuh"

namespace kvfold::cuda {
namespace {

constexpr int kInFlight = 6;

// A warp joins a slice of a row at a time, 2^shift lanes wide. The more parts there are, the
// narrower it is, so that the other lanes can read other parts.
KVFOLD_DEVICE int SliceShift(int later_ranges, int dim_shift) {
  const int rounds = later_ranges / kInFlight;
  return min(max(__clz(rounds) - 27, 2), dim_shift - 2);
}

// Slices rank, rank + item.later_ranges, ... of an item.
struct Share {
  SplitItem item;
  int stream;
  int rank;
};

KVFOLD_DEVICE SplitItem ReadPastL1(const SplitItem& item) {
  const auto read = [](const int& field) { return __ldcg(&field); };
  const Columns& columns = item.columns;
  return {{read(columns.sequence), read(columns.kv_head), read(columns.first_token),
           read(columns.first), read(columns.count)},
          read(item.first_range),
          read(item.later_ranges)};
}

KVFOLD_DEVICE void CombineSlice(const AttendParams& params, const Share& share, int slice,
                                int dim_shift) {
  const int shift = SliceShift(share.item.later_ranges, dim_shift);
  const int lanes = 1 << shift;
  const int position = 4 * ((slice << shift) + (Lane() & (lanes - 1)));
  const int column = position >> dim_shift;
  const int element = position & (params.dim - 1);
  const int stride = PartialFloats(params.columns, params.dim);
  const float* first = params.PartialOf(share.stream, share.item.first_range, false) +
                       PartialFloats(column, params.dim);
  AwaitPreviousKernelOnly();
  SoftmaxState state = Gather<kInFlight>(
      [&](int part) { return first + static_cast<uint32_t>(max(2 * part, 1) * stride); },
      share.item.later_ranges + 1, params.dim, element, Lane() >> shift, kLanes >> shift);
  if (lanes < kLanes) state.JoinLanes(lanes);
  if (Lane() < lanes) WriteOutput(params, state, share.item.columns, column, element);
}

// The warps of blocks that differ only in y take the same records' slices in turn.
__global__ __launch_bounds__(kCombineWarps* kLanes, kMostCombineBlocks) void CombineKernel(
    const __grid_constant__ AttendParams params) {
  AllowNextKernel();
  __shared__ Share shares[kCombineWarps][kLanes];
  const int dim_shift = __popc(params.dim - 1);
  const int warp = Warp();
  if (!params.records_come_first) AwaitPreviousKernelOnly();
  for (auto first = static_cast<int>(blockIdx.x); first < params.SplitItemCount();
       first += kLanes * static_cast<int>(gridDim.x)) {
    const int index = first + Lane() * static_cast<int>(gridDim.x);
    const int range = params.by_streams.Divide(index);
    Share found = {.stream = index - range * params.streams};
    if (index < params.SplitItemCount()) found.item = ReadPastL1(params.split_items[index]);
    const auto later_ranges = static_cast<uint32_t>(found.item.later_ranges);
    int own_slices = 0;
    if (later_ranges > 0) {
      const int slices = found.item.columns.count
                         << (dim_shift - 2 - SliceShift(found.item.later_ranges, dim_shift));
      found.rank = range - found.item.first_range - 1;
      own_slices = static_cast<int>((slices - found.rank + later_ranges - 1) / later_ranges);
    }
    __syncwarp();
    shares[warp][Lane()] = found;
    __syncwarp();
    // NOLINTNEXTLINE(bugprone-narrowing-conversions): clang lacks the overload for int.
    const int total = __reduce_add_sync(kAllLanes, own_slices);
#pragma unroll 1
    for (int turn = static_cast<int>(blockIdx.y) * kCombineWarps + warp; turn < total;
         turn += static_cast<int>(gridDim.y) * kCombineWarps) {
      int earlier_slices = 0;
      int lane = 0;
      SkipFinished(own_slices, turn, earlier_slices, lane);
      const Share& share = shares[warp][lane];
      CombineSlice(params, share, share.rank + (turn - earlier_slices) * share.item.later_ranges,
                   dim_shift);
    }
  }
  AwaitPreviousKernelOnly();  // Or the kernel after this one would not wait for it.
}

}  // namespace

Kernel<AttendParams> GetCombineKernel() { return KernelOf<AttendParams, CombineKernel>(); }

}  // namespace kvfold::cuda
