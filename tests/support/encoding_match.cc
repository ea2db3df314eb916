#include "tests/support/encoding_match.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "src/core/status_macros.h"
#include "src/format/codec_table.h"
#include "src/format/elements.h"
#include "src/format/floats.h"
#include "src/format/quantize.h"
#include "src/reference/codec.h"
#include "src/reference/rotation.h"
#include "tests/support/harness.h"

namespace kvfold::test {
namespace {

// A coordinate of a unit vector passes through at most 9 butterflies and a few products, each of
// which rounds by 2^-24.
constexpr double kRotatedTie = 16 * 0x1p-24;
// A position below 16 comes from two differences, a sum, and two divisions of 2 last places each.
constexpr double kMinmaxTie = 16 * (3 * 0x1p-24 + 4 * 0x1p-23);

// The codes that an element can get. They are the same unless it is a tie.
struct Candidates {
  uint32_t low;
  uint32_t high;
};

double Norm(std::span<const double> x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

std::vector<Candidates> RotatedCandidates(const Layout& layout, std::vector<double> x) {
  const double gain = UnitGain(layout.family, static_cast<float>(Norm(x)));
  // In proportion, so that a block of zeros has no ties.
  const double margin = kRotatedTie * Norm(x) * gain;
  reference::Rotate(layout.family, std::span(x));
  std::vector<Candidates> codes;
  codes.reserve(x.size());
  for (const double element : x) {
    codes.push_back({reference::CodebookCode(layout, element * gain - margin),
                     reference::CodebookCode(layout, element * gain + margin)});
  }
  return codes;
}

std::vector<Candidates> MinmaxCandidates(const Layout& layout, std::vector<double> x) {
  const auto [minimum, maximum] = std::ranges::minmax(x);
  const double top = (1 << layout.bits) - 1;
  const double step = std::max((maximum - minimum) / top, double{1e-8F});
  x.resize((8 * layout.scale_offset + layout.bits - 1) / layout.bits);  // The spare bits.
  std::vector<Candidates> codes;
  codes.reserve(x.size());
  for (const double element : x) {
    const double position = (element - minimum) / step + 0.5;
    codes.push_back({static_cast<uint32_t>(std::clamp(position - kMinmaxTie, 0.0, top)),
                     static_cast<uint32_t>(std::clamp(position + kMinmaxTie, 0.0, top))});
  }
  return codes;
}

// Returns whether any code differs.
absl::StatusOr<bool> MatchCodes(const Layout& layout, std::span<const Candidates> candidates,
                                const uint8_t* expected, const uint8_t* actual) {
  const int code_bits = (layout.block_dim * layout.bits + 7) / 8 * 8;
  bool differ = false;
  for (int i = 0; i < std::ssize(candidates); ++i) {
    // The last spare code may be cut short.
    const uint32_t mask = (1U << std::min(layout.bits, code_bits - i * layout.bits)) - 1;
    const uint32_t want = CodeAt(layout, expected, i) & mask;
    const uint32_t got = CodeAt(layout, actual, i) & mask;
    if (got == want) continue;
    differ = true;
    const uint32_t low = candidates[i].low & mask;
    const uint32_t high = candidates[i].high & mask;
    if (std::minmax(got, want) != std::minmax(low, high)) {
      return Mismatch(absl::StrCat("code ", i, " is ", got, ", not ", want, ", and is no tie"));
    }
  }
  return differ;
}

absl::Status MatchScale(float want, float got, int last_places) {
  if (std::abs(FloatToHalf(got) - FloatToHalf(want)) <= last_places && std::isfinite(got)) {
    return absl::OkStatus();
  }
  return Mismatch(absl::StrCat("scale is ", got, ", not ", want));
}

absl::Status MatchIdentical(const Layout& layout, const uint8_t* expected, const uint8_t* actual) {
  for (int i = 0; i < layout.block_dim; ++i) {
    const uint32_t want = CodeAt(layout, expected, i);
    const uint32_t got = CodeAt(layout, actual, i);
    if (got == want) continue;
    if (std::isnan(LevelAt(layout, expected, i)) && std::isnan(LevelAt(layout, actual, i)))
      continue;
    return Mismatch(absl::StrFormat("code %d is %#x, not %#x", i, got, want));
  }
  return absl::OkStatus();
}

absl::Status MatchBlock(const Layout& layout, const std::vector<double>& x, const uint8_t* expected,
                        const uint8_t* actual) {
  if (IsFloat(layout.family)) return MatchIdentical(layout, expected, actual);

  BlockScale want = ScaleOf(layout, expected, /*level_squares=*/1);
  const BlockScale got = ScaleOf(layout, actual, /*level_squares=*/1);
  if (std::isnan(want.gain)) {
    return std::isnan(got.gain) ? absl::OkStatus()
                                : Mismatch(absl::StrCat("scale is ", got.gain, ", not NaN"));
  }
  if (layout.family == Family::kBlockInt) {
    KVFOLD_RETURN_IF_ERROR(MatchScale(want.gain, got.gain, /*last_places=*/0));
    return MatchIdentical(layout, expected, actual);
  }
  if (got.bias != want.bias) {
    return Mismatch(absl::StrCat("minimum is ", got.bias, ", not ", want.bias));
  }
  const std::vector<Candidates> candidates =
      IsRotated(layout.family) ? RotatedCandidates(layout, x) : MinmaxCandidates(layout, x);
  KVFOLD_ASSIGN_OR_RETURN(const bool differ, MatchCodes(layout, candidates, expected, actual));
  if (differ && layout.family == Family::kTurbo) {
    std::vector<double> levels(layout.block_dim);
    for (int i = 0; i < layout.block_dim; ++i) levels[i] = LevelAt(layout, actual, i);
    want.gain = static_cast<float>(Norm(x) / Norm(levels));
  }
  return MatchScale(want.gain, got.gain, /*last_places=*/1);
}

}  // namespace

absl::Status MatchEncoding(const Layout& layout, std::span<const float> vector,
                           std::span<const uint8_t> expected, std::span<const uint8_t> actual) {
  if (std::ranges::equal(expected, actual)) return absl::OkStatus();
  for (int block = 0; block < layout.blocks; ++block) {
    const int first = block * layout.block_dim;
    std::vector<double> x(layout.block_dim);
    for (int i = 0; i < layout.block_dim && first + i < std::ssize(vector); ++i) {
      x[i] = Saturate(vector[first + i], ElementLimit(layout.family, layout.bits));
    }
    const int offset = block * layout.block_bytes;
    KVFOLD_RETURN_IF_ERROR(Labelled(absl::StrCat("block ", block),
                                    MatchBlock(layout, x, &expected[offset], &actual[offset])));
  }
  return absl::OkStatus();
}

}  // namespace kvfold::test
