// Joins two finished results of attention.
#include <cmath>

#include "src/cuda/device/async.cuh"
#include "src/cuda/device/warp.cuh"
#include "src/cuda/softmax/merge_kernel.h"

namespace kvfold::cuda {
namespace {

// oracle[merge-states]: triton_merge_attn_states.py:230-280
__global__ __launch_bounds__(kMergeWarps* kLanes) void MergeKernel(
    const __grid_constant__ MergeCall call) {
  const int row = static_cast<int>(blockIdx.x) * kMergeWarps + Warp();
  const int token = row / call.heads;
  const int head = row % call.heads;
  AwaitPreviousKernel();
  if (token >= call.tokens) return;

  const float a_lse = ReadFloat(call.a_lse.Row(token, head), DType::kF32, 0);
  const float b_lse = ReadFloat(call.b_lse.Row(token, head), DType::kF32, 0);
  const float top = fmaxf(a_lse, b_lse);
  const float a_weight = a_lse == -INFINITY ? 0 : __expf(a_lse - top);
  const float b_weight = b_lse == -INFINITY ? 0 : __expf(b_lse - top);
  const float total = a_weight + b_weight;
  // An empty part adds nothing, whatever its row holds.
  const auto share = [&](const ConstRows& part, float weight, int dim) {
    return weight == 0
               ? 0
               : __fdividef(weight, total) * ReadFloat(part.Row(token, head), part.dtype, dim);
  };
#pragma unroll 4
  for (int dim = Lane(); dim < call.head_dim; dim += kLanes) {
    WriteFloat(call.out.Row(token, head), call.out.dtype, dim,
               Saturate(share(call.a, a_weight, dim) + share(call.b, b_weight, dim), kF32Max));
  }
  __syncwarp();  // The result may overwrite what other lanes read.
  if (call.lse.data != nullptr && Lane() == 0) {
    WriteFloat(call.lse.Row(token, head), DType::kF32, 0, top + logf(total));
  }
}

}  // namespace

Kernel<MergeCall> GetMergeKernel() { return KernelOf<MergeCall, MergeKernel>(); }

}  // namespace kvfold::cuda
