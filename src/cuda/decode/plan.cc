#include "src/cuda/decode/plan.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"
#include "src/core/arithmetic.h"
#include "src/cuda/decode/variants.h"

namespace kvfold::cuda {
namespace {

constexpr int kMemoryBoundBytes = 2;  // Per element of a head, for each tile of columns.
constexpr int kSchedulers = 4;
constexpr int kWarpLanes = 32;
constexpr int kLeastCrewedWarps = 2 * kSchedulers;
constexpr int kStageBarrierBytes = 16;
// More would only lengthen the queues that page tables and queries wait in.
constexpr int kUsefulStages = 2;
// Starting and finishing an item keeps a warp from its tiles for about this many tiles' time.
constexpr int kItemTiles = 3;
// A tile of the exact tail costs half as much again as its bytes would in the cache, and at least
// this many tiles.
constexpr int kLeastTailCost = 2;
// With more rows for each of its warps, the combine kernel gains more from further blocks than the
// next call loses by waiting for their room.
constexpr int kLightRows = 4;

bool Reads(const Variant& variant, const Cache& cache) {
  if (variant.key == kAnyCodec) {
    return std::max(cache.key.layout.coded_dim, cache.value.layout.coded_dim) <= variant.dim;
  }
  return variant.key == cache.key.codec && variant.value == cache.value.codec &&
         variant.dim == cache.head_dim && cache.key.IsAlignedTo(2) && cache.value.IsAlignedTo(2);
}

// Of the kernels of the smallest size that fits, the first with the right number of columns.
int ChooseVariant(const Cache& cache, int columns) {
  const int column_tiles = columns > kTileColumns ? 2 : 1;
  int best = -1;
  for (int i = 0; i < std::ssize(kVariants); ++i) {
    const Variant& variant = kVariants[i];
    if (!Reads(variant, cache) || variant.column_tiles > column_tiles) continue;
    if (best < 0 || (variant.dim == kVariants[best].dim &&
                     variant.column_tiles > kVariants[best].column_tiles)) {
      best = i;
    }
  }
  return best;
}

// The largest team that still leaves each item one of its own: a team sums its crews' results in
// shared memory, which is cheaper than the workspace, but they all pause at each item's end.
int ChooseTeamCrews(int crews, int64_t team_items, const Gpu& gpu) {
  int team = crews;
  while (team > 1 &&
         (crews % team != 0 || team_items > int64_t{gpu.multiprocessors} * (crews / team))) {
    --team;
  }
  return team;
}

// Places everything in shared memory, and gives the total.
int LayOutSharedMemory(DecodeParams& params, int warps, int stages) {
  const int planes = params.call.cache.key.layout.family == Family::kBf16 ? 2 : 1;
  const int crew = params.tiles.crew;
  params.stages = stages;
  params.rings_offset = params.tiles.table_bytes;
  // A ring holds its warps' partial results once it is empty.
  params.ring_bytes = std::max(RoundUp(CeilDiv(stages * params.tiles.stage_bytes, crew), 16),
                               PartialFloats(params.columns, params.dim) * 4);
  params.queries_offset = params.rings_offset + warps * params.ring_bytes;
  params.query_bytes =
      planes * QueryPlaneBytes(params.columns, params.dim) + QueryHeaderBytes(params.columns);
  params.barriers_offset =
      params.queries_offset + params.teams_per_block * crew * params.query_bytes;
  params.notes_offset = params.barriers_offset + warps * stages * kStageBarrierBytes;
  params.balances_offset = params.notes_offset + warps * kNoteBytes;
  params.run_costs_offset =
      params.balances_offset + warps * BalanceBytes(params.call.cache, params.dim);
  return params.run_costs_offset + warps * kRunCostBytes;
}

// Takes as many crews as have room for their fewest stages, and then as many stages as are useful.
bool FillBlock(DecodePlan& plan, int crew, int least_warps, int items, const Gpu& gpu) {
  DecodeParams& params = plan.params;
  params.tiles = PlanTiles(params.call.cache, params.dim, crew, gpu);
  params.head_groups = params.call.cache.kv_heads / crew;
  const int idle = params.tiles.idle_stages;
  const int useful = kUsefulStages + idle;
  for (int crews = kVariants[plan.variant].MaxWarps(gpu.code_arch) / crew;
       crews * crew >= least_warps; --crews) {
    plan.launch.warps = crews * crew;
    // A few warps more would only overload some of the schedulers.
    if (crew == 1 && crews > 2 * kSchedulers && crews % kSchedulers != 0) continue;
    params.team_crews = ChooseTeamCrews(crews, int64_t{items} * params.head_groups, gpu);
    params.team_warps = params.team_crews * crew;
    params.teams_per_block = crews / params.team_crews;
    for (int stages = useful; stages >= (plan.launch.warps > 1 ? 2 + idle : 1); --stages) {
      plan.launch.shared_bytes = LayOutSharedMemory(params, plan.launch.warps, stages);
      if (plan.launch.shared_bytes <= gpu.shared_bytes) return true;
    }
  }
  return false;
}

// Crews pay in a head-major cache only if the batch is large, as they leave more partial results.
void ChooseCrew(DecodePlan& plan, int items, const Gpu& gpu) {
  const Cache& cache = plan.params.call.cache;
  const Variant& variant = kVariants[plan.variant];
  const bool needed = IsTokenMajor(cache);
  if (needed || (CanShareTiles(cache) && items * cache.kv_heads >= gpu.multiprocessors)) {
    // Small slots are bound by arithmetic, and need every warp more than they need long copies.
    const bool memory_bound = cache.key.layout.bytes + cache.value.layout.bytes >=
                              kMemoryBoundBytes * variant.column_tiles * variant.dim;
    const int least_warps =
        needed || memory_bound ? kLeastCrewedWarps : variant.MaxWarps(gpu.code_arch);
    for (int crew = std::min(cache.kv_heads, variant.MaxWarps(gpu.code_arch)); crew > 1; --crew) {
      if (cache.kv_heads % crew == 0 && FillBlock(plan, crew, least_warps, items, gpu)) return;
    }
  }
  FillBlock(plan, 1, 1, items, gpu);
}

// A bound on what the last `keys` keys of a sequence cost, in tiles of the cache.
int MostTiles(const DecodeParams& params, int keys) {
  const AttendCall& call = params.call;
  const int tail = std::min(call.tail_tokens, call.tail_starts == nullptr ? 1 : keys);
  return CeilDiv(std::min(call.capacity, keys), kTileTokens) +
         CeilDiv(tail, kTileTokens) * params.tail_cost;
}

void ChooseCosts(DecodeParams& params) {
  const AttendCall& call = params.call;
  const int tail_bytes = 2 * call.cache.head_dim * SizeOf(call.tail_keys.dtype);
  params.tail_cost = std::max(
      CeilDiv(3 * tail_bytes, 2 * (call.cache.key.layout.bytes + call.cache.value.layout.bytes)),
      kLeastTailCost);
  const int queries =
      call.query_starts == nullptr ? 1 : std::min(call.tokens, params.max_decode_queries);
  const int64_t most_items =
      int64_t{call.batch} * CeilDiv(queries * params.group_size, params.columns);
  const int most_tiles = MostTiles(params, kMaxSequenceLength);
  const int item_tiles = kItemTiles * params.team_crews;
  params.unit_shift = 0;
  while (most_items * ((most_tiles + item_tiles) >> params.unit_shift) > 1 << 30) {
    ++params.unit_shift;
  }
  params.item_cost = std::max(item_tiles >> params.unit_shift, 1);
}

}  // namespace

DecodePlan PlanDecode(const AttendCall& call, int max_queries, const Gpu& gpu) {
  const int kv_heads = call.cache.kv_heads;
  // Lengths are on the device. Tokens that divide evenly suggest that every sequence has drafts,
  // and others that a few have long chunks.
  const int even_share = call.tokens / call.batch;
  const bool all_alike = call.tokens % call.batch == 0 && even_share <= max_queries;
  const int usual_columns = call.GroupSize() * (all_alike ? even_share : 1);
  DecodePlan plan = {};
  plan.variant = ChooseVariant(call.cache, usual_columns);

  DecodeParams& params = plan.params;
  params.call = call;
  params.dim = kVariants[plan.variant].dim;
  params.columns = kVariants[plan.variant].Columns();
  params.group_size = call.GroupSize();
  params.max_decode_queries = max_queries;
  params.usual_items = CeilDiv(usual_columns, params.columns);
  const int items = call.batch * params.usual_items;
  ChooseCrew(plan, items, gpu);
  ChooseCosts(params);
  params.ranges = std::max(gpu.multiprocessors * params.teams_per_block / params.head_groups, 1);
  const int most_tiles = std::max(MostTiles(params, call.window), 1);
  params.ranges_per_item = std::min(params.ranges / items, CeilDiv(most_tiles, params.team_crews));
  params.warp_sequences = RoundUp(CeilDiv(call.batch, plan.launch.warps), kWarpLanes);
  params.guesses = gpu.HasSm90Features() && params.warp_sequences == kWarpLanes;
  const int split_rows =
      std::min(items, params.ranges) * kv_heads * std::min(usual_columns, params.columns);
  params.combine_is_light = split_rows <= kLightRows * kCombineWarps * gpu.multiprocessors;

  params.tail_aligned = call.cache.head_dim % 8 == 0 && call.tail_keys.IsAlignedTo(16) &&
                        call.tail_values.IsAlignedTo(16) && call.queries.IsAlignedTo(16);

  params.by_tail_cost = Divider(params.tail_cost);
  params.by_group_size = Divider(params.group_size);
  params.by_ranges = Divider(params.ranges);
  params.by_crew = Divider(params.tiles.crew);
  params.by_team_warps = Divider(params.team_warps);
  params.by_head_groups = Divider(params.head_groups);
  params.records_come_first = true;
  params.streams = kv_heads;
  params.by_streams = Divider(kv_heads);
  params.by_ranges_per_item = Divider(std::max(params.ranges_per_item, 1));
  params.by_ranges_per_sequence = Divider(std::max(params.ranges_per_item, 1) * params.usual_items);
  plan.launch.blocks = CeilDiv(params.ranges * params.head_groups, params.teams_per_block);
  plan.launch.shared_bytes = std::max(plan.launch.shared_bytes, gpu.ExclusiveSharedBytes());
  return plan;
}

std::string DecodePlan::Name() const {
  return absl::StrFormat("decode %s d%d n%d, %s, %dx%dx%d warps, %d stages",
                         kVariants[variant].key == kAnyCodec ? "any" : "fixed", params.dim,
                         params.columns, NameOf(params.tiles.copy), params.teams_per_block,
                         params.team_crews, params.tiles.crew, params.stages);
}

}  // namespace kvfold::cuda
