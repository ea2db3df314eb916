// The error that a kernel may make, and its measure.
#ifndef TESTS_SUPPORT_ACCURACY_H_
#define TESTS_SUPPORT_ACCURACY_H_

#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kvfold/tensor.h"

namespace kvfold::test {

// Of a row of attention's output, relative to float64. It also bounds the relative error of the
// softmax's denominator, and so the absolute error of the LSE.
inline constexpr double kAttendTolerance = 3e-3;
// Of work that stays in f32: under a hundred roundings of 2^-24.
inline constexpr double kF32Tolerance = 5e-6;

// The most that rounding a normal number to `dtype` changes it, relatively.
constexpr double UnitRoundoff(DType dtype) {
  return dtype == DType::kF32 ? 0x1p-24 : dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
}

// The bound for a result within `tolerance` that is then rounded to `dtype`.
constexpr double AfterRounding(double tolerance, DType dtype) {
  return (1 + tolerance) * (1 + UnitRoundoff(dtype)) - 1;
}

// The tolerance covers rounding to f16, but bf16's rounding alone can exceed it.
constexpr double AttendTolerance(DType out) {
  return out == DType::kBf16 ? AfterRounding(kAttendTolerance, out) : kAttendTolerance;
}

// ‖actual − expected‖ / ‖expected‖, where 0 / 0 is 0 and a NaN gives infinity.
double RelativeError(std::span<const float> actual, std::span<const double> expected);

// |actual − expected|, where equal infinities give 0 and a NaN gives infinity.
double AbsoluteError(double actual, double expected);

// Gathers many errors of one kind into one line.
class WorstError {
 public:
  WorstError(const char* what, double tolerance) : what_(what), tolerance_(tolerance) {}

  void Add(double error, absl::FunctionRef<std::string()> place);
  absl::Status status() const;

 private:
  const char* what_;
  double tolerance_;
  int count_ = 0;
  int failures_ = 0;
  double worst_ = 0;
  std::string place_;
};

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_ACCURACY_H_
