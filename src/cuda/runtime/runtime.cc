#include "src/cuda/runtime/runtime.h"

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "src/core/status_macros.h"
#include "src/cuda/runtime/probe_kernel.h"

namespace kvfold::cuda {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kMaxDevices = 64;  // The bits of KernelEntry::prepared_devices.

absl::StatusOr<Gpu> QueryGpu(int device) {
  const DeviceScope scope(device);
  KVFOLD_RETURN_IF_ERROR(scope.status());
  cudaFuncAttributes code = {};
  KVFOLD_RETURN_IF_ERROR(
      ToStatus(cudaFuncGetAttributes(&code, ProbeKernelFunction()),
               "device: cannot load kvfold's kernels, which need sm_80 or later"));
  Gpu gpu = {};
  gpu.code_arch = code.ptxVersion;
  gpu.code_has_warpgroups = code.maxThreadsPerBlock == kWarpgroupProbeThreads;
  constexpr const char* kAction = "device: cannot read the GPU's attributes";
  KVFOLD_RETURN_IF_ERROR(
      ToStatus(cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, device),
               kAction));
  KVFOLD_RETURN_IF_ERROR(ToStatus(
      cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
      kAction));
  return gpu;
}

}  // namespace

absl::Status ToStatus(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // It is reported here, so a later call must not find it again.
  if (error == cudaErrorInsufficientDriver) {
    return absl::UnavailableError("device: no NVIDIA driver for CUDA 13 (580 or later) was found");
  }
  const bool unavailable = error == cudaErrorNoDevice || error == cudaErrorInvalidDevice ||
                           error == cudaErrorNoKernelImageForDevice;
  const absl::StatusCode code = error == cudaErrorMemoryAllocation
                                    ? absl::StatusCode::kResourceExhausted
                                : unavailable ? absl::StatusCode::kUnavailable
                                              : absl::StatusCode::kInternal;
  return {code, absl::StrCat(action, ": ", cudaGetErrorString(error))};
}

DeviceScope::DeviceScope(int device) {
  int current = 0;
  status_ = ToStatus(cudaGetDevice(&current), "device: CUDA is not available");
  if (!status_.ok() || current == device) return;
  status_ = ToStatus(cudaSetDevice(device), "device: cannot select the GPU");
  if (status_.ok()) previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

absl::StatusOr<Gpu> FindGpu(const Execution& execution) {
  struct Known {
    std::atomic<bool> ready = false;
    Gpu gpu = {};
  };
  static std::array<Known, kMaxDevices> known_gpus;
  static std::mutex first_use;
  if (execution.device < 0 || execution.device >= kMaxDevices) {
    return absl::InvalidArgumentError(absl::StrCat("device: is cuda:", execution.device,
                                                   ", but must be from 0 to ", kMaxDevices - 1));
  }
  Known& known = known_gpus[execution.device];
  if (!known.ready) {
    const std::scoped_lock lock(first_use);
    if (!known.ready) {
      KVFOLD_ASSIGN_OR_RETURN(known.gpu, QueryGpu(execution.device));
      known.ready = true;
    }
  }
  Gpu gpu = known.gpu;
  gpu.portable = execution.portable;
  return gpu;
}

absl::Status Launch(KernelEntry& kernel, const void* params, const LaunchShape& grid,
                    const Execution& execution) {
  KVFOLD_ASSIGN_OR_RETURN(const Gpu gpu, FindGpu(execution));
  const DeviceScope scope(execution.device);
  KVFOLD_RETURN_IF_ERROR(scope.status());

  const uint64_t device_bit = uint64_t{1} << execution.device;
  if (grid.shared_bytes > 0 && (kernel.prepared_devices & device_bit) == 0) {
    KVFOLD_RETURN_IF_ERROR(
        ToStatus(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      gpu.shared_bytes),
                 "cannot give a kernel its shared memory"));
    kernel.prepared_devices |= device_bit;
  }

  // Every kernel calls AwaitPreviousKernel, so each may be launched early.
  std::array<cudaLaunchAttribute, 2> attributes = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  const unsigned sm90_attributes = grid.cluster_blocks > 1 ? 2 : 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3(grid.blocks, grid.block_rows),
                                     .blockDim = dim3(grid.warps * kWarpThreads),
                                     .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                     .stream = static_cast<cudaStream_t>(execution.stream),
                                     .attrs = attributes.data(),
                                     .numAttrs = gpu.HasSm90Features() ? sm90_attributes : 0};
  void* argument = const_cast<void*>(params);
  return ToStatus(cudaLaunchKernelExC(&config, kernel.function, &argument),
                  "cannot launch a kernel");
}

}  // namespace kvfold::cuda
