// The TurboQuant paper's measure of a codebook (arXiv 2504.19874).
#ifndef TESTS_SUPPORT_DISTORTION_H_
#define TESTS_SUPPORT_DISTORTION_H_

#include <array>

namespace kvfold::test {

// The mean squared error of a unit vector under Lloyd-Max quantization, by bits per element. The
// paper rounds these to 0.117, 0.03 and 0.009.
constexpr double PaperDistortion(int bits) {
  return std::array{0.1175, 0.0345, 0.0095}.at(bits - 2);
}

// Relative. The figures are for unbounded dimension, and come before the codecs restore the norm,
// which alone adds 3% at 2 bits.
inline constexpr double kDistortionTolerance = 0.05;

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_DISTORTION_H_
