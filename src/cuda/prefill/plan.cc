#include "src/cuda/prefill/plan.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "src/core/arithmetic.h"

namespace kvfold::cuda {
namespace {

// Up to here the decode kernel, which reads the keys again for every 16 columns, is the faster.
constexpr int kMaxDecodeColumns = 32;

// Decoded and packed stages, the best first.
constexpr auto kDepths = std::to_array<std::pair<int, int>>(
    {{kMaxPrefillStages, kMaxPackedStages}, {3, kMaxPackedStages}, {2, kMaxPackedStages}, {2, 1}});

PackedSide PlanPackedSide(const Cache& cache, const Side& side) {
  constexpr int kPieceBytes = 16;
  int alignment = kPieceBytes;
  while (!side.IsAlignedTo(alignment)) alignment /= 2;
  const uint8_t* last = side.Vector(cache.num_pages - 1, cache.kv_heads - 1, cache.page_size - 1);
  return {
      .data = side.data,
      .page_stride = static_cast<uint64_t>(side.page_stride),
      .head_stride = static_cast<uint64_t>(side.head_stride),
      .token_stride = static_cast<uint64_t>(side.token_stride),
      .last_rows = last + 1 - reinterpret_cast<uintptr_t>(last + side.layout.bytes) % kPieceBytes,
      .bytes = side.layout.bytes,
      .pitch = PitchOfPieces(side.layout.bytes, alignment)};
}

// Paired blocks each have only their own side's tiles and table.
void PlanPackedTiles(PrefillParams& params, const PrefillShape& shape, const Gpu& gpu) {
  const Cache& cache = params.call.cache;
  TileLayout& tiles = params.tiles = PlanTiles(cache, shape.dim, /*crew=*/1, gpu);
  const bool paired = shape.Blocks() > 1;
  if (paired) {
    tiles.table_bytes =
        std::max(tiles.value.table_offset, tiles.table_bytes - tiles.value.table_offset);
    tiles.value.table_offset = 0;
  }
  params.packed[0] = PlanPackedSide(cache, cache.key);
  const int key_end = kTileTokens * params.packed[0].pitch;
  params.packed[1] = PlanPackedSide(cache, cache.value);
  const int value_end = (paired ? 0 : key_end) + kTileTokens * params.packed[1].pitch;
  params.packed_bytes = RoundUp(std::max(key_end + Overreach(cache.key.layout, shape.dim),
                                         value_end + Overreach(cache.value.layout, shape.dim)),
                                16);
}

int LayOutSharedMemory(PrefillParams& params, const PrefillShape& shape) {
  params.stages_offset = params.tiles.table_bytes;
  params.queries_offset = params.stages_offset + params.stages * shape.StageBytes();
  params.rings_offset =
      params.queries_offset + params.consumer_warps * kConsumerColumns * shape.dim * 2;
  params.control_offset =
      params.rings_offset + kProducerWarps * params.packed_stages * params.packed_bytes;
  params.shifts_offset = params.control_offset + kPrefillControlBytes;
  params.balances_offset = params.shifts_offset + params.consumer_warps * kConsumerColumns * 4;
  return params.balances_offset + 2 * BalanceBytes(params.call.cache, shape.dim);
}

// More columns matter most, as they share the cost of decoding; then the depth of the pipeline.
bool FillBlock(PrefillPlan& plan, const Gpu& gpu) {
  PrefillParams& params = plan.params;
  const PrefillShape& shape = kPrefillShapes[plan.shape];
  for (int warps = shape.MaxConsumerWarps(); warps > 0; warps -= kWarpgroupWarps) {
    params.consumer_warps = warps;
    params.columns = shape.Blocks() * warps * kConsumerColumns;
    // A wgmma block always has all its warps, as they trade registers.
    plan.launch.warps = kProducerWarps + (shape.warpgroups ? shape.MaxConsumerWarps() : warps);
    for (const auto& [stages, packed_stages] : kDepths) {
      params.stages = stages;
      params.packed_stages = packed_stages;
      plan.launch.shared_bytes = LayOutSharedMemory(params, shape);
      if (plan.launch.shared_bytes <= gpu.shared_bytes) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<PrefillPlan> PlanPrefill(const AttendCall& call, const Gpu& gpu) {
  const int max_decode_queries = std::max(kMaxDecodeColumns / call.GroupSize(), 1);
  if (call.query_starts == nullptr || call.tokens <= max_decode_queries) return std::nullopt;
  const int dim = std::max(call.cache.key.layout.coded_dim, call.cache.value.layout.coded_dim);
  const auto* const shape =
      std::ranges::find_if(kPrefillShapes, [&](const PrefillShape& candidate) {
        return dim <= candidate.dim && candidate.warpgroups == gpu.HasWarpgroups();
      });
  if (shape == kPrefillShapes.end()) return std::nullopt;

  PrefillPlan plan = {};
  plan.shape = static_cast<int>(shape - kPrefillShapes.begin());
  plan.launch.blocks = gpu.multiprocessors / shape->Blocks() * shape->Blocks();
  plan.launch.cluster_blocks = shape->Blocks();
  PrefillParams& params = plan.params;
  params.call = call;
  PlanPackedTiles(params, *shape, gpu);
  params.dim = shape->dim;
  params.group_size = call.GroupSize();
  params.by_group_size = Divider(params.group_size);
  params.max_decode_queries = max_decode_queries;
  params.streams = 1;
  params.by_streams = Divider(1);
  params.ranges = plan.launch.blocks / shape->Blocks();
  const auto is_in_octets = [&](const auto& rows) {
    return rows.dtype != DType::kF32 && call.cache.head_dim % 8 == 0 && rows.IsAlignedTo(16);
  };
  params.out_aligned = is_in_octets(call.out);
  params.tail_aligned = is_in_octets(call.tail_keys) && is_in_octets(call.tail_values);
  if (!FillBlock(plan, gpu)) return std::nullopt;
  plan.launch.shared_bytes = std::max(plan.launch.shared_bytes, gpu.ExclusiveSharedBytes());
  return plan;
}

std::string PrefillPlan::Name() const {
  return absl::StrFormat("prefill %s d%d n%d, %d stages",
                         kPrefillShapes[shape].warpgroups ? "wgmma" : "mma", params.dim,
                         params.columns, params.stages);
}

}  // namespace kvfold::cuda
