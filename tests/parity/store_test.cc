#include "kvfold/store.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kvfold/format.h"
#include "src/core/calls.h"
#include "src/format/codec_table.h"
#include "src/format/floats.h"
#include "src/format/layout.h"
#include "tests/parity/golden.h"
#include "tests/support/array.h"
#include "tests/support/encoding_match.h"
#include "tests/support/harness.h"
#include "tests/support/test_cache.h"

namespace kvfold::test {
namespace {

// What the oracle fills a cache with before it stores.
constexpr uint8_t kUnwritten = 0xA5;

// kvfold divides by the scale exactly, as vLLM's CUDA store does. Its Triton store, which wrote the
// goldens, may be two last places off.
absl::Status MatchScaledFp8(Family family, float scale, std::span<const float> vector,
                            std::span<const uint8_t> expected, std::span<const uint8_t> actual) {
  for (size_t i = 0; i < vector.size(); ++i) {
    if (actual[i] == expected[i]) continue;
    const double tie = (Fp8ToFloat(family, actual[i]) + Fp8ToFloat(family, expected[i])) / 2;
    const bool neighbours = std::abs(actual[i] - expected[i]) == 1;
    if (neighbours && std::abs(double{vector[i]} / scale / tie - 1) <= 2.5 * 0x1p-23) continue;
    return Mismatch(absl::StrCat("code ", i, " differs, and is no tie"));
  }
  return absl::OkStatus();
}

absl::Status ExplainDifference(const Layout& layout, float scale, std::span<const float> vector,
                               std::span<const uint8_t> expected, std::span<const uint8_t> actual) {
  const bool divides_exactly = std::exp2(std::ilogb(scale)) == scale;
  if (!divides_exactly) return MatchScaledFp8(layout.family, scale, vector, expected, actual);
  // A GPU divides as Triton does, which leaves only the rotation's order of summation free.
  if (TestDevice().is_cuda() && !IsRotated(layout.family)) return Mismatch("the bytes differ");
  return MatchEncoding(layout, vector, expected, actual);
}

// Returns how many vectors differ. Those become upstream's, so that only stray writes are left.
int64_t ReconcileVectors(Part part, const Array& input, const Slots& slots, TestCache& expected,
                         TestCache& actual) {
  const int64_t heads = input.tensor().shape[1];
  int64_t differing = 0;
  for (int64_t row = 0; row < input.rows(); ++row) {
    const int64_t slot = slots[row / heads];
    const auto head = static_cast<int>(row % heads);
    if (slot < 0) continue;
    const std::span<uint8_t> want = expected.Vector(part, slot, head);
    const std::span<uint8_t> got = actual.Vector(part, slot, head);
    if (std::ranges::equal(want, got)) continue;
    ++differing;
    ExpectOk(Labelled(absl::StrCat(NameOf(part), " of slot ", slot, ", head ", head),
                      ExplainDifference(actual.layout(part), actual.Scale(part, head),
                                        input.Floats(row), want, got)));
    std::ranges::copy(want, got.begin());
  }
  return differing;
}

class StoreParity : public GoldenTest {};

TEST_P(StoreParity, WritesUpstreamsBytes) {
  const Array& keys = Upload("keys");
  const Array& values = Upload("values");
  Array& slots = Upload("slots");
  const auto head_dim = static_cast<int>(keys.tensor().shape[2]);
  TestCache expected = GetParam().Cache(head_dim);
  TestCache actual = GetParam().Cache(head_dim);
  for (Array& array : actual.arrays()) array.Fill(kUnwritten);

  RequireOk(Store(actual.view(), keys.tensor(), values.tensor(), slots.tensor()));
  actual.Download();

  const Slots host_slots = {slots.bytes().data(), slots.tensor().dtype == DType::kI64,
                            static_cast<int>(slots.tensor().shape[0])};
  const int64_t key_ties = ReconcileVectors(Part::kKey, keys, host_slots, expected, actual);
  const int64_t value_ties = ReconcileVectors(Part::kValue, values, host_slots, expected, actual);
  std::cout << "Of " << keys.rows() << " rows, " << key_ties << " keys and " << value_ties
            << " values are not byte-identical.\n";
  for (size_t i = 0; i < actual.arrays().size(); ++i) {
    EXPECT_TRUE(std::ranges::equal(actual.arrays()[i].bytes(), expected.arrays()[i].bytes()))
        << "a byte outside the stored vectors changed";
  }
  RecordRun(Operation::kStore, actual.format());
}

std::vector<Golden> Stores(const char* result) {
  std::vector<Golden> cases = Golden::With(result);
  std::erase_if(cases, [](const Golden& golden) { return golden.Find("keys") == nullptr; });
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Vllm, StoreParity, testing::ValuesIn(Stores("pages")), GoldenTest::Name);
INSTANTIATE_TEST_SUITE_P(Ggml, StoreParity, testing::ValuesIn(Stores("streams")), GoldenTest::Name);

std::vector<uint32_t> Bits(std::span<const float> values) {
  std::vector<uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), [](float x) { return std::bit_cast<uint32_t>(x); });
  return bits;
}

class CodebookParity : public GoldenTest {};

TEST_P(CodebookParity, HasUpstreamsBits) {
  const CodecRow& codec = kCodecTable[Codec::Parse(GetParam().format()).value().index()];
  const Codebook book = MakeLayout(codec, std::stoi(GetParam().variant())).codebook;
  const size_t levels = size_t{1} << codec.bits;
  EXPECT_EQ(Bits(std::span(book.levels).first(levels)), Bits(GetParam().Floats("centroids")));
  EXPECT_EQ(Bits(std::span(book.thresholds).first(levels - 1)),
            Bits(GetParam().Floats("midpoints")));
}

INSTANTIATE_TEST_SUITE_P(Vllm, CodebookParity, testing::ValuesIn(Golden::With("centroids")),
                         GoldenTest::Name);

}  // namespace
}  // namespace kvfold::test
