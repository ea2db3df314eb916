#include "src/format/layout.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <string_view>
#include <vector>

#include "gtest/gtest.h"
#include "src/format/codec_table.h"
#include "src/format/elements.h"

namespace kvfold {
namespace {

Layout LayoutOf(std::string_view codec, int head_dim) {
  const ptrdiff_t row =
      std::ranges::find(kCodecTable, codec, &CodecRow::name) - kCodecTable.begin();
  return MakeLayout(kCodecTable.at(row), head_dim);
}

TEST(Layout, SizesAreThoseOfTheSpecs) {
  static constexpr std::array kDims = {64, 80, 127, 128, 256};
  struct Sizes {
    std::string_view codec;
    std::array<int, kDims.size()> bytes;
  };
  for (const Sizes& sizes : std::to_array<Sizes>({
           {"f16", {128, 160, 254, 256, 512}},
           {"bf16", {128, 160, 254, 256, 512}},
           {"fp8_e4m3", {64, 80, 127, 128, 256}},
           {"fp8_e5m2", {64, 80, 127, 128, 256}},
           {"fp8_e4b15", {64, 80, 127, 128, 256}},
           {"mse3", {26, 50, 50, 50, 98}},
           {"mse4", {34, 66, 66, 66, 130}},
           {"minmax3", {28, 34, 52, 52, 100}},
           {"minmax4", {36, 44, 68, 68, 132}},
           {"q8_0", {68, 102, 136, 136, 272}},
           {"q4_0", {36, 54, 72, 72, 144}},
           {"turbo2", {34, 34, 34, 34, 68}},
           {"turbo3", {50, 50, 50, 50, 100}},
           {"turbo4", {66, 66, 66, 66, 132}},
       })) {
    for (size_t i = 0; i < kDims.size(); ++i) {
      EXPECT_EQ(LayoutOf(sizes.codec, kDims[i]).bytes, sizes.bytes[i])
          << sizes.codec << " at " << kDims[i];
    }
  }
}

// How many fields claim each bit of a block.
std::vector<int> CountOwners(const Layout& layout) {
  std::vector<int> owners(8 * layout.block_bytes);
  const auto claim = [&](int first_byte, BitField field) {
    for (int bit = 0; bit < field.width; ++bit) ++owners.at(8 * first_byte + field.offset + bit);
  };
  for (int i = 0; i < layout.block_dim; ++i) {
    const CodePlace place = PlaceOfCode(layout.family, layout.bits, i);
    claim(layout.codes_offset, place.low);
    claim(layout.codes_offset, place.high);
  }
  if (!IsFloat(layout.family)) {
    claim(layout.scale_offset, {0, layout.family == Family::kMinmax ? 32 : 16});
  }
  return owners;
}

TEST(Layout, FieldsFillEachBlockWithoutOverlap) {
  for (const CodecRow& codec : kCodecTable) {
    for (int dim = 32; dim <= 512; ++dim) {
      const Layout layout = MakeLayout(codec, dim);
      const std::vector<int> owners = CountOwners(layout);
      ASSERT_EQ(std::ranges::max(owners), 1) << codec.name << " at " << dim;
      ASSERT_LT(std::ranges::count(owners, 0), 8) << codec.name << " at " << dim;
      ASSERT_GE(layout.coded_dim, dim) << codec.name;
      ASSERT_LT(layout.coded_dim - dim, layout.block_dim) << codec.name << " at " << dim;
    }
  }
}

// The mean of a standard normal variable between two bounds.
double Centroid(double low, double high) {
  const auto density = [](double x) {
    return std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
  };
  const auto tail = [](double x) { return std::erfc(x / std::numbers::sqrt2) / 2; };
  return (density(low) - density(high)) / (tail(low) - tail(high));
}

// Lloyd and Max's two conditions, which upstream's tables meet to two places.
TEST(Layout, CodebooksAreOptimalForTheirBlock) {
  for (const CodecRow& codec : kCodecTable) {
    if (!IsRotated(codec.family)) continue;
    for (const int dim : {32, 80, 128, 512}) {
      const Layout layout = MakeLayout(codec, dim);
      const Codebook& book = layout.codebook;
      const double to_unit_variance = std::sqrt(layout.block_dim);
      const int last = (1 << codec.bits) - 1;
      for (int i = 0; i <= last; ++i) {
        SCOPED_TRACE(testing::Message() << codec.name << " at " << dim << ", level " << i);
        const double low = i > 0 ? book.thresholds[i - 1] * to_unit_variance : -HUGE_VAL;
        const double high = i < last ? book.thresholds[i] * to_unit_variance : HUGE_VAL;
        EXPECT_NEAR(book.levels[i] * to_unit_variance, Centroid(low, high), 0.005);
        if (i < last) {
          EXPECT_NEAR(book.thresholds[i], (book.levels[i] + book.levels[i + 1]) / 2, 1e-6);
        }
      }
    }
  }
}

}  // namespace
}  // namespace kvfold
