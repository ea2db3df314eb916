// Attention straight from a packed cache.
#ifndef KVFOLD_ATTEND_H_
#define KVFOLD_ATTEND_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/cache_view.h"
#include "kvfold/context.h"
#include "kvfold/tensor.h"

namespace kvfold {

// The uncompressed keys and values of each sequence's last tokens. Attention reads these in place
// of the cache, whether or not those tokens were stored.
struct ExactTail {
  ConstTensor keys;    // [tail_tokens, kv_heads, head_dim], f16, bf16 or f32.
  ConstTensor values;  // The same shape and dtype.
  // int32 [batch + 1] offsets into them, or dense [batch, 2] begins and ends, which may leave gaps.
  // By default the tail is the sequence's new tokens: one for each query, in the same rows.
  std::optional<ConstTensor> starts = {};
};

// Every tensor is on the cache's device and has a last stride of 1. A sequence's n queries stand at
// its last n positions.
struct AttendArgs {
  ConstTensor queries;     // [tokens, query_heads, head_dim], f16, bf16 or f32.
  ConstTensor page_table;  // int32 [batch, max_pages]. Entries that are not needed are not read.
  ConstTensor seq_lens;    // int32 [batch], new tokens included.
  Tensor out;              // The shape of queries; f16, bf16 or f32.
  // f32 [tokens, query_heads]: the natural log of the softmax's denominator. A query that sees
  // nothing gives zeros and -inf.
  std::optional<Tensor> lse = {};
  // int32 [batch + 1] offsets into queries; rows outside them are left alone. By default each
  // sequence has one query.
  std::optional<ConstTensor> query_starts = {};
  std::optional<ExactTail> tail = {};

  std::optional<float> scale = {};  // By default 1 / sqrt(head_dim).
  bool causal = true;
  // A query sees only keys fewer than this many positions away, so 1 is its own alone.
  std::optional<int> window = {};
  // Scaled logits x become softcap * tanh(x / softcap).
  std::optional<float> softcap = {};
  // f32 [query_heads]: one more logit in each softmax, whose value is zero.
  std::optional<ConstTensor> sinks = {};
  // f32 [query_heads]: slope * distance is subtracted from each logit, after the softcap.
  std::optional<ConstTensor> alibi = {};
};

struct AttendPlan {
  int64_t workspace_bytes = 0;
  std::string kernel;  // What Attend would run, for people to read.
};

// Depends on shapes, strides and options alone: no tensor is read, and no workspace is needed.
absl::StatusOr<AttendPlan> PlanAttend(const CacheView& cache, const AttendArgs& args,
                                      const Context& context = {});

// The same arguments give the same bits on every run.
absl::Status Attend(const CacheView& cache, const AttendArgs& args, const Context& context);

// Attention over part of the keys.
struct Partial {
  ConstTensor out;  // [tokens, query_heads, head_dim], f16, bf16 or f32.
  ConstTensor lse;  // f32 [tokens, query_heads].
};

// Attention over the keys of both parts. The result may overwrite either. Give sinks to one part
// only.
absl::Status Merge(const Partial& a, const Partial& b, const Tensor& out,
                   const std::optional<Tensor>& lse, const Context& context = {});

}  // namespace kvfold

#endif  // KVFOLD_ATTEND_H_
