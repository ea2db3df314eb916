// The reference codec against bytes worked out by hand from the specs, and published errors.
#include "src/reference/codec.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "gtest/gtest.h"
#include "src/format/codec_table.h"
#include "src/format/layout.h"
#include "src/reference/rotation.h"
#include "tests/support/accuracy.h"
#include "tests/support/distortion.h"
#include "tests/support/random.h"
#include "tests/support/test_cache.h"

namespace kvfold::test {
namespace {

using Bytes = std::vector<uint8_t>;

struct Encoded {
  // `start` is padded with zeros.
  Encoded(std::string_view codec, int dim, std::vector<float> start, float scale = 1)
      : layout(LayoutOf(Codec::Parse(codec).value(), dim)), bytes(layout.bytes), decoded(dim) {
    start.resize(dim);
    saturated = reference::Encode(layout, start, scale, bytes.data());
    reference::Decode(layout, bytes.data(), scale, decoded);
  }

  Bytes At(int offset, int count) const { return {&bytes.at(offset), &bytes.at(offset) + count}; }

  Layout layout;
  Bytes bytes;
  std::vector<double> decoded;
  bool saturated;
};

TEST(Codec, FloatsAreLittleEndianAndScaled) {
  EXPECT_EQ(Encoded("f16", 32, {1, -2}).At(0, 4), (Bytes{0x00, 0x3C, 0x00, 0xC0}));
  EXPECT_EQ(Encoded("bf16", 32, {1, -2}).At(0, 4), (Bytes{0x80, 0x3F, 0x00, 0xC0}));
  EXPECT_EQ(Encoded("fp8_e4b15", 32, {0.5, 1, 100}).At(0, 3), (Bytes{0x70, 0x78, 0x7E}));
  const Encoded scaled("fp8_e4m3", 32, {1, -200}, 0.25);
  EXPECT_EQ(scaled.At(0, 2), (Bytes{0x48, 0xFE}));
  EXPECT_EQ(scaled.decoded[0], 1);
  EXPECT_EQ(scaled.decoded[1], -112);
}

TEST(Codec, MinmaxPutsTheCodeOfZeroInSpareBits) {
  // The step is 1 and the minimum -3, so 0 has the code 3.
  const Encoded four("minmax4", 33, {-3, 12, 1.5, 1.49F});
  EXPECT_EQ(four.At(0, 3), (Bytes{0xF0, 0x45, 0x33}));
  EXPECT_EQ(four.At(16, 5), (Bytes{0x33, 0x00, 0x3C, 0x00, 0xC2}));
  EXPECT_EQ(four.decoded[2], 2);
  const Encoded three("minmax3", 33, {-3, 4, 2});
  EXPECT_EQ(three.At(0, 2), (Bytes{0b01'111'000, 0b1'011'011'1}));
  EXPECT_EQ(three.At(12, 5), (Bytes{0b11'011'011, 0x00, 0x3C, 0x00, 0xC2}));
}

TEST(Codec, BlocksStartWithTheirStep) {
  EXPECT_EQ(Encoded("q8_0", 32, {-127, 2.5, -0.5}).At(0, 5), (Bytes{0x00, 0x3C, 0x81, 0x03, 0xFF}));
  // The first peak sets the sign. Element 16 shares a byte with element 0.
  std::vector<float> x(17);
  x[0] = -8;
  x[1] = 8;
  x[16] = 3;
  const Encoded four("q4_0", 64, x);
  EXPECT_EQ(four.At(0, 5), (Bytes{0x00, 0x3C, 0xB0, 0x8F, 0x88}));
  EXPECT_EQ(four.At(18, 3), (Bytes{0x00, 0x80, 0x88}));
}

// Every coordinate of the first basis vector rotates to one standard deviation.
TEST(Codec, MseEndsWithTheNorm) {
  const Encoded encoded("mse4", 64, {2});
  EXPECT_EQ(encoded.At(0, 32), Bytes(32, 0xBB));
  EXPECT_EQ(encoded.At(32, 2), (Bytes{0x00, 0x40}));
  EXPECT_NEAR(encoded.decoded[0], 2, 1e-12);
}

// It rotates to the code 5, or to 2 where the sign flips: the first input sign does, and the output
// signs start with the byte 0x90.
TEST(Codec, Turbo3KeepsTheTopBitsApart) {
  const Encoded encoded("turbo3", 128, {-1});
  EXPECT_EQ(encoded.At(2, 2), (Bytes{0b01'01'01'01, 0b10'01'01'10}));
  EXPECT_EQ(encoded.At(34, 1), (Bytes{0x6F}));
  EXPECT_NEAR(encoded.decoded[0], -1, 0x1p-11);
}

TEST(Codec, HadamardIsTheSylvesterMatrix) {
  for (unsigned column = 0; column < 64; ++column) {
    std::array<double, 64> x = {};
    x[column] = 8;
    reference::Hadamard<double>(x);
    for (unsigned row = 0; row < 64; ++row) {
      ASSERT_EQ(x[row], std::popcount(row & column) % 2 == 0 ? 1 : -1) << row << ", " << column;
    }
  }
}

double MeanSquaredError(std::string_view codec, int dim) {
  constexpr int kVectors = 500;
  Random random(1);
  std::vector<float> x(dim);
  double sum = 0;
  for (int i = 0; i < kVectors; ++i) {
    random.Fill(x);
    const std::vector<double> decoded = Encoded(codec, dim, x).decoded;
    sum += std::pow(RelativeError(std::vector<float>(decoded.begin(), decoded.end()),
                                  std::vector<double>(x.begin(), x.end())),
                    2);
  }
  return sum / kVectors;
}

TEST(Codec, CodebooksGiveThePapersDistortion) {
  for (const CodecRow& codec : kCodecTable) {
    if (!IsRotated(codec.family)) continue;
    for (const int dim : {128, 256}) {
      EXPECT_NEAR(MeanSquaredError(codec.name, dim) / PaperDistortion(codec.bits), 1,
                  kDistortionTolerance)
          << codec.name << " at " << dim;
    }
    // The error that falls on the padding is dropped.
    EXPECT_LT(MeanSquaredError(codec.name, 80), PaperDistortion(codec.bits)) << codec.name;
  }
}

TEST(Codec, SaturatesJustBeyondWhatItHolds) {
  struct Edge {
    std::string_view codec;
    float fits;
  };
  for (const Edge edge : std::to_array<Edge>({{"f16", 65504},
                                              {"fp8_e4m3", 448},
                                              {"fp8_e5m2", 57344},
                                              {"fp8_e4b15", 1.75},
                                              {"mse3", 65504},
                                              {"minmax4", -65504},
                                              {"q8_0", 65504 * 127},
                                              {"q4_0", 65504 * 8},
                                              // Its levels then have a norm of 0.756.
                                              {"turbo3", 49500}})) {
    EXPECT_FALSE(Encoded(edge.codec, 128, {edge.fits}).saturated) << edge.codec;
    EXPECT_TRUE(Encoded(edge.codec, 128, {edge.fits * 1.001F}).saturated) << edge.codec;
  }
}

TEST(Codec, HugeInputStaysFiniteAndNanStaysInItsBlock) {
  for (const CodecRow& codec : kCodecTable) {
    const Encoded huge(codec.name, 256, {INFINITY, -3e38F, 1});
    EXPECT_TRUE(huge.saturated) << codec.name;
    EXPECT_TRUE(std::ranges::all_of(huge.decoded, [](double x) { return std::isfinite(x); }))
        << codec.name;

    const Encoded nan(codec.name, 256, {NAN});
    const bool has_nan = codec.family != Family::kE4b15;
    const int spread = IsFloat(codec.family) ? 1 : nan.layout.block_dim;
    EXPECT_EQ(nan.saturated, !has_nan) << codec.name;
    EXPECT_EQ(std::ranges::count_if(nan.decoded, [](double x) { return std::isnan(x); }),
              has_nan ? spread : 0)
        << codec.name;
  }
}

}  // namespace
}  // namespace kvfold::test
