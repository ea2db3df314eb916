#include "src/cuda/runtime/probe_kernel.h"

namespace kvfold::cuda {
namespace {

__global__ void ProbeKernel() {}

}  // namespace

const void* ProbeKernelFunction() { return reinterpret_cast<const void*>(ProbeKernel); }

}  // namespace kvfold::cuda
