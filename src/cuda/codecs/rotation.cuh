// The rotations of the mse and turbo codecs, on vectors spread over lanes. None is normalised: each
// lengthens its vector by the square root of its width.
#ifndef SRC_CUDA_CODECS_ROTATION_CUH_
#define SRC_CUDA_CODECS_ROTATION_CUH_

#include <cstdint>

#include "src/cuda/device/warp.cuh"
#include "src/format/layout.h"
#include "src/format/quantize.h"

namespace kvfold::cuda {

KVFOLD_DEVICE void Butterfly(float& a, float& b) {
  const float sum = a + b;
  b = a - b;
  a = sum;
}

// The Hadamard transform of the kCount consecutive elements in each of `lanes` neighbouring lanes.
// oracle[mse-rotation]: turboquant_attn.py:83-88
template <int kCount>
KVFOLD_DEVICE void Hadamard(float (&x)[kCount], int lanes) {
#pragma unroll
  for (int step = 1; step < kCount; step *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & step) == 0) Butterfly(x[i], x[i + step]);
    }
  }
  for (int bit = 1; bit < lanes; bit *= 2) {
    const float sign = (Lane() & bit) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(kAllLanes, x[i], bit));
  }
}

KVFOLD_DEVICE float FlipSign(float x, uint32_t signs, int bit) {
  return __uint_as_float(__float_as_uint(x) ^ (signs << (31 - bit) & 0x80000000U));
}

template <int kCount>
KVFOLD_DEVICE void FlipSigns(float (&x)[kCount], Flip flip) {
  const int first = static_cast<int>(static_cast<uint32_t>(FreshLane()) * kCount % kTurboBlockDim);
  const uint32_t signs = TurboSigns(flip, first / 32) >> first % 32;
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] = FlipSign(x[i], signs, i);
}

enum class Direction : uint8_t { kIntoCodec, kOutOfCodec };

// Rotates blocks of `lanes` * kCount elements.
// oracle[turbo-rotate]: ggml-turbo-quant.c:220-241
template <int kCount>
KVFOLD_DEVICE void Rotate(float (&x)[kCount], Family family, int lanes, Direction direction) {
  const bool forward = direction == Direction::kIntoCodec;
  if (family == Family::kTurbo) FlipSigns(x, forward ? Flip::kInput : Flip::kOutput);
  Hadamard(x, lanes);
  if (family == Family::kTurbo) FlipSigns(x, forward ? Flip::kOutput : Flip::kInput);
}

// A warp holds a whole vector in spans of 128 elements, four to a lane.
inline constexpr int kSpanDim = 4 * kLanes;

KVFOLD_DEVICE int DimInSpan(int span, int i) { return span * kSpanDim + 4 * Lane() + i; }

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_ROTATION_CUH_
