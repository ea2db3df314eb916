#include "tests/support/refusal.h"

#include <span>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/support/harness.h"

namespace kvfold::test {

absl::Status CheckUnwritten(std::span<Array> arrays) {
  for (Array& array : arrays) {
    array.Download();
    if (!IsPoison(array.bytes())) return Mismatch("bytes were written");
  }
  return absl::OkStatus();
}

absl::Status CheckRefused(const absl::Status& status, std::string_view argument,
                          std::span<Array> outputs) {
  if (!absl::IsInvalidArgument(status) ||
      !absl::StartsWith(status.message(), absl::StrCat(argument, ": "))) {
    return Mismatch(
        absl::StrCat("wanted a refusal of ", argument, ", but got ", status.ToString()));
  }
  return CheckUnwritten(outputs);
}

}  // namespace kvfold::test
