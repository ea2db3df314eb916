// What the decode kernels are told.
//
// An item is one sequence and as many of its columns as a kernel holds. The tiles of all items, laid
// end to end, are cut into `ranges` of equal cost. A team takes one range of one crew's heads,
// and its crews take the tiles in turn. It writes the items that lie wholly in its range to the output, and the two at its ends to the
// workspace, where the combine kernel finds them.
#ifndef SRC_CUDA_DECODE_PARAMS_H_
#define SRC_CUDA_DECODE_PARAMS_H_

#include <cstdint>

#include "kvfold/health.h"
#include "src/core/calls.h"
#include "src/cuda/codecs/tile_layout.h"
#include "src/cuda/device/divider.h"
#include "src/cuda/runtime/kernel.h"

namespace kvfold::cuda {

// Columns count a sequence's queries, and within each the query heads of one KV head.
struct Columns {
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

// Each team's queries, as f16 or as two planes of bf16, and then an f32 factor for each column.
constexpr int QueryPlaneBytes(int columns, int dim) { return columns * dim * 2; }

// What a warp keeps in shared memory while it walks its tiles, to spare registers.
inline constexpr int kNoteBytes = 96;

struct DecodeParams {
  AttendCall call;
  TileLayout tiles;
  Health* health;

  int dim;      // Of the kernel.
  int columns;  // Of an item.
  int group_size;
  Divider by_group_size;
  int max_queries;  // Sequences with more are left to another kernel.

  int ranges;
  int team_crews;
  int team_warps;
  int teams_per_block;
  int head_groups;  // KV heads over the size of a crew.
  Divider by_ranges;
  Divider by_crew;
  Divider by_team_warps;
  Divider by_head_groups;
  Divider by_kv_heads;
  int unit_shift;  // Costs count 2^unit_shift tiles as one, so that their sum fits an int.
  int item_cost;   // Of starting and finishing an item.

  // If sequences are alike, each item gets ranges of its own, and no team has to change items.
  int usual_items;      // Per sequence.
  int ranges_per_item;  // 0 if there are too few ranges.
  Divider by_ranges_per_item;
  Divider by_ranges_per_sequence;

  // Shared memory holds the pair tables, and then these.
  int rings_offset;
  int ring_bytes;  // Per warp. A crew's ring spans those of its warps.
  int stages;
  int queries_offset;
  int query_bytes;  // Per team and head.
  int barriers_offset;
  int notes_offset;

  SplitItem* split_items;  // [ranges][kv_heads]
  // [kv_heads][ranges][2]: the item that a range began inside, then the one that it ended inside.
  float* partials;

  constexpr int SplitItemCount() const { return ranges * call.cache.kv_heads; }
  constexpr float* PartialOf(int head, int range, bool opens_item) const {
    return partials + ((head * ranges + range) * 2 + (opens_item ? 1 : 0)) * PartialFloats(columns, dim);
  }
};

inline constexpr int kCombineWarps = 16;

// `variant` is an index into kVariants.
Kernel<DecodeParams> GetDecodeKernel(int variant);
Kernel<DecodeParams> GetCombineKernel();

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_PARAMS_H_
