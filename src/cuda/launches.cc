// The back end's calls that launch kernels.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "src/core/arithmetic.h"
#include "src/core/status_macros.h"
#include "src/cuda/backend.h"
#include "src/cuda/decode/plan.h"
#include "src/cuda/prefill/plan.h"
#include "src/cuda/runtime/runtime.h"
#include "src/cuda/softmax/merge_kernel.h"
#include "src/cuda/store/params.h"

namespace kvfold::cuda {
namespace {

// Lengths are on the device, so a call that might have long chunks launches both kernels, and each
// finds its own sequences. They use the workspace one after the other.
struct AttendPlans {
  int multiprocessors;
  DecodePlan decode;
  std::optional<PrefillPlan> prefill;
};

absl::StatusOr<AttendPlans> Plan(const AttendCall& call, const Execution& execution) {
  KVFOLD_ASSIGN_OR_RETURN(const Gpu gpu, FindGpu(execution));
  const std::optional<PrefillPlan> prefill = PlanPrefill(call, gpu);
  const int max_queries = prefill.has_value() ? prefill->params.max_decode_queries : call.tokens;
  return AttendPlans{gpu.multiprocessors, PlanDecode(call, max_queries, gpu), prefill};
}

template <typename Params, typename KernelPlan>
absl::Status LaunchAndCombine(Kernel<Params> kernel, KernelPlan& plan, int multiprocessors,
                              const Execution& execution) {
  plan.params.Bind(execution);
  KVFOLD_RETURN_IF_ERROR(Launch(kernel, plan.params, plan.launch, execution));
  const int blocks = std::min(plan.params.SplitItemCount(), multiprocessors);
  const LaunchShape shape = {.blocks = blocks,
                             .warps = kCombineWarps,
                             .block_rows = plan.params.combine_is_light
                                               ? 1
                                               : kMostCombineBlocks * multiprocessors / blocks};
  return Launch<AttendParams>(GetCombineKernel(), plan.params, shape, execution);
}

}  // namespace

absl::Status Store(const StoreCall& call, const Execution& execution) {
  const StoreParams params = PlanStore(call, execution.health);
  const int blocks = CeilDiv(params.Groups(), kStoreThreads >> params.group_shift);
  KVFOLD_ASSIGN_OR_RETURN(const Gpu gpu, FindGpu(execution));
  const LaunchShape shape = {
      .blocks = blocks, .warps = kStoreWarps, .block_rows = blocks <= gpu.multiprocessors ? 2 : 1};
  return Launch(GetStoreKernel(params), params, shape, execution);
}

absl::Status Load(const LoadCall& call, const Execution& execution) {
  const LaunchShape keys_then_values = {
      .blocks = CeilDiv(call.slots.count * call.cache.kv_heads, kLoadWarps),
      .warps = kLoadWarps,
      .block_rows = 2};
  return Launch(GetLoadKernel(), LoadParams{call, execution.health}, keys_then_values, execution);
}

absl::Status Merge(const MergeCall& call, const Execution& execution) {
  const int blocks = CeilDiv(call.tokens * call.heads, kMergeWarps);
  return Launch(GetMergeKernel(), call, {blocks, kMergeWarps}, execution);
}

absl::Status Attend(const AttendCall& call, const Execution& execution) {
  KVFOLD_ASSIGN_OR_RETURN(AttendPlans plans, Plan(call, execution));
  KVFOLD_RETURN_IF_ERROR(LaunchAndCombine(GetDecodeKernel(plans.decode.variant), plans.decode,
                                          plans.multiprocessors, execution));
  if (!plans.prefill.has_value()) return absl::OkStatus();
  return LaunchAndCombine(GetPrefillKernel(plans.prefill->shape), *plans.prefill,
                          plans.multiprocessors, execution);
}

absl::StatusOr<int64_t> WorkspaceBytes(const AttendCall& call, const Execution& execution) {
  KVFOLD_ASSIGN_OR_RETURN(const AttendPlans plans, Plan(call, execution));
  return std::max(plans.decode.params.WorkspaceBytes(),
                  plans.prefill.has_value() ? plans.prefill->params.WorkspaceBytes() : 0);
}

absl::StatusOr<std::string> KernelName(const AttendCall& call, const Execution& execution) {
  KVFOLD_ASSIGN_OR_RETURN(const AttendPlans plans, Plan(call, execution));
  return plans.decode.Name() + (plans.prefill.has_value() ? " + " + plans.prefill->Name() : "");
}

}  // namespace kvfold::cuda
