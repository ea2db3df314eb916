// Checks a slot that nobody has checked yet.
#ifndef SRC_CUDA_STORE_SLOT_CUH_
#define SRC_CUDA_STORE_SLOT_CUH_

#include <cstdint>

#include "kvfold/health.h"
#include "src/core/calls.h"
#include "src/cuda/device/health.cuh"

namespace kvfold::cuda {

KVFOLD_DEVICE uint32_t SlotFaults(const Cache& cache, int64_t slot, int head) {
  if (slot < 0) return 0;  // oracle[negative-slot]: triton_turboquant_store.py:174-184
  return (slot >= cache.NumSlots() ? Health::kBadSlot : 0) | ScaleFaults(cache, head);
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_STORE_SLOT_CUH_
