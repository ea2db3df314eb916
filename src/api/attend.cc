#include "kvfold/attend.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include "kvfold/limits.h"
#include "src/api/content_checks.h"
#include "src/api/lowering.h"
#include "src/api/tensor_checks.h"
#include "src/core/status_macros.h"
#include "src/cpu/backend.h"
#include "src/cuda/backend.h"

namespace kvfold {
namespace {

constexpr int64_t kAnySize = std::numeric_limits<int64_t>::max();
constexpr uintptr_t kWorkspaceAlignment = 16;

absl::Status CheckVector(std::string_view name, const std::optional<ConstTensor>& tensor,
                         Device device, DType dtype, const Axis& axis) {
  return tensor.has_value() ? CheckTensor(name, *tensor, device, {dtype}, {axis})
                            : absl::OkStatus();
}

absl::Status CheckQueries(const CacheView& cache, const AttendArgs& args) {
  const Device device = cache.device();
  const Axis dim = {"head_dim", cache.head_dim()};
  KVFOLD_RETURN_IF_ERROR(
      CheckTensor("queries", args.queries, device, kFloatTypes,
                  {{"tokens", 0, kMaxTokensPerCall}, {"query_heads", 1, kMaxHeads}, dim}));
  const Axis tokens = {"tokens", args.queries.shape[0]};
  const Axis heads = {"query_heads", args.queries.shape[1]};
  KVFOLD_RETURN_IF_ERROR(CheckQueryHeads(heads.most, cache.num_kv_heads()));
  KVFOLD_RETURN_IF_ERROR(CheckOutput("out", args.out, device, kFloatTypes, {tokens, heads, dim}));
  if (args.out.data == args.queries.data && tokens.most > 0) {
    return BadArgument("out", "is the same memory as queries");
  }
  if (args.lse.has_value()) {
    KVFOLD_RETURN_IF_ERROR(CheckOutput("lse", *args.lse, device, {DType::kF32}, {tokens, heads}));
  }
  KVFOLD_RETURN_IF_ERROR(CheckVector("sinks", args.sinks, device, DType::kF32, heads));
  return CheckVector("alibi", args.alibi, device, DType::kF32, heads);
}

absl::Status CheckBatch(Device device, const AttendArgs& args) {
  KVFOLD_RETURN_IF_ERROR(
      CheckTensor("seq_lens", args.seq_lens, device, {DType::kI32}, {{"batch", 0, kMaxBatch}}));
  const int64_t batch = args.seq_lens.shape[0];
  KVFOLD_RETURN_IF_ERROR(
      CheckTensor("page_table", args.page_table, device, {DType::kI32},
                  {{"batch, as in seq_lens,", batch}, {"max_pages", 0, kAnySize}}));
  if (!args.query_starts.has_value() && args.queries.shape[0] != batch) {
    return BadArgument("queries", "has ", args.queries.shape[0], " tokens and seq_lens has ", batch,
                       " sequences; without query_starts each sequence has one query");
  }
  return CheckVector("query_starts", args.query_starts, device, DType::kI32,
                     {"batch + 1", batch + 1});
}

bool HasEnds(const ExactTail& tail) { return tail.starts.has_value() && tail.starts->rank == 2; }

absl::Status CheckTail(const CacheView& cache, const AttendArgs& args, const ExactTail& tail) {
  const Device device = cache.device();
  const Axis tokens = tail.starts.has_value()
                          ? Axis("tail_tokens", 0, kMaxSequenceLength)
                          : Axis("tokens, as in queries,", args.queries.shape[0]);
  const Axis heads = {"kv_heads", cache.num_kv_heads()};
  const Axis dim = {"head_dim", cache.head_dim()};
  KVFOLD_RETURN_IF_ERROR(
      CheckTensor("tail.keys", tail.keys, device, kFloatTypes, {tokens, heads, dim}));
  KVFOLD_RETURN_IF_ERROR(CheckTensor("tail.values", tail.values, device, {tail.keys.dtype},
                                     {{"tail_tokens", tail.keys.shape[0]}, heads, dim}));
  const int64_t batch = args.seq_lens.shape[0];
  if (!HasEnds(tail)) {
    return CheckVector("tail.starts", tail.starts, device, DType::kI32, {"batch + 1", batch + 1});
  }
  KVFOLD_RETURN_IF_ERROR(CheckTensor("tail.starts", *tail.starts, device, {DType::kI32},
                                     {{"batch", batch}, {"begin and end", 2}}));
  if (batch <= 1 || tail.starts->strides[0] == 2) return absl::OkStatus();
  return BadArgument("tail.starts", "has gaps between its rows, but must be dense");
}

absl::Status CheckOptions(const AttendArgs& args) {
  KVFOLD_RETURN_IF_ERROR(CheckLogitScale(args.scale));
  if (args.softcap.has_value() && !(std::isnormal(*args.softcap) && *args.softcap > 0)) {
    return BadArgument("softcap", "is ", *args.softcap,
                       ", but must be positive and finite; leave it out for none");
  }
  if (args.window.has_value() && *args.window < 1) {
    return BadArgument("window", "is ", *args.window,
                       ", but must be 1 or more; leave it out for none");
  }
  return absl::OkStatus();
}

absl::StatusOr<AttendCall> MakeCall(const CacheView& cache, const AttendArgs& args) {
  KVFOLD_RETURN_IF_ERROR(CheckQueries(cache, args));
  KVFOLD_RETURN_IF_ERROR(CheckBatch(cache.device(), args));
  KVFOLD_RETURN_IF_ERROR(CheckOptions(args));

  constexpr int64_t kLongest = kMaxSequenceLength;
  AttendCall call = {};
  call.cache = Lower(cache);
  call.queries = Lower(args.queries);
  call.out = Lower(args.out);
  call.lse = Lower(args.lse);
  call.page_table = static_cast<const int32_t*>(args.page_table.data);
  call.page_table_stride = args.page_table.strides[0];
  call.seq_lens = static_cast<const int32_t*>(args.seq_lens.data);
  call.query_starts = DataOrNull<int32_t>(args.query_starts);
  call.batch = static_cast<int>(args.seq_lens.shape[0]);
  call.tokens = static_cast<int>(args.queries.shape[0]);
  call.query_heads = static_cast<int>(args.queries.shape[1]);
  call.capacity = static_cast<int>(
      std::min(std::min(args.page_table.shape[1], kLongest) * cache.page_size(), kLongest));
  call.scale = args.scale.value_or(1.0F / std::sqrt(static_cast<float>(cache.head_dim())));
  call.softcap = args.softcap.value_or(0.0F);
  call.window = std::min(args.window.value_or(kNoWindow), kNoWindow);
  call.causal = args.causal;
  call.sinks = DataOrNull<float>(args.sinks);
  call.alibi = DataOrNull<float>(args.alibi);
  if (args.tail.has_value()) {
    const ExactTail& tail = *args.tail;
    KVFOLD_RETURN_IF_ERROR(CheckTail(cache, args, tail));
    call.tail_keys = Lower(tail.keys);
    call.tail_values = Lower(tail.values);
    call.tail_starts =
        DataOrNull<int32_t>(tail.starts.has_value() ? tail.starts : args.query_starts);
    call.tail_starts_step = HasEnds(tail) ? 2 : 1;
    call.tail_tokens = static_cast<int>(tail.keys.shape[0]);
  }
  return call;
}

bool IsEmpty(const AttendCall& call) { return call.batch == 0 || call.tokens == 0; }

absl::StatusOr<int64_t> WorkspaceBytes(Device device, const AttendCall& call,
                                       const Execution& execution) {
  if (device.is_cuda()) return cuda::WorkspaceBytes(call, execution);
  return cpu::WorkspaceBytes(call, execution);
}

absl::StatusOr<std::byte*> CheckedWorkspace(const Context& context, Device device, int64_t needed) {
  if (needed == 0) return nullptr;
  std::optional<Tensor> workspace = context.workspace;
  if (!workspace.has_value() && context.allocate_workspace) {
    workspace = context.allocate_workspace(needed);
  }
  if (!workspace.has_value()) {
    return BadArgument("workspace", "is missing, and this call needs ", needed, " bytes");
  }
  KVFOLD_RETURN_IF_ERROR(
      CheckOutput("workspace", *workspace, device, {DType::kU8}, {{"bytes", 0, kAnySize}}));
  if (workspace->shape[0] < needed) {
    return BadArgument("workspace", "has ", workspace->shape[0], " bytes, but this call needs ",
                       needed);
  }
  if (reinterpret_cast<uintptr_t>(workspace->data) % kWorkspaceAlignment != 0) {
    return BadArgument("workspace", "is not aligned to ", kWorkspaceAlignment, " bytes");
  }
  return static_cast<std::byte*>(workspace->data);
}

}  // namespace

absl::StatusOr<AttendPlan> PlanAttend(const CacheView& cache, const AttendArgs& args,
                                      const Context& context) {
  const Device device = cache.device();
  KVFOLD_ASSIGN_OR_RETURN(const AttendCall call, MakeCall(cache, args));
  KVFOLD_ASSIGN_OR_RETURN(const Execution execution, Lower(context, device));
  if (IsEmpty(call)) return AttendPlan{.workspace_bytes = 0, .kernel = "none"};

  AttendPlan plan;
  KVFOLD_ASSIGN_OR_RETURN(plan.workspace_bytes, WorkspaceBytes(device, call, execution));
  if (device.is_cuda()) {
    KVFOLD_ASSIGN_OR_RETURN(plan.kernel, cuda::KernelName(call, execution));
  } else {
    plan.kernel = cpu::KernelName(call, execution);
  }
  return plan;
}

absl::Status Attend(const CacheView& cache, const AttendArgs& args, const Context& context) {
  const Device device = cache.device();
  KVFOLD_ASSIGN_OR_RETURN(const AttendCall call, MakeCall(cache, args));
  KVFOLD_ASSIGN_OR_RETURN(Execution execution, Lower(context, device));
  if (IsEmpty(call)) return absl::OkStatus();

  KVFOLD_ASSIGN_OR_RETURN(const int64_t needed, WorkspaceBytes(device, call, execution));
  KVFOLD_ASSIGN_OR_RETURN(execution.workspace, CheckedWorkspace(context, device, needed));
  if (device.is_cuda()) return cuda::Attend(call, execution);
  KVFOLD_RETURN_IF_ERROR(CheckContents(call));
  cpu::Attend(call, execution);
  return absl::OkStatus();
}

}  // namespace kvfold
