#include "tests/support/accuracy.h"

#include <cmath>
#include <cstddef>
#include <span>
#include <string>

#include "absl/strings/str_format.h"
#include "tests/support/harness.h"

namespace kvfold::test {

double RelativeError(std::span<const float> actual, std::span<const double> expected) {
  double error_squares = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error_squares += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    squares += expected[i] * expected[i];
  }
  if (std::isnan(error_squares)) return INFINITY;
  return error_squares == 0 ? 0 : std::sqrt(error_squares / squares);
}

double AbsoluteError(double actual, double expected) {
  if (actual == expected) return 0;
  return std::isnan(actual - expected) ? INFINITY : std::fabs(actual - expected);
}

void WorstError::Add(double error, absl::FunctionRef<std::string()> place) {
  ++count_;
  if (error <= tolerance_) return;
  if (++failures_ == 1 || error > worst_) {
    worst_ = error;
    place_ = place();
  }
}

absl::Status WorstError::status() const {
  if (failures_ == 0) return absl::OkStatus();
  return Mismatch(absl::StrFormat("%d of %d %s are off by over %.2g, the worst by %.3g at %s",
                                  failures_, count_, what_, tolerance_, worst_, place_));
}

}  // namespace kvfold::test
