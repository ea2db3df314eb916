// The back end's calls that launch kernels.
#include <cstdint>
#include <string>

#include "src/core/arithmetic.h"
#include "src/core/status_macros.h"
#include "src/cuda/backend.h"
#include "src/cuda/decode/plan.h"
#include "src/cuda/runtime/runtime.h"
#include "src/cuda/softmax/merge_kernel.h"
#include "src/cuda/store/params.h"

namespace kvfold::cuda {
namespace {

constexpr int kWarpThreads = 32;

absl::StatusOr<DecodePlan> Plan(const AttendCall& call, const Execution& execution) {
  if (call.tail_keys.data != nullptr) return absl::UnimplementedError("tail: needs the CPU");
  KVFOLD_ASSIGN_OR_RETURN(const Gpu gpu, FindGpu(execution));
  return PlanDecode(call, call.tokens, gpu);
}

}  // namespace

absl::Status Store(const StoreCall& call, const Execution& execution) {
  const StoreParams params = PlanStore(call, execution.health);
  const int blocks = CeilDiv(call.slots.count * call.cache.kv_heads, kStoreThreads >> params.group_shift);
  KVFOLD_ASSIGN_OR_RETURN(const Gpu gpu, FindGpu(execution));
  const dim3 grid(blocks, blocks <= gpu.multiprocessors ? 2 : 1);
  return Launch(GetStoreKernel(params), params, {grid, kStoreThreads}, execution);
}

absl::Status Load(const LoadCall& call, const Execution& execution) {
  const dim3 keys_then_values(CeilDiv(call.slots.count * call.cache.kv_heads, kLoadWarps), 2);
  return Launch(GetLoadKernel(), LoadParams{call, execution.health},
                {keys_then_values, kLoadWarps * kWarpThreads}, execution);
}

absl::Status Merge(const MergeCall& call, const Execution& execution) {
  const dim3 blocks(CeilDiv(call.tokens * call.heads, kMergeWarps));
  return Launch(GetMergeKernel(), call, {blocks, kMergeWarps * kWarpThreads}, execution);
}

absl::Status Attend(const AttendCall& call, const Execution& execution) {
  KVFOLD_ASSIGN_OR_RETURN(DecodePlan plan, Plan(call, execution));
  plan.UseWorkspace(execution.workspace);
  plan.params.health = execution.health;
  KVFOLD_RETURN_IF_ERROR(Launch(GetDecodeKernel(plan.variant), plan.params,
                                {dim3(plan.blocks), plan.warps * kWarpThreads, plan.shared_bytes},
                                execution));
  return Launch(GetCombineKernel(), plan.params, {dim3(plan.combine_blocks), kCombineWarps * kWarpThreads},
                execution);
}

absl::StatusOr<int64_t> WorkspaceBytes(const AttendCall& call, const Execution& execution) {
  KVFOLD_ASSIGN_OR_RETURN(const DecodePlan plan, Plan(call, execution));
  return plan.WorkspaceBytes();
}

absl::StatusOr<std::string> KernelName(const AttendCall& call, const Execution& execution) {
  KVFOLD_ASSIGN_OR_RETURN(const DecodePlan plan, Plan(call, execution));
  return plan.Name();
}

}  // namespace kvfold::cuda
