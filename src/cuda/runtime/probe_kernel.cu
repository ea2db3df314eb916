#include "src/cuda/device/wgmma.cuh"
#include "src/cuda/runtime/probe_kernel.h"

namespace kvfold::cuda {
namespace {

__global__ __launch_bounds__(kHasWarpgroups ? kWarpgroupProbeThreads : 32) void ProbeKernel() {}

}  // namespace

const void* ProbeKernelFunction() { return reinterpret_cast<const void*>(ProbeKernel); }

}  // namespace kvfold::cuda
