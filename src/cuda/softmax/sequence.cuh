// Reads one sequence's lengths, which nobody has checked yet.
#ifndef SRC_CUDA_SOFTMAX_SEQUENCE_CUH_
#define SRC_CUDA_SOFTMAX_SEQUENCE_CUH_

#include <cstdint>

#include "kvfold/health.h"
#include "src/core/calls.h"
#include "src/cuda/codecs/reader_shape.h"
#include "src/cuda/device/math.cuh"

namespace kvfold::cuda {

// With a fault it has no keys, and no queries either if it is their rows that are wrong.
struct Sequence {
  RowRange queries;
  int length;
  KeyRange keys;  // Those in the cache that any of its queries sees.
  uint32_t faults;

  KVFOLD_DEVICE int FirstPosition() const { return length - queries.size(); }
  KVFOLD_DEVICE int FirstTile() const { return static_cast<int>(static_cast<uint32_t>(keys.begin) / kTileTokens); }
  KVFOLD_DEVICE int Tiles() const {
    return static_cast<int>(static_cast<uint32_t>(keys.end + kTileTokens - 1) / kTileTokens) - FirstTile();
  }
};

KVFOLD_DEVICE Sequence ReadSequence(const AttendCall& call, int index) {
  const int length = call.seq_lens[index];
  const RowRange queries = call.QueriesOf(index);
  if (!queries.IsWithin(call.tokens)) return {{}, 0, {}, Health::kBadQueryStarts};
  if (queries.size() == 0) return {};
  if (!call.IsValidLength(length, 0)) return {queries, 0, {}, Health::kBadLength};
  const KeyRange keys = call.VisibleKeys(length - queries.size(), length - 1, length);
  return {queries, length, keys.begin < keys.end ? keys : KeyRange{}, 0};
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_SEQUENCE_CUH_
