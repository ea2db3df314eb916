#include "kvfold/cache_view.h"

#include <cstdint>
#include <optional>
#include <string_view>

#include "kvfold/limits.h"
#include "src/api/tensor_checks.h"
#include "src/core/status_macros.h"

namespace kvfold {
namespace {

absl::Status CheckPages(std::string_view name, const Tensor& pages, const Axis& bytes) {
  return CheckOutput(name, pages, pages.device, {DType::kU8},
                     {{"pages", 1, kMaxPages},
                      {"kv_heads", 1, kMaxHeads},
                      {"page_size", 1, kMaxSequenceLength},
                      bytes});
}

absl::Status CheckScale(std::string_view name, const std::optional<ConstTensor>& scale, Codec codec,
                        const CacheView& cache) {
  if (!scale.has_value()) return absl::OkStatus();
  if (!codec.takes_scale()) {
    return BadArgument(name, "only FP8 codecs take a scale, and this side is ", codec.name());
  }
  const int size = scale->shape[0] == 1 ? 1 : cache.num_kv_heads();
  return CheckTensor(name, *scale, cache.device(), {DType::kF32}, {{"kv_heads or 1", size}});
}

absl::Status CheckBalance(std::string_view name, const ConstTensor& table, const CacheView& cache) {
  KVFOLD_RETURN_IF_ERROR(
      CheckTensor(name, table, cache.device(), {DType::kF32},
                  {{"kv_heads", cache.num_kv_heads()}, {"head_dim", cache.head_dim()}}));
  if (cache.num_kv_heads() == 1 || table.strides[0] == cache.head_dim()) return absl::OkStatus();
  return BadArgument(name, "has a head stride of ", table.strides[0], ", but must be dense");
}

}  // namespace

absl::StatusOr<CacheView> CacheView::Wrap(Format format, const Tensor& pages, int head_dim) {
  KVFOLD_RETURN_IF_ERROR(CheckHeadDim(head_dim));
  KVFOLD_RETURN_IF_ERROR(
      CheckPages("pages", pages, {"the format's slot bytes", format.SlotBytes(head_dim)}));
  Tensor keys = pages;
  keys.shape[3] = format.key().Bytes(head_dim);
  Tensor values = pages;
  values.data = static_cast<uint8_t*>(pages.data) + keys.shape[3];
  values.shape[3] = format.value().Bytes(head_dim);
  return CacheView(format, keys, values, head_dim, /*interleaved=*/true);
}

absl::StatusOr<CacheView> CacheView::Wrap(Format format, const Tensor& keys, const Tensor& values,
                                          int head_dim) {
  KVFOLD_RETURN_IF_ERROR(CheckHeadDim(head_dim));
  KVFOLD_RETURN_IF_ERROR(
      CheckPages("keys", keys, {"the key codec's bytes", format.key().Bytes(head_dim)}));
  KVFOLD_RETURN_IF_ERROR(
      CheckOutput("values", values, keys.device, {DType::kU8},
                  {{"pages", keys.shape[0]},
                   {"kv_heads", keys.shape[1]},
                   {"page_size", keys.shape[2]},
                   {"the value codec's bytes", format.value().Bytes(head_dim)}}));
  if (keys.data == values.data) return BadArgument("values", "is the same memory as keys");
  return CacheView(format, keys, values, head_dim, /*interleaved=*/false);
}

absl::StatusOr<CacheView> CacheView::WithScales(
    const std::optional<ConstTensor>& key_scale,
    const std::optional<ConstTensor>& value_scale) const {
  KVFOLD_RETURN_IF_ERROR(CheckScale("key_scale", key_scale, format_.key(), *this));
  KVFOLD_RETURN_IF_ERROR(CheckScale("value_scale", value_scale, format_.value(), *this));
  CacheView view = *this;
  view.key_scale_ = key_scale;
  view.value_scale_ = value_scale;
  return view;
}

absl::StatusOr<CacheView> CacheView::WithKeyBalance(const KeyBalance& balance) const {
  KVFOLD_RETURN_IF_ERROR(CheckBalance("key_balance.offset", balance.offset, *this));
  KVFOLD_RETURN_IF_ERROR(CheckBalance("key_balance.gain", balance.gain, *this));
  CacheView view = *this;
  view.key_balance_ = balance;
  return view;
}

}  // namespace kvfold
