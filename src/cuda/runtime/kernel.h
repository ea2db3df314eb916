// How CUDA sources hand their kernels to host code.
#ifndef SRC_CUDA_RUNTIME_KERNEL_H_
#define SRC_CUDA_RUNTIME_KERNEL_H_

#include <atomic>
#include <cstdint>

namespace kvfold::cuda {

struct LaunchShape {
  int blocks;
  int warps;
  int shared_bytes = 0;
  int cluster_blocks = 1;
  int block_rows = 1;  // The grid's y.
};

struct KernelEntry {
  const void* function;
  // A bit for each device on which its limit of shared memory has been raised.
  std::atomic<uint64_t> prepared_devices = 0;
};

// A kernel whose only argument is a Params.
template <typename Params>
struct Kernel {
  KernelEntry* entry;
};

template <typename Params, void (*kFunction)(Params)>
Kernel<Params> KernelOf() {
  static KernelEntry entry{reinterpret_cast<const void*>(kFunction)};
  return {&entry};
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_RUNTIME_KERNEL_H_
