// A pair of blocks that reach into each other's shared memory, from sm_90 on.
#ifndef SRC_CUDA_DEVICE_CLUSTER_CUH_
#define SRC_CUDA_DEVICE_CLUSTER_CUH_

#include <cstdint>

#include "src/cuda/device/async.cuh"

namespace kvfold::cuda {

// An address of this block's shared memory, as the same place in the block of that rank.
KVFOLD_DEVICE uint32_t InBlock(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

KVFOLD_DEVICE void ArriveInBlock(Barrier barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(InBlock(barrier.address, rank))
               : "memory");
}

// Arrives there, and holds the phase open until CopyToBlock has brought this many bytes.
KVFOLD_DEVICE void ArriveInBlockExpecting(Barrier barrier, int rank, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                   InBlock(barrier.address, rank)),
               "r"(bytes)
               : "memory");
}

KVFOLD_DEVICE void CopyToBlock(uint32_t address, int bytes, Barrier barrier, int rank) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(InBlock(address, rank)),
      "r"(address), "r"(bytes), "r"(InBlock(barrier.address, rank))
      : "memory");
}

KVFOLD_DEVICE void SyncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_CLUSTER_CUH_
