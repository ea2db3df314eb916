// Reads one sequence's lengths, which nobody has checked yet.
#ifndef SRC_CUDA_SOFTMAX_SEQUENCE_CUH_
#define SRC_CUDA_SOFTMAX_SEQUENCE_CUH_

#include <cstdint>

#include "kvfold/health.h"
#include "src/core/calls.h"
#include "src/cuda/codecs/reader_shape.h"
#include "src/cuda/device/warp.cuh"

namespace kvfold::cuda {

// Tiles start at multiples of kTileTokens.
KVFOLD_DEVICE int FirstTileToken(KeyRange keys) { return keys.begin & -kTileTokens; }

// The runs of kTokens tokens, from the first tile on, that it takes to cover the keys.
template <int kTokens>
KVFOLD_DEVICE int RunsOver(KeyRange keys) {
  return static_cast<int>(static_cast<uint32_t>(keys.end - FirstTileToken(keys) + kTokens - 1) /
                          kTokens);
}

// With a fault it has no keys, and no queries either if it is their rows that are wrong.
struct Sequence {
  RowRange queries;
  int length;
  int cached;    // The tokens before its exact tail.
  int tail_end;  // The row after its last one in the tail.
  uint32_t faults;

  KVFOLD_DEVICE int Position(int query) const { return length - queries.size() + query; }
  KVFOLD_DEVICE int TailRow(int key) const { return tail_end - length + key; }

  // The keys that any of its queries `first` to `last` sees, in the cache or else in the tail.
  KVFOLD_DEVICE KeyRange Keys(const AttendCall& call, int first, int last, bool in_tail) const {
    KeyRange keys = call.VisibleKeys(Position(first), Position(last), in_tail ? length : cached);
    if (in_tail) keys.begin = max(keys.begin, cached);
    return keys.begin < keys.end ? keys : KeyRange{};
  }
};

// What the caller's arrays say of a sequence.
struct Lengths {
  int length;
  RowRange queries;
  RowRange tail;

  static KVFOLD_DEVICE Lengths Read(const AttendCall& call, int index) {
    return {call.seq_lens[index], call.QueriesOf(index), call.TailOf(index)};
  }

  KVFOLD_DEVICE bool Differs(const Lengths& other) const {
    return AnyOf(length != other.length, queries.begin != other.queries.begin,
                 queries.end != other.queries.end, tail.begin != other.tail.begin,
                 tail.end != other.tail.end);
  }
};

KVFOLD_DEVICE Sequence CheckSequence(const AttendCall& call, const Lengths& lengths) {
  const auto [length, queries, tail] = lengths;
  if (!queries.IsWithin(call.tokens)) return {.faults = Health::kBadQueryStarts};
  if (!tail.IsWithin(call.tail_tokens))
    return {.queries = queries, .faults = Health::kBadQueryStarts};
  if (queries.size() == 0) return {};
  if (!call.IsValidLength(length, tail.size()))
    return {.queries = queries, .faults = Health::kBadLength};
  return {queries, length, max(length - tail.size(), 0), tail.end, 0};
}

KVFOLD_DEVICE Sequence ReadSequence(const AttendCall& call, int index) {
  return CheckSequence(call, Lengths::Read(call, index));
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_SEQUENCE_CUH_
