#include <cstdint>

#include "tests/backend/late_writer.h"

namespace kvfold::test {
namespace {

constexpr int kThreads = 64;
constexpr int64_t kDelayCycles = 200000;

__global__ void LateCopyKernel(uint8_t* to, const uint8_t* from, size_t bytes) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  for (const int64_t start = clock64(); clock64() - start < kDelayCycles;) {
  }
  for (size_t i = threadIdx.x; i < bytes; i += kThreads) to[i] = from[i];
}

}  // namespace

cudaError_t LaunchLateCopy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  LateCopyKernel<<<1, kThreads, 0, stream>>>(static_cast<uint8_t*>(to),
                                             static_cast<const uint8_t*>(from), bytes);
  return cudaGetLastError();
}

}  // namespace kvfold::test
