#include "kvfold/attend.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/parity/golden.h"
#include "tests/support/accuracy.h"
#include "tests/support/array.h"
#include "tests/support/harness.h"
#include "tests/support/test_cache.h"
#include "tests/support/test_context.h"

namespace kvfold::test {
namespace {

void ExpectRows(Array& actual, const std::vector<float>& expected, double tolerance) {
  actual.Download();
  const int64_t size = std::ssize(expected) / actual.rows();
  WorstError worst("output", tolerance);
  for (int64_t row = 0; row < actual.rows(); ++row) {
    const std::vector<double> want(&expected[row * size], &expected[row * size] + size);
    worst.Add(RelativeError(actual.Floats(row), want), [&] { return absl::StrCat("row ", row); });
  }
  ExpectOk(worst.status());
}

void ExpectLse(Array& actual, const std::vector<float>& expected, double tolerance) {
  actual.Download();
  const int64_t heads = actual.tensor().shape[1];
  WorstError worst("LSE", tolerance);
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    const double error = AbsoluteError(actual.Floats(i / heads)[i % heads], expected[i]);
    // Each side has rounded its result to f32.
    const double rounding = std::isinf(expected[i]) ? 0 : 0x1p-23 * std::abs(expected[i]);
    worst.Add(std::max(error - rounding, 0.0), [&] { return absl::StrCat("row ", i); });
  }
  ExpectOk(worst.status());
}

template <typename T>
std::optional<T> Option(const Golden& golden, std::string_view name) {
  const std::vector<float> value = golden.Floats(name);
  if (value.empty()) return std::nullopt;
  return static_cast<T>(value[0]);
}

class AttendParity : public GoldenTest {};

TEST_P(AttendParity, AgreesWithUpstreamOnItsBytes) {
  const Golden& golden = GetParam();
  const std::vector<int64_t>& shape = golden.Get("out").shape;
  const TestCache cache = golden.Cache(static_cast<int>(shape[2]));
  Array out(DType::kF32, shape);
  Array lse(DType::kF32, {shape[0], shape[1]});
  const AttendArgs args = {.queries = Upload("queries").tensor(),
                           .page_table = Upload("page_table").tensor(),
                           .seq_lens = Upload("seq_lens").tensor(),
                           .out = out.tensor(),
                           .lse = lse.tensor(),
                           .query_starts = UploadIfPresent("query_starts"),
                           .causal = Option<int>(golden, "causal") != 0,
                           .window = Option<int>(golden, "window"),
                           .softcap = Option<float>(golden, "softcap"),
                           .sinks = UploadIfPresent("sinks"),
                           .alibi = UploadIfPresent("alibi")};

  TestContext context;
  RequireOk(context.PlanAndAttend(cache.view(), args));

  ExpectOk(context.CheckHealth());
  ExpectRows(out, golden.Floats("out"), AttendTolerance(DTypeOf(golden.Get("out"))));
  // Only upstream's TurboQuant kernel gives one.
  if (golden.Find("lse") != nullptr) ExpectLse(lse, golden.Floats("lse"), kAttendTolerance);
  RecordRun(args.query_starts ? Operation::kPrefill : Operation::kDecode, cache.format());
}

INSTANTIATE_TEST_SUITE_P(Vllm, AttendParity, testing::ValuesIn(Golden::With("out")),
                         GoldenTest::Name);

class MergeParity : public GoldenTest {};

TEST_P(MergeParity, AgreesWithUpstream) {
  const Partial a = {Upload("a_out").tensor(), Upload("a_lse").tensor()};
  const Partial b = {Upload("b_out").tensor(), Upload("b_lse").tensor()};
  Array out(DType::kF32, GetParam().Get("merged_out").shape);
  Array lse(DType::kF32, GetParam().Get("merged_lse").shape);

  RequireOk(Merge(a, b, out.tensor(), lse.tensor()));

  ExpectRows(out, GetParam().Floats("merged_out"), kF32Tolerance);
  ExpectLse(lse, GetParam().Floats("merged_lse"), kF32Tolerance);
  RecordRun(Operation::kMerge);
}

INSTANTIATE_TEST_SUITE_P(Vllm, MergeParity, testing::ValuesIn(Golden::With("merged_out")),
                         GoldenTest::Name);

}  // namespace
}  // namespace kvfold::test
