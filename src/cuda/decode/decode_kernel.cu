// Attention for sequences with few queries: each slot is read once for all the query heads of its
// KV head, and goes from packed bytes to tensor cores. params.h describes how the work is shared.
#include <array>
#include <cstdint>
#include <utility>

#include "src/cuda/codecs/readers.cuh"
#include "src/cuda/codecs/tile_ring.cuh"
#include "src/cuda/decode/accumulator.cuh"
#include "src/cuda/decode/keys.cuh"
#include "src/cuda/decode/params.h"
#include "src/cuda/decode/schedule.cuh"
#include "src/cuda/decode/tail.cuh"
#include "src/cuda/decode/variants.h"
#include "src/cuda/device/health.cuh"
#include "src/cuda/softmax/logits.cuh"
#include "src/cuda/softmax/output.cuh"
#include "src/cuda/softmax/state.cuh"

namespace kvfold::cuda {
namespace {

// Where the vectors that this lane reads lie in a stage. Lane 4g + t reads the keys and the scales
// of rows g and g + 8, and the values of rows 2t, 2t + 1, 2t + 8 and 2t + 9.
struct TileRows {
  uint32_t keys[2];
  uint32_t scales[2];
  uint32_t values[4];
};

// Where a warp stands.
struct Post {
  int warp;
  int local_team;  // Within the block.
  int crew;        // Within the team.
  int seat;        // Within the crew.
  int range;
  int head;
};

KVFOLD_DEVICE Post FindPost(const DecodeParams& params) {
  const int warp = Warp();
  const int local_team = params.by_team_warps.Divide(warp);
  const int member = warp - local_team * params.team_warps;
  const int crew = params.by_crew.Divide(member);
  const int seat = member - crew * params.tiles.crew;
  const int team = static_cast<int>(blockIdx.x) * params.teams_per_block + local_team;
  const int range = params.by_head_groups.Divide(team);
  return {warp, local_team, crew,
          seat, range,      (team - range * params.head_groups) * params.tiles.crew + seat};
}

// One warp's part in its team.
template <int kDim, int kColumnTiles, int kKey, int kValue>
class TeamMember {
 public:
  static constexpr int kColumns = kColumnTiles * kTileColumns;

  KVFOLD_DEVICE TeamMember(const DecodeParams& params, uint32_t shared)
      : params_(params),
        call_(params.call),
        shared_(Uniform(shared)),
        post_(FindPost(params)),
        notes_(Uniform(shared + params.notes_offset + post_.warp * kNoteBytes)),
        keys_(call_.cache.key.layout, params.tiles.key, shared_),
        values_(call_.cache.value.layout, params.tiles.value, shared_),
        queries_(shared + params.queries_offset +
                 (post_.local_team * params.tiles.crew + post_.seat) * params.query_bytes),
        ring_(call_.cache, params.tiles, params.stages, RingOf(post_.warp - post_.seat),
              shared + params.barriers_offset +
                  (post_.warp - post_.seat) * params.stages * 2 * Barrier::kBytes,
              post_.seat) {}

  KVFOLD_DEVICE void Run() {
    if (post_.range >= params_.ranges) return;
    if (post_.crew == 0 && Lane() == 0) Record() = {};
    for (Schedule<kColumns> schedule(params_, post_.range); !schedule.Done();) {
      Attend(schedule);
      if (HasTail(Note().segment)) [[unlikely]]
        AttendToTail(Note().segment);
      SyncTeam();
      Finish(Note().segment);
      schedule = Note().schedule;
      if (schedule.Done()) return;
      FenceAsync();
      SyncTeam();
    }
  }

 private:
  static constexpr int kSpans = (kDim + kSpanDim - 1) / kSpanDim;
  using Sums = Accumulator<kDim, kColumnTiles>;

  struct Notes {
    Schedule<kColumns> schedule;
    Segment segment;
    TileWalk walk;
    Post post;
  };
  static_assert(sizeof(Notes) <= kNoteBytes);

  KVFOLD_DEVICE Notes& Note() const { return Shared<Notes>(notes_); }

  KVFOLD_DEVICE SplitItem& Record() const {
    return params_.split_items[post_.range * call_.cache.kv_heads + post_.head];
  }

  KVFOLD_DEVICE uint32_t RingOf(int warp) const {
    return shared_ + params_.rings_offset + warp * params_.ring_bytes;
  }

  // Only warps that prepare queries fill theirs, and a team's first crew always does.
  KVFOLD_DEVICE StagedBalance<kDim> BalanceOf(int warp) const {
    return StagedBalance<kDim>(shared_ + params_.balances_offset +
                               warp * BalanceBytes(call_.cache, kDim));
  }

  KVFOLD_DEVICE void SyncTeam() const {
    if (params_.team_warps == 1) {
      __syncwarp();
    } else {
      SyncWarps(1 + post_.local_team, params_.team_warps);
    }
  }

  // Leaves this warp's partial result in its ring.
  KVFOLD_DEVICE void Attend(Schedule<kColumns>& schedule) {
    const Segment segment = schedule.Next(params_, post_.head);
    const TileWalk walk = {
        .pages = call_.page_table + segment.columns.sequence * call_.page_table_stride,
        .first_head = post_.head - post_.seat,
        .keys = segment.keys,
        .first = Uniform(segment.first_token + post_.crew * kTileTokens),
        .step = params_.team_crews * kTileTokens,
        .end = Uniform(segment.end_token)};
    queries_.Write(params_, segment.columns, keys_.source(), post_.crew, BalanceOf(post_.warp),
                   [&] { ring_.Start(walk); });
    if (Lane() == 0) {
      Note() = {schedule, segment, walk, post_};
      if (post_.crew == 0 && segment.item_start < segment.start) Record() = schedule.Split(segment);
    }
    SyncTeam();

    Sums sums;
    const TileWalk& noted_walk = Note().walk;
    for (int token = walk.first; token < Uniform(noted_walk.end);) {
      // Every query sees these keys, so tiles within them need no mask. The first tile is masked
      // all the same, which keeps its logits above -inf.
      const Sequence& noted = Note().segment.sequence;
      const KeyRange common = call_.VisibleKeys(noted.length - 1, noted.Position(0), noted.cached);
      const bool inside = token >= common.begin && token + kTileTokens <= common.end;
      const bool rows_stay = inside && !params_.tiles.rows_wander;
      const int stop =
          Uniform(rows_stay ? min(noted_walk.end, common.end - kTileTokens + 1) : token + 1);
      const bool plain = inside && call_.softcap == 0 && call_.alibi == nullptr;
      const int special_until = Uniform(!plain ? stop : noted_walk.first + 1);
      const TileRows rows = Locate(noted_walk.keys.begin - token, noted_walk.keys.end - 1 - token);
#pragma unroll 1
      do {
        AttendTile(ring_.Acquire(), rows, sums, [&](typename Sums::PerKey& logits) {
          if (token < special_until) [[unlikely]]
            ApplyOptions(token, !inside || token == noted_walk.first, logits);
        });
        ring_.Release(noted_walk, token);
        token += walk.step;
      } while (token < stop);
    }

    post_ = Note().post;
    // This also waits until the rest of the crew has stopped reading the ring.
    const bool bad_page =
        params_.tiles.crew > 1
            ? SyncWarpsAny(1 + post_.local_team, params_.team_warps, ring_.MetBadPage())
            : Any(ring_.MetBadPage());
    const uint32_t faults = (bad_page ? Health::kBadPage : 0) |
                            ScaleFaults(call_.cache, post_.head) |
                            (queries_.HasBadBalance() ? Health::kBadScale : 0);
    // Through a shuffle, or the compiler would keep its address in registers over the tile loop.
    auto* health = BitCast<Health*>(Uniform(BitCast<uint64_t>(params_.health)));
    if (Lane() == 0) ReportFaults(health, faults);
    sums.Write(RingOf(post_.warp), Note().segment.columns.count, values_.source(),
               (faults | Note().segment.sequence.faults) != 0);
  }

  static KVFOLD_DEVICE bool HasTail(const Segment& segment) {
    return Uniform(segment.end_tail_tile - segment.first_tail_tile) > 0;
  }

  KVFOLD_DEVICE void AttendToTail(const Segment& segment) const {
    const uint32_t partial = RingOf(post_.warp);
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < segment.columns.count * kSpans; ++i) {
      float* row = &Shared<float>(partial) + PartialFloats(i / kSpans, kDim);
      SoftmaxState state = SoftmaxState::Read(row, kDim, i % kSpans);
      LeaveValueCodec(state);
      __syncwarp();
      state.Write(row, kDim, i % kSpans);
      __syncwarp();
    }
    TailReader<kDim, kColumnTiles>(params_, segment, queries_,
                                   BalanceOf(post_.warp - post_.crew * params_.tiles.crew), partial)
        .Run(post_.crew);
  }

  // Rows outside [first, last] may hold anything, NaN too, so their nearest neighbour stands in.
  KVFOLD_DEVICE TileRows Locate(int first, int last) const {
    const auto key = [&](int row) { return ring_.Offset(0, min(max(row, first), last)); };
    const auto value = [&](int row) { return ring_.Offset(1, min(max(row, first), last)); };
    const int g = LaneRow();
    const int t = LaneInRow();
    return {{key(g), key(g + 8)},
            {value(g), value(g + 8)},
            {value(2 * t), value(2 * t + 1), value(2 * t + 8), value(2 * t + 9)}};
  }

  template <typename Adjust>
  KVFOLD_DEVICE void AttendTile(uint32_t stage, const TileRows& rows, Sums& sums,
                                Adjust adjust) const {
    // With every reader's offsets hoisted out of the loop, registers would run out.
    const auto at = [&](uint32_t row) {
      return kKey == kAnyCodec ? Place{0, stage + row} : Place{stage, row};
    };
    const Place keys[2] = {at(rows.keys[0]), at(rows.keys[1])};
    const Place scaled[2] = {at(rows.scales[0]), at(rows.scales[1])};
    const Place values[4] = {at(rows.values[0]), at(rows.values[1]), at(rows.values[2]),
                             at(rows.values[3])};
    typename Sums::PerKey logits;
    keys_.With(
        [&](auto reader) { DotKeys<decltype(reader)>(keys_.source(), keys, queries_, logits); });
    const ValueScales scales = ReadValueScales(values_.source(), scaled);
#pragma unroll
    for (int i = 0; i < 4 * kColumnTiles; ++i) {
      // Unfused, so that a huge logit equals the reference that is made from it.
      const float2 factors = queries_.Factors(i / 4);
      logits[i / 4][i % 4] = __fmul_rn(logits[i / 4][i % 4], i % 2 == 0 ? factors.x : factors.y);
    }
    adjust(logits);
    sums.Weigh(logits, scales, values_.source().family == Family::kMinmax);
    values_.With([&](auto reader) {
      sums.template AddValues<decltype(reader)>(values_.source(), values, scaled, scales, logits);
    });
  }

  // oracle[attend-score-order]: triton_unified_attention.py:536-554
  KVFOLD_DEVICE void ApplyOptions(int token, bool masked, typename Sums::PerKey& logits) const {
    const Segment& segment = Note().segment;
    if (call_.softcap > 0) {
#pragma unroll
      for (int i = 0; i < 4 * kColumnTiles; ++i)
        logits[i / 4][i % 4] =
            Softcap(call_, logits[i / 4][i % 4],
                    queries_.Shift(i / 4 * kTileColumns + 2 * LaneInRow() + i % 2));
    }
    if (!masked && call_.alibi == nullptr) return;
#pragma unroll
    for (int i = 0; i < 2 * kColumnTiles; ++i) {
      const ColumnOwner owner =
          OwnerOf(params_, segment.columns, i / 2 * kTileColumns + 2 * LaneInRow() + i % 2);
      const int query = segment.sequence.Position(owner.query);
      const float slope = AlibiSlope(call_, owner.query_head);
      const int key = token + LaneRow();
      const KeyRange visible = VisibleFrom(call_, query, segment.keys, key);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float& logit = logits[i / 2][2 * row + i % 2];
        logit = Mask(
            Saturate(Alibi(logit, slope, static_cast<float>(key + 8 * row - query)), kLogitLimit),
            8 * row, visible);
      }
    }
  }

  // Undoes what was kept out of the tile loop: a rotation, an FP8 scale or bf16's headroom.
  KVFOLD_DEVICE void LeaveValueCodec(SoftmaxState& state) const {
    const Family family = values_.source().family;
    if (family == Family::kBf16) {
      state.reference += kValueHeadroom;
      state.weights *= kHeadroomFactor;
    }
    if (family != Family::kTurbo && !IsFp8(family)) return;
    if (family == Family::kTurbo) Rotate(state.values, family, kLanes, Direction::kOutOfCodec);
    state.ScaleValues(family == Family::kTurbo ? rsqrtf(kTurboBlockDim)
                                               : call_.cache.value.Scale(post_.head));
  }

  // Sums the team's partial results, into the output if they make up the whole item.
  KVFOLD_DEVICE void Finish(const Segment& segment) const {
    const bool has_tail = HasTail(segment);
#pragma unroll 1
    for (int i = post_.crew; i < segment.columns.count * kSpans; i += params_.team_crews) {
      const int column = i / kSpans;
      const int span = i % kSpans;
      const auto row_of_crew = [&](int crew) {
        return &Shared<float>(RingOf(post_.warp + (crew - post_.crew) * params_.tiles.crew)) +
               PartialFloats(column, kDim);
      };
      SoftmaxState state = params_.team_crews <= 2
                               ? Gather<2>(row_of_crew, params_.team_crews, kDim, span)
                               : Gather<16>(row_of_crew, params_.team_crews, kDim, span);
      if (has_tail) {
        state.ScaleValues(1);  // Each crew has left the codec, but their sum may overflow.
      } else {
        LeaveValueCodec(state);
      }
      state.reference += LateShift(call_, queries_.Shift(column));
      if (segment.item_start == segment.start && segment.item_end == segment.end) {
        WriteOutput(params_, state, segment.columns, column, span);
      } else {
        float* partial =
            params_.PartialOf(post_.head, post_.range, segment.item_start == segment.start);
        state.Write(partial + PartialFloats(column, kDim), kDim, span);
      }
    }
  }

  const DecodeParams& params_;
  const AttendCall& call_;
  uint32_t shared_;
  Post post_;
  uint32_t notes_;
  SideReader<Sides::kKeys, kKey, kDim> keys_;
  SideReader<Sides::kValues, kValue, kDim> values_;
  TeamQueries<kDim, kColumnTiles> queries_;
  TileRing ring_;
};

template <int kDim, int kColumnTiles, int kKey, int kValue>
constexpr int kMaxThreads = Variant{kDim, kColumnTiles, kKey, kValue}.MaxWarps(kArch) * kLanes;

template <int kDim, int kColumnTiles, int kKey, int kValue>
__global__ __launch_bounds__((kMaxThreads<kDim, kColumnTiles, kKey, kValue>),
                             1) void DecodeKernel(const __grid_constant__ DecodeParams params) {
  extern __shared__ uint4 shared_memory[];  // NOLINT(bugprone-dynamic-static-initializers)
  const uint32_t shared = SharedAddress(shared_memory);
  FillPairTables(shared, params.call.cache, params.tiles.value.table_offset);
  TeamMember<kDim, kColumnTiles, kKey, kValue> member(params, shared);
  __syncthreads();
  AwaitPreviousKernel();
  member.Run();
}

template <size_t kIndex>
Kernel<DecodeParams> KernelAt() {
  constexpr Variant kVariant = kVariants[kIndex];
  return KernelOf<DecodeParams, DecodeKernel<kVariant.dim, kVariant.column_tiles, kVariant.key,
                                             kVariant.value>>();
}

template <size_t... kIndex>
Kernel<DecodeParams> KernelOfVariant(int variant, std::index_sequence<kIndex...> /*all*/) {
  constexpr std::array kGetters = {&KernelAt<kIndex>...};
  return kGetters[variant]();
}

}  // namespace

Kernel<DecodeParams> GetDecodeKernel(int variant) {
  return KernelOfVariant(variant, std::make_index_sequence<kVariants.size()>());
}

}  // namespace kvfold::cuda
