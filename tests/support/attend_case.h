// Everything that defines one seeded call of Attend.
#ifndef TESTS_SUPPORT_ATTEND_CASE_H_
#define TESTS_SUPPORT_ATTEND_CASE_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvfold/tensor.h"
#include "tests/support/test_cache.h"

namespace kvfold::test {

// A call with more queries than this in any sequence counts as prefill.
inline constexpr int kMostDecodeQueries = 8;

struct Sequence {
  int length = 0;
  int queries = 1;
  int tail = 0;  // Its rows under Tail::kOwnStarts.
};

enum class Tail { kNone, kNewTokens, kOwnStarts };

enum class Role { kQuery, kKey, kValue };

// Which vector is being drawn.
struct Site {
  Role role;
  int sequence;
  int position;
  int head;
};

struct AttendCase {
  CacheSpec cache = {};
  int group = 4;  // Query heads for each KV head.
  std::vector<Sequence> sequences = {};

  std::optional<float> scale = {};
  bool causal = true;
  std::optional<int> window = {};
  std::optional<float> softcap = {};
  bool sinks = false;
  bool alibi = false;
  Tail tail = Tail::kNone;

  DType query_type = DType::kBf16;
  DType out_type = DType::kF16;
  DType tail_type = DType::kBf16;
  bool lse = true;
  bool strided = false;  // Whether every tensor with strides has gaps and an odd offset.
  // Rows that belong to no sequence, before the first and after the last. query_starts is given if
  // there are any, or if some sequence has other than one query.
  int padding_rows = 0;
  int spare_columns = 0;  // Of the page table.
  // If positive, the page table repeats only this many pages, which makes long contexts cheap.
  int distinct_pages = 0;
  bool portable = false;
  int threads = 0;

  uint64_t seed = 1;
  // May change each vector after it is drawn. Left alone, logits have a deviation of 1.2.
  std::function<void(const Site&, std::span<float>)> edit = {};
  // How many times larger than that `edit` makes the logits. The LSE's error grows with them.
  double logit_size = 1;

  int query_heads() const { return cache.kv_heads * group; }
  int TailRows(const Sequence& sequence) const;
  bool IsPrefill() const;
};

// One line, with all that is needed to repeat the case.
std::string Describe(const AttendCase& c);

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_ATTEND_CASE_H_
