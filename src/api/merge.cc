#include <initializer_list>
#include <optional>

#include "kvfold/attend.h"
#include "kvfold/limits.h"
#include "src/api/lowering.h"
#include "src/api/tensor_checks.h"
#include "src/core/status_macros.h"
#include "src/cpu/backend.h"
#include "src/cuda/backend.h"

namespace kvfold {

absl::Status Merge(const Partial& a, const Partial& b, const Tensor& out,
                   const std::optional<Tensor>& lse, const Context& context) {
  const Device device = a.out.device;
  KVFOLD_RETURN_IF_ERROR(CheckTensor("a.out", a.out, device, kFloatTypes,
                                     {{"tokens", 0, kMaxTokensPerCall},
                                      {"query_heads", 1, kMaxHeads},
                                      {"head_dim", kMinHeadDim, kMaxHeadDim}}));
  const Axis tokens = {"tokens", a.out.shape[0]};
  const Axis heads = {"query_heads", a.out.shape[1]};
  const Axis dim = {"head_dim", a.out.shape[2]};
  KVFOLD_RETURN_IF_ERROR(CheckTensor("a.lse", a.lse, device, {DType::kF32}, {tokens, heads}));
  KVFOLD_RETURN_IF_ERROR(CheckTensor("b.out", b.out, device, kFloatTypes, {tokens, heads, dim}));
  KVFOLD_RETURN_IF_ERROR(CheckTensor("b.lse", b.lse, device, {DType::kF32}, {tokens, heads}));
  KVFOLD_RETURN_IF_ERROR(CheckOutput("out", out, device, kFloatTypes, {tokens, heads, dim}));
  if (lse.has_value()) {
    KVFOLD_RETURN_IF_ERROR(CheckOutput("lse", *lse, device, {DType::kF32}, {tokens, heads}));
  }
  KVFOLD_ASSIGN_OR_RETURN(const Execution execution, Lower(context, device));
  if (out.shape[0] == 0) return absl::OkStatus();

  const MergeCall call = {.a = Lower(a.out),
                          .a_lse = Lower(a.lse),
                          .b = Lower(b.out),
                          .b_lse = Lower(b.lse),
                          .out = Lower(out),
                          .lse = Lower(lse),
                          .tokens = static_cast<int>(out.shape[0]),
                          .heads = static_cast<int>(out.shape[1]),
                          .head_dim = static_cast<int>(out.shape[2])};
  if (device.is_cuda()) return cuda::Merge(call, execution);
  cpu::Merge(call, execution);
  return absl::OkStatus();
}

}  // namespace kvfold
