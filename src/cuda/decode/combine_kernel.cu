// Joins the partial results of the items that decode split among ranges. There is a block for each
// team, and those of an item's later ranges share its rows.
#include "src/core/arithmetic.h"
#include "src/cuda/decode/columns.cuh"
#include "src/cuda/decode/params.h"
#include "src/cuda/device/async.cuh"
#include "src/cuda/softmax/state.cuh"

namespace kvfold::cuda {
namespace {

__global__ __launch_bounds__(kCombineWarps* kLanes) void CombineKernel(
    const __grid_constant__ DecodeParams params) {
  __shared__ alignas(16) float exchange[kCombineWarps][PartialFloats(1, kSpanDim)];
  const int team = static_cast<int>(blockIdx.x);
  const int range = params.by_kv_heads.Divide(team);
  const int head = team - range * params.call.cache.kv_heads;
  const int spans = CeilDiv(params.call.cache.head_dim, kSpanDim);
  const int warp = Warp();
  AwaitPreviousKernel();
  const SplitItem item = params.split_items[team];
  if (item.later_ranges == 0) return;

  // With many parts the warps share each row's parts, and otherwise they share the rows.
  const int parts = item.later_ranges + 1;
  const bool together = parts > kCombineWarps;
  const int rank = range - item.first_range - 1;
  for (int i = rank + (together ? 0 : warp * item.later_ranges); i < item.columns.count * spans;
       i += item.later_ranges * (together ? 1 : kCombineWarps)) {
    const int column = i / spans;
    const int span = i - column * spans;
    const auto row_of_part = [&](int part) {
      return params.PartialOf(head, item.first_range + part, part == 0) +
             PartialFloats(column, params.dim);
    };
    SoftmaxState state = Gather<kCombineWarps>(row_of_part, together ? warp : 0,
                                   together ? kCombineWarps : 1, parts, params.dim, span);
    if (together) {
      state.Write(exchange[warp], kSpanDim, 0);
      __syncthreads();
      const auto row_of_warp = [&](int other) { return exchange[other]; };
      if (warp == 0) state = Gather<kCombineWarps>(row_of_warp, 0, 1, kCombineWarps, kSpanDim, 0);
      __syncthreads();
      if (warp > 0) continue;
    }
    const ColumnOwner owner = OwnerOf(params, item.columns, head, column);
    WriteOutput(params.call, state, owner.token, head, owner.query_head, span);
  }
}

}  // namespace

Kernel<DecodeParams> GetCombineKernel() { return KernelOf<DecodeParams, CombineKernel>(); }

}  // namespace kvfold::cuda
