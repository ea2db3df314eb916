// Numbers as people type and read them.
#ifndef SRC_CLI_UNITS_H_
#define SRC_CLI_UNITS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace kvfold::cli {

// A count from 1 to `most`, such as 512, 8k (8192) or 1m. An error starts with `what`.
absl::StatusOr<int> ParseCount(std::string_view what, std::string_view text, int most);
std::string FormatCount(int64_t count);

// An amount of memory with a unit, such as 24GiB or "1.5 GB".
absl::StatusOr<int64_t> ParseBytes(std::string_view what, std::string_view text);
std::string FormatBytes(double bytes);

}  // namespace kvfold::cli

#endif  // SRC_CLI_UNITS_H_
