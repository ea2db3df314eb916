#include "src/cli/arena.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace kvfold::cli {
namespace {

int64_t CountElements(std::initializer_list<int64_t> shape) {
  return std::ranges::fold_left(shape, int64_t{1}, std::multiplies<>());
}

}  // namespace

absl::StatusOr<Tensor> Arena::Zeros(DType dtype, std::initializer_list<int64_t> shape) {
  return Keep(Buffer::Allocate(rig_.device(), CountElements(shape) * SizeOf(dtype)), dtype, shape);
}

absl::StatusOr<Tensor> Arena::Noise(std::initializer_list<int64_t> shape) {
  return Keep(rig_.AllocateNoise(CountElements(shape)), DType::kBf16, shape);
}

absl::StatusOr<Context> Arena::MakeContext() {
  Context context = rig_.context();
  KVFOLD_ASSIGN_OR_RETURN(context.health, Zeros(DType::kI64, {sizeof(Health) / sizeof(int64_t)}));
  return context;
}

absl::StatusOr<std::string> Arena::PrepareAttend(const CacheView& cache, const AttendArgs& args,
                                                 Context& context) {
  KVFOLD_ASSIGN_OR_RETURN(const AttendPlan plan, PlanAttend(cache, args, context));
  if (plan.workspace_bytes > 0) {
    KVFOLD_ASSIGN_OR_RETURN(context.workspace, Zeros(DType::kU8, {plan.workspace_bytes}));
  }
  return plan.kernel;
}

absl::StatusOr<Tensor> Arena::Keep(absl::StatusOr<Buffer> buffer, DType dtype,
                                   std::initializer_list<int64_t> shape) {
  KVFOLD_RETURN_IF_ERROR(buffer.status());
  return buffers_.emplace_back(*std::move(buffer)).As(dtype, shape);
}

}  // namespace kvfold::cli
