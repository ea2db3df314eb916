#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kvfold/store.h"
#include "src/format/codec_table.h"
#include "tests/parity/golden.h"
#include "tests/support/accuracy.h"
#include "tests/support/array.h"
#include "tests/support/harness.h"
#include "tests/support/test_cache.h"

namespace kvfold::test {
namespace {

// What upstream's read may have lost: vLLM's rounds to f16, and ggml's not at all.
struct Rounding {
  double relative = 0;
  double subnormal = 0;
};

absl::Status MatchElements(std::span<const float> actual, std::span<const float> expected,
                           Rounding rounding) {
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    const double bound = rounding.relative * std::abs(expected[i]) + rounding.subnormal;
    if (std::isfinite(bound) && AbsoluteError(actual[i], expected[i]) <= bound) continue;
    return Mismatch(absl::StrCat("element ", i, " is ", actual[i], ", not ", expected[i]));
  }
  return absl::OkStatus();
}

// A rotation spreads each rounding over all elements, but keeps the error's length.
absl::Status MatchRotated(std::span<const float> actual, std::span<const float> expected,
                          Rounding rounding) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error = std::hypot(error, actual[i] - expected[i]);
    norm = std::hypot(norm, expected[i]);
  }
  const double bound =
      (rounding.relative + kF32Tolerance) * norm + rounding.subnormal * std::sqrt(actual.size());
  if (error <= bound) return absl::OkStatus();
  return Mismatch(absl::StrCat("the error is ", error, ", above ", bound));
}

class LoadParity : public GoldenTest {};

TEST_P(LoadParity, ReadsUpstreamsBytes) {
  const io::StoredTensor& loaded = GetParam().Get("loaded_values");
  const int64_t head_dim = loaded.shape[2];
  const TestCache cache = GetParam().Cache(static_cast<int>(head_dim));
  std::vector<int64_t> first_slots(loaded.shape[0]);
  std::iota(first_slots.begin(), first_slots.end(), 0);
  Array keys(DType::kF32, loaded.shape);
  Array values(DType::kF32, loaded.shape);

  const Array slots = Array::OfInts(first_slots);
  RequireOk(Load(cache.view(), slots.tensor(), keys.tensor(), values.tensor()));

  const Rounding rounding =
      DTypeOf(loaded) == DType::kF16 ? Rounding{UnitRoundoff(DType::kF16), 0x1p-25} : Rounding{};
  for (const Part part : kParts) {
    Array& actual = part == Part::kKey ? keys : values;
    actual.Download();
    const std::vector<float> all = GetParam().Floats(absl::StrCat("loaded_", NameOf(part), "s"));
    const auto match = IsRotated(cache.layout(part).family) ? MatchRotated : MatchElements;
    for (int64_t row = 0; row < std::ssize(all) / head_dim; ++row) {
      const std::span expected = std::span(all).subspan(row * head_dim, head_dim);
      ExpectOk(Labelled(absl::StrCat(NameOf(part), " row ", row),
                        match(actual.Floats(row), expected, rounding)));
    }
  }
  RecordRun(Operation::kLoad, cache.format());
}

INSTANTIATE_TEST_SUITE_P(Upstream, LoadParity, testing::ValuesIn(Golden::With("loaded_values")),
                         GoldenTest::Name);

}  // namespace
}  // namespace kvfold::test
