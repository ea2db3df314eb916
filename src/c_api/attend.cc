#include "kvfold/attend.h"

#include <optional>

#include "kvfold/kvfold.h"
#include "src/api/tensor_checks.h"
#include "src/c_api/arguments.h"
#include "src/c_api/cache.h"
#include "src/c_api/errors.h"
#include "src/core/status_macros.h"

namespace kvfold::c_api {
namespace {

absl::StatusOr<std::optional<ExactTail>> ToTail(const kvfold_attend_args& args) {
  KVFOLD_ASSIGN_OR_RETURN(const auto keys, ToOptional("tail_keys", args.tail_keys));
  KVFOLD_ASSIGN_OR_RETURN(const auto values, ToOptional("tail_values", args.tail_values));
  KVFOLD_ASSIGN_OR_RETURN(const auto starts, ToOptional("tail_starts", args.tail_starts));
  if (keys && values) return ExactTail{*keys, *values, starts};
  if (!keys && !values && !starts) return std::nullopt;
  return BadArgument(keys ? "tail_values" : "tail_keys", "is missing from the tail");
}

absl::StatusOr<AttendArgs> ToAttendArgs(const kvfold_attend_args* args) {
  KVFOLD_RETURN_IF_ERROR(CheckInputStruct("args", args));
  AttendArgs result;
  KVFOLD_ASSIGN_OR_RETURN(result.queries, ToTensor("queries", &args->queries));
  KVFOLD_ASSIGN_OR_RETURN(result.page_table, ToTensor("page_table", &args->page_table));
  KVFOLD_ASSIGN_OR_RETURN(result.seq_lens, ToTensor("seq_lens", &args->seq_lens));
  KVFOLD_ASSIGN_OR_RETURN(result.out, ToTensor("out", &args->out));
  KVFOLD_ASSIGN_OR_RETURN(result.lse, ToOptional("lse", args->lse));
  KVFOLD_ASSIGN_OR_RETURN(result.query_starts, ToOptional("query_starts", args->query_starts));
  KVFOLD_ASSIGN_OR_RETURN(result.tail, ToTail(*args));
  KVFOLD_ASSIGN_OR_RETURN(result.sinks, ToOptional("sinks", args->sinks));
  KVFOLD_ASSIGN_OR_RETURN(result.alibi, ToOptional("alibi", args->alibi));
  result.scale = UnlessZero(args->scale);
  result.softcap = UnlessZero(args->softcap);
  result.window = UnlessZero(args->window);
  result.causal = args->non_causal == 0;
  return result;
}

}  // namespace

extern "C" {

kvfold_status kvfold_plan_attend(const kvfold_cache* cache, const kvfold_attend_args* args,
                                 const kvfold_context* context, kvfold_attend_plan* plan) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(ClearOutputStruct("plan", plan));
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("cache", cache));
    KVFOLD_ASSIGN_OR_RETURN(const AttendArgs call, ToAttendArgs(args));
    KVFOLD_ASSIGN_OR_RETURN(const Context where, ToContext(context));
    KVFOLD_ASSIGN_OR_RETURN(const AttendPlan planned, PlanAttend(cache->view, call, where));
    plan->workspace_bytes = planned.workspace_bytes;
    CopyText(planned.kernel, plan->kernel);
    return absl::OkStatus();
  });
}

kvfold_status kvfold_attend(const kvfold_cache* cache, const kvfold_attend_args* args,
                            const kvfold_context* context) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("cache", cache));
    KVFOLD_ASSIGN_OR_RETURN(const AttendArgs call, ToAttendArgs(args));
    KVFOLD_ASSIGN_OR_RETURN(const Context where, ToContext(context));
    return Attend(cache->view, call, where);
  });
}

kvfold_status kvfold_merge(const kvfold_merge_args* args, const kvfold_context* context) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckInputStruct("args", args));
    Partial a;
    Partial b;
    KVFOLD_ASSIGN_OR_RETURN(a.out, ToTensor("a_out", &args->a_out));
    KVFOLD_ASSIGN_OR_RETURN(a.lse, ToTensor("a_lse", &args->a_lse));
    KVFOLD_ASSIGN_OR_RETURN(b.out, ToTensor("b_out", &args->b_out));
    KVFOLD_ASSIGN_OR_RETURN(b.lse, ToTensor("b_lse", &args->b_lse));
    KVFOLD_ASSIGN_OR_RETURN(const Tensor out, ToTensor("out", &args->out));
    KVFOLD_ASSIGN_OR_RETURN(const auto lse, ToOptional("lse", args->lse));
    KVFOLD_ASSIGN_OR_RETURN(const Context where, ToContext(context));
    return Merge(a, b, out, lse, where);
  });
}

}  // extern "C"
}  // namespace kvfold::c_api
