// Random numbers by index, the same on host and device.
#ifndef SRC_CLI_NOISE_H_
#define SRC_CLI_NOISE_H_

#include <cstdint>

#include "src/format/floats.h"
#include "src/format/host_device.h"

namespace kvfold::cli {

// SplitMix64.
KVFOLD_HOST_DEVICE uint64_t RandomBits(uint64_t index) {
  uint64_t bits = (index + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// Nearly normal, with variance 1: the sum of four uniform numbers.
KVFOLD_HOST_DEVICE uint16_t RandomBf16(uint64_t index) {
  const uint64_t bits = RandomBits(index);
  int sum = 0;
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<int16_t>(bits >> shift);
  constexpr float kSqrt3 = 1.7320508F;
  return FloatToBf16(static_cast<float>(sum) * (kSqrt3 / 65536));
}

}  // namespace kvfold::cli

#endif  // SRC_CLI_NOISE_H_
