// Attention for sequences with many queries, which is bound by arithmetic. Producer warps decode
// packed tiles into shared memory while consumer warps keep the tensor cores busy, so no decoded
// copy of the cache ever exists in global memory.
//
// It always follows the decode kernel, which has waited for the caller's work. So it reads its
// inputs at once, and waits only before it writes the workspace, which the two share.
#include <array>
#include <cstdint>
#include <utility>

#include "src/cuda/codecs/readers.cuh"
#include "src/cuda/device/wgmma.cuh"
#include "src/cuda/prefill/consumer.cuh"
#include "src/cuda/prefill/params.h"
#include "src/cuda/prefill/producer.cuh"
#include "src/cuda/prefill/schedule.cuh"

namespace kvfold::cuda {
namespace {

template <PrefillShape kShape>
class Block {
 public:
  KVFOLD_DEVICE Block(const PrefillParams& params, uint32_t shared)
      : params_(params), shared_(shared) {}

  KVFOLD_DEVICE void Run() const {
    AllowNextKernel();
    // Schedulers favour later warps, and the producers have no time to lose.
    const int warp = Warp();
    const int producer = warp + params_.producer_warps - static_cast<int>(blockDim.x / kLanes);
    const Cache& cache = params_.call.cache;
    if constexpr (kShape.Blocks() > 1) {
      FillPairTable(shared_, (RankOf<kShape>() == 0 ? cache.key : cache.value).layout);
    } else {
      FillPairTables(shared_, cache, params_.tiles.value.table_offset);
    }
    if (warp == 0) InitBarriers();
    if (producer == 0) {
      const Schedule schedule(params_, RangeOf<kShape>());
      if (Lane() == 0) {
        Notes().schedule = schedule;
        Notes().record = {};
      }
    }
    SyncBlocks();
    if (producer >= 0) {
      if constexpr (kShape.warpgroups) ReleaseRegistersDownTo<ProducerRegisters(kShape.dim)>();
      Produce(producer);
      if (producer == 0) WriteRecord();
    } else {
      if constexpr (kShape.warpgroups) ClaimRegistersUpTo<ConsumerRegisters(kShape.dim)>();
      if (warp < params_.consumer_warps) Consume(warp);
    }
    // Neither may leave while the other can still reach into it.
    if constexpr (kShape.Blocks() > 1) SyncCluster();
  }

 private:
  using Schedule = PrefillSchedule<kShape.StageKeys()>;

  struct Control {
    uint64_t stage_barriers[StageRing<kShape>::kBarrierBytes / 8];
    uint64_t packed_barriers[kMaxProducerWarps][kPackedStrips];
    Schedule schedule;
    SplitItem record;
    // A ring, so that warps start the next segment while slower ones finish the current one.
    PrefillSegment segments[2];
    uint64_t segment_written[2];
    uint64_t segment_done[2];
  };
  static_assert(sizeof(Control) <= kPrefillControlBytes);

  KVFOLD_DEVICE Control& Notes() const { return Shared<Control>(shared_ + params_.control_offset); }
  KVFOLD_DEVICE Barrier Written(uint32_t turn) const {
    return {SharedAddress(&Notes().segment_written[turn % 2])};
  }
  KVFOLD_DEVICE Barrier Done(uint32_t turn) const {
    return {SharedAddress(&Notes().segment_done[turn % 2])};
  }

  KVFOLD_DEVICE void InitBarriers() const {
    if (Lane() == 0) StageRing<kShape>(params_, shared_).InitBarriers();
    if (Lane() < kMaxProducerWarps * kPackedStrips) {
      Barrier{SharedAddress(Notes().packed_barriers) + Lane() * Barrier::kBytes}.Init(
          kShape.StripRows() / kShape.SpanRows());
    }
    if (Lane() < 2) {
      Written(Lane()).Init(kLanes);
      Done(Lane()).Init((params_.producer_warps + params_.consumer_warps) * kLanes);
    }
  }

  static KVFOLD_DEVICE void SyncBlocks() {
    if constexpr (kShape.Blocks() > 1) {
      SyncCluster();
    } else {
      __syncthreads();
    }
  }

  KVFOLD_DEVICE void WriteRecord() const {
    AwaitPreviousKernel();
    if (Lane() == 0 && RankOf<kShape>() == 0)
      params_.split_items[RangeOf<kShape>()] = Notes().record;
  }

  // Null when the block's range is done.
  KVFOLD_DEVICE const PrefillSegment* AwaitSegment(uint32_t turn) const {
    Written(turn).Wait(turn / 2 % 2);
    const PrefillSegment& segment = Notes().segments[turn % 2];
    return Uniform(segment.columns.count) > 0 ? &segment : nullptr;
  }

  // The consumers are still some stages from the end of the segment before. Paired blocks share L2.
  KVFOLD_DEVICE void PrefetchQueries(const Columns& columns) const {
    const ConstRows& queries = params_.call.queries;
#pragma unroll 1
    for (int i = RankOf<kShape>() * kLanes + Lane(); i < columns.count;
         i += kShape.Blocks() * kLanes) {
      const ColumnOwner owner = OwnerOf(params_, columns, i);
      PrefetchRow(queries.Row(owner.token, owner.query_head),
                  RowBytes(queries.dtype, params_.call.cache.head_dim));
    }
  }

  KVFOLD_DEVICE void StageBalance(uint32_t place) const {
    using Staged = StagedBalance<kShape.dim>;
    const Cache& cache = params_.call.cache;
    PrefillSegment& segment = Notes().segments[place];
    const uint32_t address =
        shared_ + params_.balances_offset + place * BalanceBytes(cache, kShape.dim);
    const bool valid = Staged(address).Write(Staged::Load(cache, segment.columns.kv_head));
    if (Lane() != 0) return;
    segment.balance = address;
    if (valid) return;
    segment.sequence.faults |= Health::kBadScale;
    ReportFaults(params_.health, Health::kBadScale);
  }

  KVFOLD_DEVICE void WriteSegment(uint32_t turn) const {
    Schedule schedule = Notes().schedule;
    SplitItem record = {};
    const PrefillSegment next = schedule.Next(params_, record);
    Done(turn).Wait((turn / 2 + 1) % 2);
    __syncwarp();
    if (Lane() == 0) {
      Notes().schedule = schedule;
      Notes().segments[turn % 2] = next;
      if (turn == 0) Notes().record = record;
    }
    __syncwarp();
    if (next.columns.count > 0 && params_.call.cache.balance.IsPresent()) StageBalance(turn % 2);
    Written(turn).Arrive();
    if (turn > 0) PrefetchQueries(next.columns);
  }

  KVFOLD_DEVICE void Produce(int warp) const {
    Producer<kShape> producer(params_, shared_, SharedAddress(Notes().packed_barriers[warp]), warp);
    for (uint32_t turn = 0;; Done(turn++).Arrive()) {
      if (warp == 0) WriteSegment(turn);
      const PrefillSegment* segment = AwaitSegment(turn);
      if (segment == nullptr) return;
      producer.FromCache(*segment);
      producer.FromTail(*segment);
    }
  }

  KVFOLD_DEVICE void Consume(int warp) const {
    StageRing<kShape> stages(params_, shared_);
    for (uint32_t turn = 0; const PrefillSegment* segment = AwaitSegment(turn);
         Done(turn++).Arrive()) {
      Consumer<kShape>(params_, *segment, shared_, warp).Run(stages);
    }
  }

  const PrefillParams& params_;
  uint32_t shared_;
};

template <PrefillShape kShape>
KVFOLD_DEVICE void RunBlock(const PrefillParams& params) {
  extern __shared__ uint4 shared_memory[];  // NOLINT(bugprone-dynamic-static-initializers)
  Block<kShape>(params, Uniform(SharedAddress(shared_memory))).Run();
}

template <int kDim, int kThreads>
__global__ __launch_bounds__(kThreads,
                             1) void PrefillKernel(const __grid_constant__ PrefillParams params) {
  RunBlock<PrefillShape{kDim, false}>(params);
}

// Empty but on sm_90a, the only place where the planner picks it.
template <int kDim, int kThreads>
__global__ __launch_bounds__(kThreads, 1) void WarpgroupPrefillKernel(
    const __grid_constant__ PrefillParams params) {
  if constexpr (kHasWarpgroups) RunBlock<PrefillShape{kDim, true}>(params);
}

template <size_t kIndex>
Kernel<PrefillParams> KernelAt() {
  constexpr PrefillShape kShape = kPrefillShapes[kIndex];
  constexpr int kThreads = kShape.Warps() * kLanes;
  if constexpr (kShape.warpgroups) {
    return KernelOf<PrefillParams, WarpgroupPrefillKernel<kShape.dim, kThreads>>();
  } else {
    return KernelOf<PrefillParams, PrefillKernel<kShape.dim, kThreads>>();
  }
}

template <size_t... kIndex>
Kernel<PrefillParams> KernelOfShape(int shape, std::index_sequence<kIndex...> /*all*/) {
  constexpr std::array kGetters = {&KernelAt<kIndex>...};
  return kGetters[shape]();
}

}  // namespace

Kernel<PrefillParams> GetPrefillKernel(int shape) {
  return KernelOfShape(shape, std::make_index_sequence<kPrefillShapes.size()>());
}

}  // namespace kvfold::cuda
