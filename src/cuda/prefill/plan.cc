#include "src/cuda/prefill/plan.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "src/core/arithmetic.h"

namespace kvfold::cuda {
namespace {

// Up to here the decode kernel, which reads the keys again for every 16 columns, is the faster.
constexpr int kMaxDecodeColumns = 32;

constexpr int kLeastStages = 2;

// The cost model counts in stages of 64 keys. An item's queries and output take as long as this
// many,
constexpr int kItemStages = 4;
// and a segment should have this many.
constexpr int kSegmentStages = 2;
// What a stage takes besides the products of its warpgroups, as a share of one's.
constexpr double kStageOverhead = 0.4;

// `tiles_are_runs` says that the copy engine can move a tile. Its rows then stay as far apart as
// they were, so they must not all start in the same banks, nor the other side between them take
// much room.
PackedSide PlanPackedSide(const Cache& cache, const Side& side, const PrefillShape& shape,
                          bool tiles_are_runs, int rings_offset) {
  constexpr int kPieceBytes = 16;
  const uint8_t* last = side.Vector(cache.num_pages - 1, cache.kv_heads - 1, cache.page_size - 1);
  PackedSide packed = {
      .data = side.data,
      .page_stride = static_cast<uint64_t>(side.page_stride),
      .head_stride = static_cast<uint64_t>(side.head_stride),
      .token_stride = static_cast<uint64_t>(side.token_stride),
      .span_mask = 0,
      .bytes = side.layout.bytes,
      .in_lines = false,
      .last_rows = last + 1 - reinterpret_cast<uintptr_t>(last + side.layout.bytes) % kPieceBytes,
      .pitch = 0,
      .strip_bytes = 0,
      .rings_offset = rings_offset};
  const int rows = shape.SpanRows();
  if (tiles_are_runs && rows * side.token_stride % kPieceBytes == 0 &&
      side.token_stride % (2 * kPieceBytes) != 0 && side.token_stride <= 3 * side.layout.bytes) {
    const auto lead = static_cast<int>(reinterpret_cast<uintptr_t>(side.data) % kPieceBytes);
    packed.span_mask = rows - 1;
    packed.bytes = RoundUp(lead + (rows - 1) * static_cast<int>(side.token_stride) + packed.bytes,
                           kPieceBytes);
    packed.pitch = packed.bytes / rows;
  } else {
    int alignment = kPieceBytes;
    while (!side.IsAlignedTo(alignment)) alignment /= 2;
    packed.pitch = PitchOfPieces(packed.bytes, alignment);
    packed.in_lines = alignment == kPieceBytes && packed.bytes % kPieceBytes == 0 &&
                      cache.page_size % kTileTokens == 0 && packed.token_stride < 1U << 24;
  }
  packed.strip_bytes =
      RoundUp(shape.StripRows() * packed.pitch + Overreach(side.layout, shape.dim), kPieceBytes);
  return packed;
}

// Lays out the tables and rings. Paired blocks each have only those of their own side.
void PlanProducers(PrefillParams& params, const PrefillShape& shape, const Gpu& gpu) {
  const Cache& cache = params.call.cache;
  params.tiles = PlanTiles(cache, shape.dim, /*crew=*/1, gpu);
  const bool paired = shape.Blocks() > 1;
  if (paired) params.tiles.value.table_offset = 0;
  const int producers = params.producer_warps / kWarpgroupWarps * shape.Crew();
  params.period = producers / shape.StageStrips();
  params.stages_offset = 0;
  int end = params.tiles.table_bytes;
  for (int i = 0; i < 2; ++i) {
    const Side& side = i == 0 ? cache.key : cache.value;
    const int start = paired ? PairTableBytes(side.layout.family, side.layout.bits) : end;
    params.packed[i] =
        PlanPackedSide(cache, side, shape, paired && params.tiles.copy == CopyKind::kBulk, start);
    end = start + producers * kPackedStrips * params.packed[i].strip_bytes;
    params.stages_offset = std::max(params.stages_offset, RoundUp(end, kOctetStride));
  }
}

int LayOutSharedMemory(PrefillParams& params, const PrefillShape& shape) {
  const int columns = params.columns / shape.Blocks();
  params.queries_offset = params.stages_offset + params.stages * shape.StageBytes();
  params.control_offset = params.queries_offset + columns * shape.dim * 2;
  params.terms_offset = params.control_offset + kPrefillControlBytes;
  params.balances_offset = params.terms_offset + columns * 2 * 4;
  return params.balances_offset + 2 * BalanceBytes(params.call.cache, shape.dim);
}

// Wide items share the cost of expanding a stage. Narrow ones leave more warps to expand it, start
// and end sooner, and are split less.
int ChooseConsumerWarps(const PrefillParams& params, const PrefillShape& shape) {
  const AttendCall& call = params.call;
  // Lengths are on the device. Tokens that do not divide evenly suggest one chunk among decodes.
  const int even_share = call.tokens / call.batch;
  const bool all_alike = call.tokens % call.batch == 0 && even_share > params.max_decode_queries;
  const int queries = all_alike ? even_share : std::max(call.tokens - call.batch + 1, 1);
  const int keys = std::min(std::max(call.capacity - queries / 2, queries / 2), call.window);
  const double item_stages = CeilDiv(keys, shape.StageKeys()) + params.item_cost;
  const double heads = static_cast<double>(all_alike ? call.batch : 1) * call.cache.kv_heads;
  const auto time = [&](int warps) {
    const int items = CeilDiv(queries * params.group_size, shape.ItemColumns(warps));
    return (static_cast<double>(warps) / kWarpgroupWarps + kStageOverhead) *
           (heads * items * item_stages / params.ranges + 2 * params.item_cost);
  };
  int best = shape.MaxConsumerWarps();
  for (int warps = best; warps > 0; warps -= shape.ConsumerStep()) {
    if (time(warps) < time(best)) best = warps;
  }
  return best;
}

// Warps that do not consume produce, as far as there is room. Then comes the depth of the pipeline.
bool FillBlock(PrefillPlan& plan, int consumer_warps, const Gpu& gpu) {
  PrefillParams& params = plan.params;
  const PrefillShape& shape = kPrefillShapes[plan.shape];
  params.consumer_warps = consumer_warps;
  params.columns = shape.ItemColumns(consumer_warps);
  for (params.producer_warps = shape.Warps() - consumer_warps; params.producer_warps > 0;
       params.producer_warps -= kWarpgroupWarps) {
    PlanProducers(params, shape, gpu);
    // A wgmma block always has all its warps, as they trade registers.
    plan.launch.warps = shape.warpgroups ? shape.Warps() : consumer_warps + params.producer_warps;
    for (params.stages = kMaxPrefillStages; params.stages >= std::max(params.period, kLeastStages);
         --params.stages) {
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
  params.item_cost = kItemStages * 64 / shape->StageKeys();
  params.least_stages = kSegmentStages * 64 / shape->StageKeys();
  for (int warps = ChooseConsumerWarps(params, *shape); !FillBlock(plan, warps, gpu);) {
    warps -= shape->ConsumerStep();
    if (warps == 0) return std::nullopt;
  }
  plan.launch.shared_bytes = std::max(plan.launch.shared_bytes, gpu.ExclusiveSharedBytes());
  return plan;
}

std::string PrefillPlan::Name() const {
  return absl::StrFormat("prefill %s d%d n%d, %d+%d warps, %d stages",
                         kPrefillShapes[shape].warpgroups ? "wgmma" : "mma", params.dim,
                         params.columns, params.producer_warps, params.consumer_warps,
                         params.stages);
}

}  // namespace kvfold::cuda
