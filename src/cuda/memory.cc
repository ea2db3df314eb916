// The back end's calls that only move bytes.
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "src/core/status_macros.h"
#include "src/cuda/backend.h"
#include "src/cuda/runtime/runtime.h"

namespace kvfold::cuda {
namespace {

absl::Status Synchronize() { return ToStatus(cudaDeviceSynchronize(), "work on the GPU failed"); }

}  // namespace

absl::StatusOr<std::string> DeviceName(int device) {
  Execution execution = {};
  execution.device = device;
  KVFOLD_RETURN_IF_ERROR(FindGpu(execution).status());
  cudaDeviceProp properties = {};
  KVFOLD_RETURN_IF_ERROR(
      ToStatus(cudaGetDeviceProperties(&properties, device), "device: cannot read the GPU's name"));
  return properties.name;
}

absl::StatusOr<std::byte*> AllocateZeroed(int device, int64_t bytes) {
  const DeviceScope scope(device);
  KVFOLD_RETURN_IF_ERROR(scope.status());
  void* memory = nullptr;
  const std::string action = absl::StrCat("cannot allocate ", bytes, " bytes on the GPU");
  absl::Status status = ToStatus(cudaMalloc(&memory, bytes), action.c_str());
  if (status.ok()) status = ToStatus(cudaMemset(memory, 0, bytes), action.c_str());
  if (status.ok()) status = Synchronize();
  if (status.ok()) return static_cast<std::byte*>(memory);
  cudaFree(memory);
  return status;
}

void Free(std::byte* memory) { cudaFree(memory); }

absl::Status Copy(int device, void* destination, const void* source, size_t bytes) {
  const DeviceScope scope(device);
  KVFOLD_RETURN_IF_ERROR(scope.status());
  // cudaMemcpy alone is not ordered with streams that do not block.
  KVFOLD_RETURN_IF_ERROR(Synchronize());
  KVFOLD_RETURN_IF_ERROR(ToStatus(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault),
                                  "cannot copy to or from the GPU"));
  return Synchronize();
}

absl::StatusOr<Health> ReadHealth(const Execution& execution) {
  const DeviceScope scope(execution.device);
  KVFOLD_RETURN_IF_ERROR(scope.status());
  auto* const stream = static_cast<cudaStream_t>(execution.stream);
  Health health;
  KVFOLD_RETURN_IF_ERROR(ToStatus(
      cudaMemcpyAsync(&health, execution.health, sizeof(health), cudaMemcpyDeviceToHost, stream),
      "health: cannot be read"));
  KVFOLD_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream), "work on the GPU failed"));
  return health;
}

}  // namespace kvfold::cuda
