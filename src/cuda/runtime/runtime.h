// The CUDA runtime, with absl::Status.
#ifndef SRC_CUDA_RUNTIME_RUNTIME_H_
#define SRC_CUDA_RUNTIME_RUNTIME_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "src/core/calls.h"
#include "src/cuda/runtime/gpu.h"
#include "src/cuda/runtime/kernel.h"

namespace kvfold::cuda {

absl::Status ToStatus(cudaError_t error, const char* action);

// Makes a device current, and puts the caller's own back at the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  const absl::Status& status() const { return status_; }

 private:
  int previous_ = -1;  // -1 if there is nothing to put back.
  absl::Status status_;
};

// Asks the driver once per device.
absl::StatusOr<Gpu> FindGpu(const Execution& execution);

absl::Status Launch(KernelEntry& kernel, const void* params, const LaunchShape& grid,
                    const Execution& execution);

template <typename Params>
absl::Status Launch(Kernel<Params> kernel, const Params& params, const LaunchShape& grid,
                    const Execution& execution) {
  return Launch(*kernel.entry, &params, grid, execution);
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_RUNTIME_RUNTIME_H_
