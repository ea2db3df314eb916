#include "kvfold/store.h"

#include <initializer_list>

#include "kvfold/limits.h"
#include "src/api/content_checks.h"
#include "src/api/lowering.h"
#include "src/api/tensor_checks.h"
#include "src/core/status_macros.h"
#include "src/cpu/backend.h"
#include "src/cuda/backend.h"

namespace kvfold {
namespace {

absl::StatusOr<Slots> LowerSlots(const ConstTensor& slots, Device device) {
  KVFOLD_RETURN_IF_ERROR(CheckTensor("slots", slots, device, {DType::kI32, DType::kI64},
                                     {{"tokens", 0, kMaxTokensPerCall}}));
  return Slots{slots.data, slots.dtype == DType::kI64, static_cast<int>(slots.shape[0])};
}

}  // namespace

absl::Status Store(const CacheView& cache, const ConstTensor& keys, const ConstTensor& values,
                   const ConstTensor& slots, const Context& context) {
  const Device device = cache.device();
  KVFOLD_ASSIGN_OR_RETURN(const Slots targets, LowerSlots(slots, device));
  const std::initializer_list<Axis> axes = {{"tokens, one for each of slots,", targets.count},
                                            {"kv_heads", cache.num_kv_heads()},
                                            {"head_dim", cache.head_dim()}};
  KVFOLD_RETURN_IF_ERROR(CheckTensor("keys", keys, device, kFloatTypes, axes));
  KVFOLD_RETURN_IF_ERROR(CheckTensor("values", values, device, {keys.dtype}, axes));
  KVFOLD_ASSIGN_OR_RETURN(const Execution execution, Lower(context, device));
  if (targets.count == 0) return absl::OkStatus();

  const StoreCall call = {Lower(cache), Lower(keys), Lower(values), targets};
  if (device.is_cuda()) return cuda::Store(call, execution);
  KVFOLD_RETURN_IF_ERROR(CheckContents(call.cache, targets));
  cpu::Store(call, execution);
  return absl::OkStatus();
}

absl::Status Load(const CacheView& cache, const ConstTensor& slots, const Tensor& keys,
                  const Tensor& values, const Context& context) {
  const Device device = cache.device();
  KVFOLD_ASSIGN_OR_RETURN(const Slots sources, LowerSlots(slots, device));
  const std::initializer_list<Axis> axes = {{"tokens, one for each of slots,", sources.count},
                                            {"kv_heads", cache.num_kv_heads()},
                                            {"head_dim", cache.head_dim()}};
  KVFOLD_RETURN_IF_ERROR(CheckOutput("keys", keys, device, {DType::kF32}, axes));
  KVFOLD_RETURN_IF_ERROR(CheckOutput("values", values, device, {DType::kF32}, axes));
  if (keys.data == values.data && sources.count > 0) {
    return BadArgument("values", "is the same memory as keys");
  }
  KVFOLD_ASSIGN_OR_RETURN(const Execution execution, Lower(context, device));
  if (sources.count == 0) return absl::OkStatus();

  const LoadCall call = {Lower(cache), sources, Lower(keys), Lower(values)};
  if (device.is_cuda()) return cuda::Load(call, execution);
  KVFOLD_RETURN_IF_ERROR(CheckContents(call.cache, sources));
  cpu::Load(call, execution);
  return absl::OkStatus();
}

}  // namespace kvfold
