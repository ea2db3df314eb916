#include "src/api/lowering.h"

#include <cstdint>

#include "src/api/tensor_checks.h"
#include "src/core/status_macros.h"
#include "src/format/codec_table.h"
#include "src/format/layout.h"

namespace kvfold {
namespace {

Side LowerSide(const Tensor& vectors, Codec codec, const std::optional<ConstTensor>& scale,
               int head_dim) {
  // An axis of size 1 may carry any stride. Zero keeps it out of alignment decisions.
  const auto stride = [&](int axis) { return vectors.shape[axis] > 1 ? vectors.strides[axis] : 0; };
  return {.data = static_cast<uint8_t*>(vectors.data),
          .page_stride = stride(0),
          .head_stride = stride(1),
          .token_stride = stride(2),
          .scales = DataOrNull<float>(scale),
          .scale_stride = scale.has_value() && scale->shape[0] > 1 ? 1 : 0,
          .layout = MakeLayout(kCodecTable[codec.index()], head_dim),
          .codec = codec.index()};
}

Balance LowerBalance(const std::optional<KeyBalance>& balance) {
  if (!balance.has_value()) return {};
  return {.offsets = static_cast<const float*>(balance->offset.data),
          .gains = static_cast<const float*>(balance->gain.data)};
}

}  // namespace

Cache Lower(const CacheView& cache) {
  const Format format = cache.format();
  const int head_dim = cache.head_dim();
  return {.key = LowerSide(cache.keys(), format.key(), cache.key_scale(), head_dim),
          .value = LowerSide(cache.values(), format.value(), cache.value_scale(), head_dim),
          .balance = LowerBalance(cache.key_balance()),
          .num_pages = static_cast<int>(cache.num_pages()),
          .kv_heads = cache.num_kv_heads(),
          .page_size = cache.page_size(),
          .head_dim = head_dim,
          .slot_bytes = cache.interleaved() ? format.SlotBytes(head_dim) : 0};
}

absl::StatusOr<Execution> Lower(const Context& context, Device device) {
  if (context.threads < 0) {
    return BadArgument("threads", "is ", context.threads, ", but must be 0 (all) or more");
  }
  if (context.health.has_value()) {
    KVFOLD_RETURN_IF_ERROR(CheckOutput("health", *context.health, device, {DType::kI64},
                                       {{"counters", sizeof(Health) / sizeof(int64_t)}}));
  }
  return Execution{
      .device = device.index(),
      .stream = context.stream,
      .workspace = nullptr,
      .health = context.health.has_value() ? static_cast<Health*>(context.health->data) : nullptr,
      .threads = context.threads,
      .portable = context.portable};
}

}  // namespace kvfold
