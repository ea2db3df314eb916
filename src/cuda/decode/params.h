// What the decode kernel is told. A team takes one range of one crew's heads, and its crews take
// the tiles in turn.
#ifndef SRC_CUDA_DECODE_PARAMS_H_
#define SRC_CUDA_DECODE_PARAMS_H_

#include "src/cuda/device/divider.h"
#include "src/cuda/runtime/kernel.h"
#include "src/cuda/softmax/params.h"

namespace kvfold::cuda {

// Each team's queries: an f32 factor and shift for each column, then f16 or two planes of bf16.
constexpr int QueryHeaderBytes(int columns) { return columns * 8; }
constexpr int QueryPlaneBytes(int columns, int dim) { return columns * dim * 2; }

// What a warp keeps in shared memory while it walks its tiles, to spare registers.
inline constexpr int kNoteBytes = 176;
// What it tells the block of the sequences that it has added up.
inline constexpr int kRunCostBytes = 8;

struct DecodeParams : AttendParams {
  int team_crews;
  int team_warps;
  int teams_per_block;
  int head_groups;     // KV heads over the size of a crew.
  int warp_sequences;  // That each warp adds up: a multiple of 32.
  bool guesses;        // See guess.cuh.
  Divider by_ranges;
  Divider by_crew;
  Divider by_team_warps;
  Divider by_head_groups;
  int unit_shift;  // Costs count 2^unit_shift tiles as one, so that their sum fits an int.
  int item_cost;   // Of starting and finishing an item.
  int tail_cost;   // Of a tile of the exact tail, in tiles of the cache.
  Divider by_tail_cost;
  bool tail_aligned;  // Whether its rows, and the queries, are whole octets at multiples of 16.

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
  int balances_offset;  // Each warp has room for its head's.
  int run_costs_offset;
};

// `variant` is an index into kVariants.
Kernel<DecodeParams> GetDecodeKernel(int variant);

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_PARAMS_H_
