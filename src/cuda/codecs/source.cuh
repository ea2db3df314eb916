// What every reader takes and gives.
//
// A reader turns packed codes in shared memory into MMA operands, and leaves scales to its caller.
// Each lane takes kCount consecutive elements of one chunk of a vector:
//
//   Load<kCount>(source, vector, chunk, first)  their codes, from element `first` of the chunk
//   Along<kCount>(source, codes, pairs)         pairs[i] = elements 2i and 2i + 1
//   Across<kCount>(source, a, b, pairs)         pairs[i] = element i of a and of b (values only)
#ifndef SRC_CUDA_CODECS_SOURCE_CUH_
#define SRC_CUDA_CODECS_SOURCE_CUH_

#include <cstdint>

#include "src/cuda/device/math.cuh"
#include "src/cuda/device/shared_memory.cuh"
#include "src/format/codec_table.h"

namespace kvfold::cuda {

// One side of a cache. In a kernel made for one format, most of this is known at compile time.
struct Source {
  Family family;
  int bits;
  int coded_dim;
  int blocks;
  int block_bytes;
  int scale_offset;
  bool aligned;    // Vectors lie at multiples of 16.
  bool even;       // Vectors lie at multiples of 2.
  uint32_t table;  // This lane's column of the pair table.

  // The f16 scale of a block, and above it the next two bytes: kMinmax's minimum.
  KVFOLD_DEVICE __half2 Scales(Place vector, int block) const {
    const Place place = vector + block * block_bytes + scale_offset;
    if (!even) return BitCast<__half2>(LoadRun<4>(place));
    return {Shared<__half>(place.Address()), Shared<__half>(place.Address() + 2)};
  }

  KVFOLD_DEVICE float Scale(Place vector, int block) const {
    return __low2float(Scales(vector, block));
  }
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_SOURCE_CUH_
