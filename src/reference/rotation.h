// The change of basis of the mse and turbo codecs, on one block.
#ifndef SRC_REFERENCE_ROTATION_H_
#define SRC_REFERENCE_ROTATION_H_

#include <cmath>
#include <cstddef>
#include <span>

#include "src/format/codec_table.h"
#include "src/format/quantize.h"

namespace kvfold::reference {

// The orthonormal Sylvester Hadamard transform, which is its own inverse.
template <typename Real>
void Hadamard(std::span<Real> x) {
  for (size_t bit = 1; bit < x.size(); bit *= 2) {
    for (size_t i = 0; i < x.size(); ++i) {
      if ((i & bit) != 0) continue;
      const Real difference = x[i] - x[i + bit];
      x[i] += x[i + bit];
      x[i + bit] = difference;
    }
  }
  const auto gain = static_cast<Real>(1 / std::sqrt(static_cast<double>(x.size())));
  for (Real& element : x) element *= gain;
}

template <typename Real>
void FlipSigns(Flip flip, std::span<Real> x) {
  for (int i = 0; i < std::ssize(x); ++i) {
    x[i] *= (TurboSigns(flip, i / 32) >> (i % 32) & 1) != 0 ? -1 : 1;
  }
}

// Into the codec's basis.
// oracle[mse-rotation]: turboquant_attn.py:83-88
// oracle[turbo-rotate]: ggml-turbo-quant.c:220-241
template <typename Real>
void Rotate(Family family, std::span<Real> block) {
  if (family == Family::kTurbo) FlipSigns(Flip::kInput, block);
  Hadamard(block);
  if (family == Family::kTurbo) FlipSigns(Flip::kOutput, block);
}

// oracle[turbo-unrotate]: ggml-turbo-quant.c:251-272
template <typename Real>
void RotateBack(Family family, std::span<Real> block) {
  if (family == Family::kTurbo) FlipSigns(Flip::kOutput, block);
  Hadamard(block);
  if (family == Family::kTurbo) FlipSigns(Flip::kInput, block);
}

}  // namespace kvfold::reference

#endif  // SRC_REFERENCE_ROTATION_H_
