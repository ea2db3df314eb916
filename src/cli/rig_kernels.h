// Kernels that only move or make bytes. Regions are 16-byte aligned, and are rounded up to that.
#ifndef SRC_CLI_RIG_KERNELS_H_
#define SRC_CLI_RIG_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstdint>

namespace kvfold::cli {

cudaError_t LaunchRead(const void* source, int64_t bytes, cudaStream_t stream);
cudaError_t LaunchCopy(void* destination, const void* source, int64_t bytes, cudaStream_t stream);
cudaError_t LaunchNoise(uint16_t* elements, int64_t count, uint64_t first_index,
                        cudaStream_t stream);

}  // namespace kvfold::cli

#endif  // SRC_CLI_RIG_KERNELS_H_
