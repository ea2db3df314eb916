// Reports to the caller's Health, if there is one.
#ifndef SRC_CUDA_DEVICE_HEALTH_CUH_
#define SRC_CUDA_DEVICE_HEALTH_CUH_

#include <cstdint>

#include "kvfold/health.h"
#include "src/core/calls.h"
#include "src/cuda/device/math.cuh"

namespace kvfold::cuda {

KVFOLD_DEVICE void ReportFaults(Health* health, uint64_t faults) {
  if (health == nullptr || faults == 0) return;
  asm volatile("red.global.or.b64 [%0], %1;" ::"l"(&health->faults), "l"(faults) : "memory");
}

KVFOLD_DEVICE uint32_t ScaleFaults(const Cache& cache, int head) {
  const bool valid = IsValidScale(cache.key.Scale(head)) && IsValidScale(cache.value.Scale(head));
  return valid ? 0 : Health::kBadScale;
}

KVFOLD_DEVICE void CountSaturatedVector(Health* health) {
  if (health == nullptr) return;
  asm volatile("red.global.add.u64 [%0], 1;" ::"l"(&health->saturated_vectors) : "memory");
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_HEALTH_CUH_
