#include "src/cuda/prefill/plan.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"

namespace kvfold::cuda {
namespace {

// Up to here the decode kernel, which reads the keys again for every 16 columns, is the faster.
constexpr int kMaxDecodeColumns = 32;

// Decoded and packed stages, the best first.
constexpr auto kDepths = std::to_array<std::pair<int, int>>(
    {{kMaxPrefillStages, kMaxPackedStages}, {3, kMaxPackedStages}, {2, kMaxPackedStages}, {2, 1}});

int LayOutSharedMemory(PrefillParams& params, const PrefillShape& shape) {
  params.stages_offset = params.tiles.table_bytes;
  params.queries_offset = params.stages_offset + params.stages * shape.StageBytes();
  params.rings_offset =
      params.queries_offset + params.consumer_warps * kConsumerColumns * shape.dim * 2;
  params.control_offset =
      params.rings_offset + kProducerWarps * params.packed_stages * params.tiles.stage_bytes;
  return params.control_offset + kPrefillControlBytes;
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
  params.tiles = PlanTiles(call.cache, shape->dim, /*crew=*/1, Reuse::kAgain, gpu);
  if (shape->Blocks() > 1) {  // Each block has only its own side's table.
    TileLayout& tiles = params.tiles;
    tiles.table_bytes =
        std::max(tiles.value.table_offset, tiles.table_bytes - tiles.value.table_offset);
    tiles.value.table_offset = 0;
  }
  params.dim = shape->dim;
  params.group_size = call.GroupSize();
  params.by_group_size = Divider(params.group_size);
  params.max_decode_queries = max_decode_queries;
  params.includes_tail = true;
  params.streams = 1;
  params.by_streams = Divider(1);
  params.ranges = plan.launch.blocks / shape->Blocks();
  params.tail_aligned = call.tail_keys.dtype != DType::kF32 && call.cache.head_dim % 8 == 0 &&
                        call.tail_keys.IsAlignedTo(16) && call.tail_values.IsAlignedTo(16);
  if (!FillBlock(plan, gpu)) return std::nullopt;
  plan.launch.shared_bytes = std::max(plan.launch.shared_bytes, gpu.ExclusiveSharedBytes());
  return plan;
}

std::string PrefillPlan::Name() const {
  return absl::StrFormat("prefill %s d%d n%d, %s, %d stages",
                         kPrefillShapes[shape].warpgroups ? "wgmma" : "mma", params.dim,
                         params.columns, NameOf(params.tiles.copy), params.stages);
}

}  // namespace kvfold::cuda
