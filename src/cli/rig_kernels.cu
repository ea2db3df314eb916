#include "src/cli/noise.h"
#include "src/cli/rig_kernels.h"

namespace kvfold::cli {
namespace {

constexpr int kThreads = 256;
constexpr int kItemsPerThread = 4;

// Never read. A store that might happen keeps the loads alive.
__device__ uint32_t sink;

__device__ int64_t ItemIndex(int item) {
  return (int64_t{blockIdx.x} * kItemsPerThread + item) * kThreads + threadIdx.x;
}

// Issues all of a thread's loads before it waits for any.
__device__ void LoadWords(const uint4* source, int64_t count, uint4 (&words)[kItemsPerThread]) {
#pragma unroll
  for (int item = 0; item < kItemsPerThread; ++item) {
    words[item] = ItemIndex(item) < count ? __ldcs(source + ItemIndex(item)) : uint4{};
  }
}

__global__ void __launch_bounds__(kThreads) ReadKernel(const uint4* source, int64_t count) {
  uint4 words[kItemsPerThread];
  LoadWords(source, count, words);
  uint32_t sum = 0;
#pragma unroll
  for (const uint4& word : words) sum ^= word.x ^ word.y ^ word.z ^ word.w;
  if (sum == 0x9E3779B9U) atomicAdd(&sink, 1);
}

__global__ void __launch_bounds__(kThreads)
    CopyKernel(uint4* destination, const uint4* source, int64_t count) {
  uint4 words[kItemsPerThread];
  LoadWords(source, count, words);
#pragma unroll
  for (int item = 0; item < kItemsPerThread; ++item) {
    if (ItemIndex(item) < count) destination[ItemIndex(item)] = words[item];
  }
}

__global__ void __launch_bounds__(kThreads)
    NoiseKernel(uint16_t* elements, int64_t count, uint64_t first_index) {
  for (int item = 0; item < kItemsPerThread; ++item) {
    const int64_t index = ItemIndex(item);
    if (index < count) elements[index] = RandomBf16(first_index + index);
  }
}

int64_t CountWords(int64_t bytes) { return (bytes + 15) / 16; }

unsigned CountBlocks(int64_t items) { return (items - 1) / (kThreads * kItemsPerThread) + 1; }

}  // namespace

cudaError_t LaunchRead(const void* source, int64_t bytes, cudaStream_t stream) {
  const int64_t words = CountWords(bytes);
  ReadKernel<<<CountBlocks(words), kThreads, 0, stream>>>(static_cast<const uint4*>(source), words);
  return cudaGetLastError();
}

cudaError_t LaunchCopy(void* destination, const void* source, int64_t bytes, cudaStream_t stream) {
  const int64_t words = CountWords(bytes);
  CopyKernel<<<CountBlocks(words), kThreads, 0, stream>>>(static_cast<uint4*>(destination),
                                                          static_cast<const uint4*>(source), words);
  return cudaGetLastError();
}

cudaError_t LaunchNoise(uint16_t* elements, int64_t count, uint64_t first_index,
                        cudaStream_t stream) {
  NoiseKernel<<<CountBlocks(count), kThreads, 0, stream>>>(elements, count, first_index);
  return cudaGetLastError();
}

}  // namespace kvfold::cli
