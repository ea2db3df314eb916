// Judges calls that must fail.
#ifndef TESTS_SUPPORT_REFUSAL_H_
#define TESTS_SUPPORT_REFUSAL_H_

#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "tests/support/array.h"

namespace kvfold::test {

// OK if they still hold only poison.
absl::Status CheckUnwritten(std::span<Array> arrays);

// OK if `status` refuses that argument by name, and the outputs are unwritten.
absl::Status CheckRefused(const absl::Status& status, std::string_view argument,
                          std::span<Array> outputs = {});

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_REFUSAL_H_
