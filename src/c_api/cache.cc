// Wrapping a cache, writing to it and reading it back.
#include "src/c_api/cache.h"

#include <optional>

#include "kvfold/store.h"
#include "src/api/tensor_checks.h"
#include "src/c_api/arguments.h"
#include "src/c_api/errors.h"
#include "src/core/status_macros.h"

namespace kvfold::c_api {
namespace {

absl::StatusOr<CacheView> WrapMemory(const kvfold_cache_args& args) {
  KVFOLD_ASSIGN_OR_RETURN(const Format format, ToFormat(args.format));
  KVFOLD_RETURN_IF_ERROR(CheckHeadDim(args.head_dim));
  const auto head_dim = static_cast<int>(args.head_dim);
  KVFOLD_ASSIGN_OR_RETURN(const auto pages, ToOptional("pages", args.pages));
  KVFOLD_ASSIGN_OR_RETURN(const auto keys, ToOptional("keys", args.keys));
  KVFOLD_ASSIGN_OR_RETURN(const auto values, ToOptional("values", args.values));
  if (pages && !keys && !values) return CacheView::Wrap(format, *pages, head_dim);
  if (!pages && keys && values) return CacheView::Wrap(format, *keys, *values, head_dim);
  return BadArgument("pages", "give either pages, or both keys and values");
}

absl::StatusOr<CacheView> Wrap(const kvfold_cache_args* args) {
  KVFOLD_RETURN_IF_ERROR(CheckInputStruct("args", args));
  KVFOLD_ASSIGN_OR_RETURN(CacheView view, WrapMemory(*args));
  KVFOLD_ASSIGN_OR_RETURN(const auto key_scale, ToOptional("key_scale", args->key_scale));
  KVFOLD_ASSIGN_OR_RETURN(const auto value_scale, ToOptional("value_scale", args->value_scale));
  KVFOLD_ASSIGN_OR_RETURN(view, view.WithScales(key_scale, value_scale));
  KVFOLD_ASSIGN_OR_RETURN(const auto balance, ToBalance(args->key_offset, args->key_gain));
  return balance.has_value() ? view.WithKeyBalance(*balance) : view;
}

// What store and load both take.
struct Transfer {
  Tensor keys;
  Tensor values;
  Tensor slots;
  Context context;
};

absl::StatusOr<Transfer> ToTransfer(const kvfold_tensor* keys, const kvfold_tensor* values,
                                    const kvfold_tensor* slots, const kvfold_context* context) {
  Transfer transfer;
  KVFOLD_ASSIGN_OR_RETURN(transfer.keys, ToTensor("keys", keys));
  KVFOLD_ASSIGN_OR_RETURN(transfer.values, ToTensor("values", values));
  KVFOLD_ASSIGN_OR_RETURN(transfer.slots, ToTensor("slots", slots));
  KVFOLD_ASSIGN_OR_RETURN(transfer.context, ToContext(context));
  return transfer;
}

}  // namespace

extern "C" {

kvfold_status kvfold_cache_wrap(const kvfold_cache_args* args, kvfold_cache** cache) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("cache", static_cast<void*>(cache)));
    *cache = nullptr;
    KVFOLD_ASSIGN_OR_RETURN(const CacheView view, Wrap(args));
    *cache = new kvfold_cache{view};
    return absl::OkStatus();
  });
}

void kvfold_cache_free(kvfold_cache* cache) { delete cache; }

kvfold_status kvfold_store(const kvfold_cache* cache, const kvfold_tensor* keys,
                           const kvfold_tensor* values, const kvfold_tensor* slots,
                           const kvfold_context* context) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("cache", cache));
    KVFOLD_ASSIGN_OR_RETURN(const Transfer call, ToTransfer(keys, values, slots, context));
    return Store(cache->view, call.keys, call.values, call.slots, call.context);
  });
}

kvfold_status kvfold_load(const kvfold_cache* cache, const kvfold_tensor* slots,
                          const kvfold_tensor* keys, const kvfold_tensor* values,
                          const kvfold_context* context) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("cache", cache));
    KVFOLD_ASSIGN_OR_RETURN(const Transfer call, ToTransfer(keys, values, slots, context));
    return Load(cache->view, call.slots, call.keys, call.values, call.context);
  });
}

}  // extern "C"
}  // namespace kvfold::c_api
