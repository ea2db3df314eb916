// Writing vectors into a cache, and reading them back.
#ifndef KVFOLD_STORE_H_
#define KVFOLD_STORE_H_

#include "absl/status/status.h"
#include "kvfold/cache_view.h"
#include "kvfold/context.h"
#include "kvfold/tensor.h"

namespace kvfold {

// Encodes token i into slots[i], or skips it if that is negative. A slot named twice in one call
// ends up with unspecified bytes.
//   keys, values  [tokens, kv_heads, head_dim], both f16, bf16 or f32; any token and head strides
//   slots         int32 or int64 [tokens]
absl::Status Store(const CacheView& cache, const ConstTensor& keys, const ConstTensor& values,
                   const ConstTensor& slots, const Context& context = {});

// Decodes slots[i] into token i, in the basis that Store was given. A negative slot gives zeros.
//   keys, values  f32 [tokens, kv_heads, head_dim]
absl::Status Load(const CacheView& cache, const ConstTensor& slots, const Tensor& keys,
                  const Tensor& values, const Context& context = {});

}  // namespace kvfold

#endif  // KVFOLD_STORE_H_
