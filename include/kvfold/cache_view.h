// A paged KV cache in memory that the caller owns.
#ifndef KVFOLD_CACHE_VIEW_H_
#define KVFOLD_CACHE_VIEW_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "kvfold/format.h"
#include "kvfold/tensor.h"

namespace kvfold {

// Centres and evens out keys before their codec sees them: the cache holds (k - offset) * gain.
// Each is dense f32 [kv_heads, head_dim] on the cache's device, and is read when a call runs.
struct KeyBalance {
  ConstTensor offset;  // Finite.
  ConstTensor gain;    // Positive and finite.
};

// The only way to hand cache memory to a call, so packed bytes never travel without their format.
//
// Wrapped tensors are uint8 [pages, kv_heads, page_size, bytes], at any address. The first three
// strides are free as long as no two vectors overlap. Slot s is token s % page_size of page
// s / page_size.
class CacheView {
 public:
  // vLLM's layout: each slot holds a key and then a value, in format.SlotBytes(head_dim) bytes.
  static absl::StatusOr<CacheView> Wrap(Format format, const Tensor& pages, int head_dim);
  // ggml's layout: keys and values apart, each of its codec's Bytes(head_dim).
  static absl::StatusOr<CacheView> Wrap(Format format, const Tensor& keys, const Tensor& values,
                                        int head_dim);

  // FP8 sides hold x / scale. A scale is f32 [1] or [kv_heads] on the cache's device, positive and
  // finite, and is read when a call runs. A side without one has scale 1.
  absl::StatusOr<CacheView> WithScales(const std::optional<ConstTensor>& key_scale,
                                       const std::optional<ConstTensor>& value_scale) const;

  // Works with any key codec. Calls still take and give unbalanced keys, an exact tail's too. A key
  // must be read under the balance that it was stored with.
  absl::StatusOr<CacheView> WithKeyBalance(const KeyBalance& balance) const;

  Format format() const { return format_; }
  Device device() const { return keys_.device; }
  int64_t num_pages() const { return keys_.shape[0]; }
  int num_kv_heads() const { return static_cast<int>(keys_.shape[1]); }
  int page_size() const { return static_cast<int>(keys_.shape[2]); }
  int head_dim() const { return head_dim_; }
  // Whether it was wrapped from one tensor of slots.
  bool interleaved() const { return interleaved_; }
  const Tensor& keys() const { return keys_; }
  const Tensor& values() const { return values_; }
  const std::optional<ConstTensor>& key_scale() const { return key_scale_; }
  const std::optional<ConstTensor>& value_scale() const { return value_scale_; }
  const std::optional<KeyBalance>& key_balance() const { return key_balance_; }

 private:
  CacheView(Format format, const Tensor& keys, const Tensor& values, int head_dim, bool interleaved)
      : format_(format),
        keys_(keys),
        values_(values),
        head_dim_(head_dim),
        interleaved_(interleaved) {}

  Format format_;
  Tensor keys_;
  Tensor values_;
  int head_dim_;
  bool interleaved_;
  std::optional<ConstTensor> key_scale_;
  std::optional<ConstTensor> value_scale_;
  std::optional<KeyBalance> key_balance_;
};

}  // namespace kvfold

#endif  // KVFOLD_CACHE_VIEW_H_
