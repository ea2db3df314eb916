// What the decode, prefill and combine kernels are all told.
//
// An item is one KV head of one sequence, and as many of its columns as a kernel holds. The keys of
// all items, laid end to end, are cut into ranges of equal cost. Whoever takes a range writes the
// items that lie wholly in it to the output, and the two at its ends to the workspace, where the
// combine kernel finds them.
#ifndef SRC_CUDA_SOFTMAX_PARAMS_H_
#define SRC_CUDA_SOFTMAX_PARAMS_H_

#include <cstddef>
#include <cstdint>

#include "kvfold/health.h"
#include "src/core/calls.h"
#include "src/cuda/codecs/tile_layout.h"
#include "src/cuda/device/divider.h"
#include "src/cuda/runtime/kernel.h"

namespace kvfold::cuda {

// A column is one query head of one query. A sequence's columns count its queries, and within each
// the query heads of one KV head.
struct Columns {
  int sequence;
  int kv_head;
  int first_token;  // The sequence's first row of queries.
  int first;
  int count;
};

// The item that a range began in the middle of.
struct SplitItem {
  Columns columns;
  int first_range;
  int later_ranges;  // 0 if the range did not begin inside an item.
};

// A partial result is f32 [columns][dim + kPartialPadding]. After each column's weighted sum of
// values come its reference logit and its sum of weights.
inline constexpr int kPartialPadding = 4;

constexpr int PartialFloats(int columns, int dim) { return columns * (dim + kPartialPadding); }

// Of a StagedBalance, if the cache has a balance.
constexpr int BalanceBytes(const Cache& cache, int dim) {
  return cache.balance.IsPresent() ? 2 * dim * 4 : 0;
}

struct AttendParams {
  AttendCall call;
  TileLayout tiles;
  Health* health;

  int dim;      // Of the kernel.
  int columns;  // Of an item.
  int group_size;
  Divider by_group_size;
  int max_decode_queries;  // Sequences with more are the prefill kernel's.

  // Decode cuts each KV head's items apart, as a stream of its own. Prefill has one stream.
  int streams;
  int ranges;
  Divider by_streams;
  SplitItem* split_items;   // [ranges][streams]
  bool records_come_first;  // Whether those are in memory when the combine kernel is launched.
  bool combine_is_light;    // Whether one block of it on each multiprocessor is enough.
  // [streams][ranges][2]: the item that a range began inside, then the one that it ended inside.
  float* partials;

  constexpr int SplitItemCount() const { return ranges * streams; }
  constexpr float* PartialOf(int stream, int range, bool opens_item) const {
    return partials +
           ((stream * ranges + range) * 2 + (opens_item ? 1 : 0)) * PartialFloats(columns, dim);
  }

  constexpr int64_t PartialBytes() const {
    return int64_t{SplitItemCount()} * 2 * PartialFloats(columns, dim) * 4;
  }
  constexpr int64_t WorkspaceBytes() const {
    return PartialBytes() + SplitItemCount() * static_cast<int64_t>(sizeof(SplitItem));
  }
  void Bind(const Execution& execution) {
    health = execution.health;
    partials = reinterpret_cast<float*>(execution.workspace);
    split_items = reinterpret_cast<SplitItem*>(execution.workspace + PartialBytes());
  }
};

// A block of the combine kernel is small enough to wait beside one of the decode kernel.
inline constexpr int kCombineWarps = 4;
inline constexpr int kMostCombineBlocks = 8;  // On a multiprocessor.

Kernel<AttendParams> GetCombineKernel();

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_PARAMS_H_
