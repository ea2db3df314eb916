// Shared memory by 32-bit address, which keeps address arithmetic in one register.
#ifndef SRC_CUDA_DEVICE_SHARED_MEMORY_CUH_
#define SRC_CUDA_DEVICE_SHARED_MEMORY_CUH_

#include <cstdint>

#include "src/cuda/device/math.cuh"

namespace kvfold::cuda {

KVFOLD_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T>
KVFOLD_DEVICE T& Shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// An address in two parts. While only the base changes from tile to tile, work on the offset stays
// out of the loop.
struct Place {
  uint32_t base;  // A multiple of 16.
  uint32_t offset;

  KVFOLD_DEVICE Place operator+(uint32_t bytes) const { return {base, offset + bytes}; }
  KVFOLD_DEVICE uint32_t Address() const { return base + offset; }
};

// Consecutive bytes in registers.
template <int kBytes>
struct Run {
  static constexpr int kWords = (kBytes + 3) / 4;
  uint32_t words[kWords];
};

// Reads from any address, as slots have no alignment, or from an even one. It touches up to 3 bytes
// before the run and 7 after it.
template <int kBytes>
KVFOLD_DEVICE Run<kBytes> LoadRun(Place place, bool even = false) {
  const uint32_t aligned = place.base + (place.offset & ~3U);
  Run<kBytes> run;
  uint32_t low = Shared<uint32_t>(aligned);
#pragma unroll
  for (int i = 0; i < Run<kBytes>::kWords; ++i) {
    const bool reaches_next = kBytes - 4 * i > (even ? 2 : 1);
    const uint32_t high = reaches_next ? Shared<uint32_t>(aligned + 4 * i + 4) : 0;
    run.words[i] = WordAtByte(low, high, place.offset);
    low = high;
  }
  return run;
}

// Reads from a multiple of 16, or of 8 for a run of 8 bytes.
template <int kBytes>
KVFOLD_DEVICE Run<kBytes> LoadAlignedRun(uint32_t address) {
  if constexpr (kBytes == 8)
    return BitCast<Run<kBytes>>(Shared<uint2>(address));
  else {
    uint4 pieces[kBytes / 16];
#pragma unroll
    for (int i = 0; i < kBytes / 16; ++i) pieces[i] = Shared<uint4>(address + 16 * i);
    Run<kBytes> run;
    memcpy(run.words, pieces, kBytes);
    return run;
  }
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_SHARED_MEMORY_CUH_
