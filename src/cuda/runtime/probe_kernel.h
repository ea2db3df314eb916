#ifndef SRC_CUDA_RUNTIME_PROBE_KERNEL_H_
#define SRC_CUDA_RUNTIME_PROBE_KERNEL_H_

namespace kvfold::cuda {

// An empty kernel, whose attributes tell which of the library's architectures the driver chose. Its
// largest block is kWarpgroupProbeThreads only in code that has wgmma.
inline constexpr int kWarpgroupProbeThreads = 128;

const void* ProbeKernelFunction();

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_RUNTIME_PROBE_KERNEL_H_
