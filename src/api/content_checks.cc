#include "src/api/content_checks.h"

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "kvfold/limits.h"
#include "src/api/tensor_checks.h"
#include "src/core/status_macros.h"

namespace kvfold {
namespace {

absl::Status CheckScales(std::string_view name, const Side& side, int heads) {
  for (int head = 0; head < heads; ++head) {
    if (!IsValidScale(side.Scale(head))) {
      return BadArgument(name, "is ", side.Scale(head), " for head ", head,
                         ", but must be positive and finite");
    }
  }
  return absl::OkStatus();
}

template <bool (*kIsValid)(float)>
absl::Status CheckBalance(std::string_view name, const float* table, const Cache& cache,
                          std::string_view rule) {
  const float* end = table + cache.kv_heads * cache.head_dim;
  const float* bad = std::find_if(table, end, [](float x) { return !kIsValid(x); });
  if (bad == end) return absl::OkStatus();
  return BadArgument(name, "entry [", (bad - table) / cache.head_dim, ", ",
                     (bad - table) % cache.head_dim, "] is ", *bad, ", but must be ", rule);
}

absl::Status CheckScales(const Cache& cache) {
  if (cache.balance.IsPresent()) {
    KVFOLD_RETURN_IF_ERROR(
        CheckBalance<IsValidOffset>("key_balance.offset", cache.balance.offsets, cache, "finite"));
    KVFOLD_RETURN_IF_ERROR(CheckBalance<IsValidScale>("key_balance.gain", cache.balance.gains,
                                                      cache, "positive and finite"));
  }
  KVFOLD_RETURN_IF_ERROR(CheckScales("key_scale", cache.key, cache.kv_heads));
  return CheckScales("value_scale", cache.value, cache.kv_heads);
}

absl::Status CheckRows(std::string_view name, int sequence, RowRange range, int rows) {
  if (range.IsWithin(rows)) return absl::OkStatus();
  return BadArgument(name, "gives sequence ", sequence, " the rows from ", range.begin, " to ",
                     range.end, ", but offsets must not fall, and must lie from 0 to ", rows);
}

absl::Status CheckSequence(const AttendCall& call, int sequence) {
  const RowRange queries = call.QueriesOf(sequence);
  const RowRange tail = call.TailOf(sequence);
  KVFOLD_RETURN_IF_ERROR(CheckRows("query_starts", sequence, queries, call.tokens));
  KVFOLD_RETURN_IF_ERROR(CheckRows("tail.starts", sequence, tail, call.tail_tokens));
  if (queries.size() == 0) return absl::OkStatus();

  const int length = call.seq_lens[sequence];
  if (!call.IsValidLength(length, tail.size())) {
    return BadArgument("seq_lens", "is ", length, " for sequence ", sequence,
                       ", but must be from 0 to ",
                       std::min(call.capacity + tail.size(), kMaxSequenceLength),
                       ", the most that page_table and the limits allow");
  }
  const KeyRange keys = call.VisibleKeys(length - queries.size(), length - 1, length);
  const int end = std::min(keys.end, length - tail.size());
  if (end <= keys.begin) return absl::OkStatus();
  const int32_t* pages = call.page_table + sequence * call.page_table_stride;
  for (int i = keys.begin / call.cache.page_size; i <= (end - 1) / call.cache.page_size; ++i) {
    if (pages[i] < 0 || pages[i] >= call.cache.num_pages) {
      return BadArgument("page_table", "entry [", sequence, ", ", i, "] is ", pages[i],
                         ", but the cache has ", call.cache.num_pages, " pages");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckContents(const Cache& cache, const Slots& slots) {
  for (int token = 0; token < slots.count; ++token) {
    if (slots[token] >= cache.NumSlots()) {
      return BadArgument("slots", "entry ", token, " is ", slots[token], ", but the cache has ",
                         cache.NumSlots(), " slots");
    }
  }
  return CheckScales(cache);
}

absl::Status CheckContents(const AttendCall& call) {
  for (int sequence = 0; sequence < call.batch; ++sequence) {
    KVFOLD_RETURN_IF_ERROR(CheckSequence(call, sequence));
  }
  return CheckScales(call.cache);
}

}  // namespace kvfold
