// Prints the GPU that tests will use as JSON, or fails with the reason that there is none.

#include <cuda_runtime_api.h>

#include <cstdio>

int main() {
  cudaDeviceProp device{};
  int driver = 0;
  cudaError_t error = cudaGetDeviceProperties(&device, 0);
  if (error == cudaSuccess) error = cudaDriverGetVersion(&driver);
  if (error != cudaSuccess) {
    std::fprintf(stderr, "GPU tests need an NVIDIA GPU and a driver for CUDA 13: %s\n",
                 cudaGetErrorString(error));
    return 1;
  }
  std::printf(R"({"name": "%s", "compute_capability": "%d.%d", "driver_cuda": "%d.%d"})"
              "\n",
              device.name, device.major, device.minor, driver / 1000, driver % 1000 / 10);
  return 0;
}
