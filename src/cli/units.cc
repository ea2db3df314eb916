#include "src/cli/units.h"

#include <array>
#include <cmath>
#include <cstddef>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/types/span.h"
#include "src/core/messages.h"

namespace kvfold::cli {
namespace {

using Unit = std::pair<std::string_view, double>;

std::optional<double> ParseWithUnit(std::string_view text, absl::Span<const Unit> units) {
  text = absl::StripAsciiWhitespace(text);
  for (const auto& [suffix, factor] : units) {
    double number = 0;
    if (absl::EndsWithIgnoreCase(text, suffix) &&
        absl::SimpleAtod(text.substr(0, text.size() - suffix.size()), &number)) {
      return number * factor;
    }
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<int> ParseCount(std::string_view what, std::string_view text, int most) {
  const std::optional<double> count = ParseWithUnit(text, {{"", 1}, {"k", 0x1p10}, {"m", 0x1p20}});
  if (!count.has_value() || !(*count >= 1 && *count <= most) || *count != std::floor(*count)) {
    return Invalid(what, " is \"", text, "\", but must be a whole number from 1 to ",
                   FormatCount(most));
  }
  return static_cast<int>(*count);
}

std::string FormatCount(int64_t count) {
  if (count == 0 || count % 1024 != 0) return absl::StrCat(count);
  return count % (1 << 20) == 0 ? absl::StrCat(count >> 20, "m") : absl::StrCat(count >> 10, "k");
}

absl::StatusOr<int64_t> ParseBytes(std::string_view what, std::string_view text) {
  // clang-format off
  const std::optional<double> bytes = ParseWithUnit(text, {
      {"B", 1}, {"KB", 1e3}, {"MB", 1e6}, {"GB", 1e9}, {"TB", 1e12},
      {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40},
      {"K", 0x1p10}, {"M", 0x1p20}, {"G", 0x1p30}, {"T", 0x1p40}});
  // clang-format on
  if (!bytes.has_value() || !(*bytes >= 1 && *bytes <= 0x1p60)) {
    return Invalid(what, " is \"", text, "\", but must be an amount with a unit, such as 24GiB");
  }
  return static_cast<int64_t>(*bytes);
}

std::string FormatBytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return absl::StrFormat("%.*f %s", unit == 0 ? 0 : 1, bytes, kUnits[unit]);
}

}  // namespace kvfold::cli
