#include "src/cuda/decode/plan.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "absl/strings/str_format.h"
#include "src/core/arithmetic.h"
#include "src/cuda/decode/variants.h"

namespace kvfold::cuda {
namespace {

int Tune(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : std::atoi(text);
}

constexpr int kBarrierBytes = 8;
constexpr int kMaxStages = 4;
// Starting and finishing an item keeps a warp from its tiles for about this many tiles' time.
constexpr int kItemTiles = 3;

bool IsEven(const Side& side) {
  return (reinterpret_cast<uintptr_t>(side.data) | side.page_stride | side.head_stride |
          side.token_stride) % 2 == 0;
}

bool Reads(const Variant& variant, const Cache& cache) {
  if (variant.key == kAnyCodec) {
    return std::max(cache.key.layout.coded_dim, cache.value.layout.coded_dim) <= variant.dim;
  }
  return Tune("KV_FIXED", 1) && variant.key == cache.key.codec && variant.value == cache.value.codec &&
         variant.dim == cache.head_dim && IsEven(cache.key) && IsEven(cache.value);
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

// The largest team that still leaves each item one of its own: a team sums its warps' results in
// shared memory, which is cheaper than the workspace, but they all pause at each item's end.
int ChooseTeamWarps(int warps, int64_t items, const Gpu& gpu) {
  int team = warps;
  while (team > 1 && (warps % team != 0 || items > int64_t{gpu.multiprocessors} * (warps / team))) {
    --team;
  }
  return std::min(Tune("KV_TEAM", team), warps);
}

// Places everything in shared memory, and gives the total.
int LayOutSharedMemory(DecodeParams& params, int warps, int stages) {
  const int planes = params.call.cache.key.layout.family == Family::kBf16 ? 2 : 1;
  params.stages = stages;
  params.teams_per_block = warps / params.team_warps;
  params.rings_offset = params.tiles.table_bytes;
  // A ring holds its warp's partial result once it is empty.
  params.ring_bytes = std::max(stages * params.tiles.stage_bytes,
                               PartialFloats(params.columns, params.dim) * 4);
  params.queries_offset = params.rings_offset + warps * params.ring_bytes;
  params.query_bytes = planes * QueryPlaneBytes(params.columns, params.dim) + params.columns * 4;
  params.barriers_offset = params.queries_offset + params.teams_per_block * params.query_bytes;
  return params.barriers_offset + warps * stages * kBarrierBytes;
}

// As many warps as can each have two stages, and then as many stages as fit.
void FillBlock(DecodePlan& plan, int64_t items, const Gpu& gpu) {
  for (const int warps : {16, 12, 8, 6, 4, 3, 2, 1}) {
    if (warps > std::min(Tune("KV_WARPS", 16), kVariants[plan.variant].MaxWarps())) continue;
    plan.warps = warps;
    plan.params.team_warps = ChooseTeamWarps(warps, items, gpu);
    for (int stages = Tune("KV_STAGES", kMaxStages); stages >= (warps > 1 ? 2 : 1); --stages) {
      plan.shared_bytes = LayOutSharedMemory(plan.params, warps, stages);
      if (plan.shared_bytes <= gpu.shared_bytes) return;
    }
  }
}

void ChooseCosts(DecodeParams& params) {
  const AttendCall& call = params.call;
  const int queries = call.query_starts == nullptr ? 1 : std::min(call.tokens, params.max_queries);
  const int64_t most_items =
      int64_t{call.batch} * CeilDiv(queries * params.group_size, params.columns);
  const int most_tiles = CeilDiv(call.capacity, kTileTokens);
  const int item_tiles = Tune("KV_ITEM", kItemTiles) * params.team_warps;
  params.unit_shift = 0;
  while (most_items * ((most_tiles + item_tiles) >> params.unit_shift) > 1 << 30) {
    ++params.unit_shift;
  }
  params.item_cost = std::max(item_tiles >> params.unit_shift, 1);
}

int64_t PartialBytes(const DecodePlan& plan) {
  return int64_t{plan.Teams()} * 2 * PartialFloats(plan.params.columns, plan.params.dim) * 4;
}

}  // namespace

DecodePlan PlanDecode(const AttendCall& call, int max_queries, const Gpu& gpu) {
  const int kv_heads = call.cache.kv_heads;
  const int usual_columns =
      call.GroupSize() * std::min(CeilDiv(call.tokens, call.batch), max_queries);
  DecodePlan plan = {};
  plan.variant = ChooseVariant(call.cache, usual_columns);

  DecodeParams& params = plan.params;
  params.call = call;
  params.dim = kVariants[plan.variant].dim;
  params.columns = kVariants[plan.variant].Columns();
  params.tiles = PlanTiles(call.cache, params.dim, gpu);
  params.group_size = call.GroupSize();
  params.max_queries = max_queries;
  FillBlock(plan, int64_t{call.batch} * kv_heads * CeilDiv(usual_columns, params.columns), gpu);
  ChooseCosts(params);
  params.ranges = std::max(gpu.multiprocessors * params.teams_per_block / kv_heads, 1);
  params.by_group_size = Divider(params.group_size);
  params.by_team_warps = Divider(params.team_warps);
  params.by_kv_heads = Divider(kv_heads);
  plan.blocks = CeilDiv(plan.Teams(), params.teams_per_block);
  return plan;
}

int64_t DecodePlan::WorkspaceBytes() const {
  return PartialBytes(*this) + Teams() * static_cast<int64_t>(sizeof(SplitItem));
}

void DecodePlan::UseWorkspace(std::byte* workspace) {
  params.partials = reinterpret_cast<float*>(workspace);
  params.split_items = reinterpret_cast<SplitItem*>(workspace + PartialBytes(*this));
}

std::string DecodePlan::Name() const {
  constexpr std::array kCopies = {"bulk", "runs", "rows"};
  return absl::StrFormat("decode %s d%d n%d, %s, %dx%d warps, %d stages",
                         kVariants[variant].key == kAnyCodec ? "any" : "fixed", params.dim,
                         params.columns, kCopies[static_cast<int>(params.tiles.copy)],
                         params.teams_per_block, params.team_warps, params.stages);
}

}  // namespace kvfold::cuda
