#include "tests/support/test_context.h"

#include "absl/strings/str_cat.h"
#include "kvfold/limits.h"
#include "src/core/status_macros.h"
#include "tests/support/harness.h"

namespace kvfold::test {

TestContext::TestContext(bool portable, int threads)
    : health_(Array::OfInts({0, 0}, DType::kI64)),
      context_{.health = health_.tensor(), .threads = threads, .portable = portable} {}

absl::Status TestContext::Plan(const CacheView& cache, const AttendArgs& args) {
  KVFOLD_ASSIGN_OR_RETURN(const AttendPlan plan, PlanAttend(cache, args, context_));
  kernel_ = plan.kernel;
  if (plan.workspace_bytes > kMaxWorkspaceBytes) {
    return Mismatch(absl::StrCat("the plan wants a workspace of ", plan.workspace_bytes, " bytes"));
  }
  // The offset leaves the least alignment that a workspace may have.
  workspace_ = Array(DType::kU8, {plan.workspace_bytes}, {.offset = 16});
  context_.workspace = workspace_->tensor();
  return absl::OkStatus();
}

absl::Status TestContext::PlanAndAttend(const CacheView& cache, const AttendArgs& args) {
  KVFOLD_RETURN_IF_ERROR(Plan(cache, args));
  return Attend(cache, args, context_);
}

absl::Status TestContext::CheckHealth(const Health& expected) {
  KVFOLD_ASSIGN_OR_RETURN(const Health health, ReadHealth(context_));
  health_.Fill(0);
  if (health.faults != expected.faults) {
    return Mismatch(absl::StrCat("the fault bits are ", health.faults, ", not ", expected.faults));
  }
  if (health.saturated_vectors != expected.saturated_vectors) {
    return Mismatch(absl::StrCat(health.saturated_vectors, " vectors counted as saturated, not ",
                                 expected.saturated_vectors));
  }
  return absl::OkStatus();
}

}  // namespace kvfold::test
