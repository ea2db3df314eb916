// Attention for sequences with many queries, which is bound by arithmetic. Producer warps decode
// packed tiles into shared memory while consumer warps keep the tensor cores busy, so no decoded
// copy of the cache ever exists in global memory.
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
    const Cache& cache = params_.call.cache;
    if constexpr (kShape.Blocks() > 1) {
      FillPairTable(shared_, (RankOf<kShape>() == 0 ? cache.key : cache.value).layout);
    } else {
      FillPairTables(shared_, cache, params_.tiles.value.table_offset);
    }
    if (threadIdx.x == 0) StageRing<kShape>(params_, shared_).InitBarriers();
    AwaitPreviousKernel();
    const int warp = Warp();
    if (warp == 0) {
      const Schedule schedule(params_, RangeOf<kShape>());
      if (Lane() == 0) {
        Notes().schedule = schedule;
        if (SplitItem* record = Record()) *record = {};
      }
    }
    SyncBlocks();
    if (warp < kProducerWarps) {
      if constexpr (kShape.warpgroups) ReleaseRegistersDownTo<ProducerRegisters(kShape.dim)>();
      Produce(warp);
    } else {
      if constexpr (kShape.warpgroups) ClaimRegistersUpTo<ConsumerRegisters(kShape.dim)>();
      if (warp - kProducerWarps < params_.consumer_warps) Consume(warp - kProducerWarps);
    }
    SyncBlocks();  // Neither may leave while the other can still reach into it.
  }

 private:
  using Schedule = PrefillSchedule<kShape.StageKeys()>;
  static constexpr int kSegmentBarrier = 4;  // After those of the consumers' warpgroups.

  struct Control {
    uint64_t stage_barriers[StageRing<kShape>::kBarrierBytes / 8];
    Schedule schedule;
    // The next is written while slower warps still read the current one.
    PrefillSegment segments[2];
  };
  static_assert(sizeof(Control) <= kPrefillControlBytes);

  KVFOLD_DEVICE Control& Notes() const { return Shared<Control>(shared_ + params_.control_offset); }

  static KVFOLD_DEVICE void SyncBlocks() {
    if constexpr (kShape.Blocks() > 1) {
      SyncCluster();
    } else {
      __syncthreads();
    }
  }

  // Null but for the one thread of a range that writes it.
  KVFOLD_DEVICE SplitItem* Record() const {
    return threadIdx.x == 0 && RankOf<kShape>() == 0 ? params_.split_items + RangeOf<kShape>()
                                                     : nullptr;
  }

  // Null when the block's range is done.
  KVFOLD_DEVICE const PrefillSegment* AwaitSegment(int turn) const {
    SyncWarps(kSegmentBarrier, kProducerWarps + params_.consumer_warps);
    const PrefillSegment& segment = Notes().segments[turn];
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

  KVFOLD_DEVICE void StageBalance(int turn) const {
    using Staged = StagedBalance<kShape.dim>;
    const Cache& cache = params_.call.cache;
    PrefillSegment& segment = Notes().segments[turn];
    const uint32_t address =
        shared_ + params_.balances_offset + turn * BalanceBytes(cache, kShape.dim);
    const bool valid = Staged(address).Write(Staged::Load(cache, segment.columns.kv_head));
    if (Lane() != 0) return;
    segment.balance = address;
    if (valid) return;
    segment.sequence.faults |= Health::kBadScale;
    ReportFaults(params_.health, Health::kBadScale);
  }

  KVFOLD_DEVICE void Produce(int warp) const {
    Producer<kShape> producer(params_, shared_, warp);
    for (int turn = 0;; turn ^= 1) {
      if (warp == 0) {
        Schedule schedule = Notes().schedule;
        const PrefillSegment next = schedule.Next(params_, Record());
        __syncwarp();
        if (Lane() == 0) {
          Notes().schedule = schedule;
          Notes().segments[turn] = next;
        }
        PrefetchQueries(next.columns);
        __syncwarp();
        if (next.columns.count > 0 && params_.call.cache.balance.IsPresent()) StageBalance(turn);
      }
      const PrefillSegment* segment = AwaitSegment(turn);
      if (segment == nullptr) return;
      producer.FromCache(*segment);
      producer.FromTail(*segment);
    }
  }

  KVFOLD_DEVICE void Consume(int warp) const {
    StageRing<kShape> stages(params_, shared_);
    for (int turn = 0; const PrefillSegment* segment = AwaitSegment(turn); turn ^= 1) {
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
  constexpr int kThreads = (kProducerWarps + kShape.MaxConsumerWarps()) * kLanes;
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
