// Choosing a KeyBalance and a key codec for a model, from samples of one layer's attention inputs.
//
// These are set-up calls: they run on the CPU, and they allocate. A few hundred tokens are enough.
// Leave out each sequence's first tokens, which are unlike the rest.
//   keys     [tokens, kv_heads, head_dim], f16, bf16 or f32, as Store would get them
//   queries  [any tokens, query_heads, head_dim], likewise, as Attend would get them
#ifndef KVFOLD_BALANCE_H_
#define KVFOLD_BALANCE_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/cache_view.h"
#include "kvfold/format.h"
#include "kvfold/tensor.h"

namespace kvfold {

// Writes the balance that makes a codec's error matter least to the logits.
//   offset, gain  f32 [kv_heads, head_dim]
absl::Status FitKeyBalance(const ConstTensor& keys, const ConstTensor& queries,
                           const Tensor& offset, const Tensor& gain);

// The root-mean-square error that the format's key codec adds to the scaled logits, in the worst KV
// head. `scale` is by default 1 / sqrt(head_dim).
absl::StatusOr<float> LogitNoise(Format format, const ConstTensor& keys, const ConstTensor& queries,
                                 const std::optional<KeyBalance>& balance = {},
                                 std::optional<float> scale = {});

}  // namespace kvfold

#endif  // KVFOLD_BALANCE_H_
