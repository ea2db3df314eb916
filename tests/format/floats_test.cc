// Every code of each narrow float, against the textbook formula and not bit tricks.
#include "src/format/floats.h"

#include <cmath>
#include <cstdint>
#include <limits>
#include <ostream>

#include "gtest/gtest.h"
#include "src/format/codec_table.h"

namespace kvfold {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

enum class Specials { kIeee, kOnlyNan, kNone };

struct FloatType {
  const char* name;
  Family family;
  int exponent_bits;
  int mantissa_bits;
  int bias;
  Specials specials;
  uint32_t largest_written;
  bool ties_away = false;

  uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }

  double Value(uint32_t code) const {
    const int steps = 1 << mantissa_bits;
    const auto fields = static_cast<int>(code % sign_bit());
    const int exponent = fields / steps;
    const int mantissa = fields % steps;
    double magnitude = exponent == 0
                           ? std::ldexp(mantissa, 1 - bias - mantissa_bits)
                           : std::ldexp(steps + mantissa, exponent - bias - mantissa_bits);
    if (exponent == (1 << exponent_bits) - 1) {
      if (specials == Specials::kIeee) magnitude = mantissa == 0 ? HUGE_VAL : std::nan("");
      if (specials == Specials::kOnlyNan && mantissa == steps - 1) magnitude = std::nan("");
    }
    return code >= sign_bit() ? -magnitude : magnitude;
  }

  float Read(uint32_t code) const {
    if (family == Family::kF16) return HalfToFloat(code);
    return family == Family::kBf16 ? Bf16ToFloat(code) : Fp8ToFloat(family, code);
  }

  uint32_t Write(float x) const {
    if (family == Family::kF16) return FloatToHalf(x);
    return family == Family::kBf16 ? FloatToBf16(x) : FloatToFp8(family, x);
  }

  bool WritesWithEitherSign(float x, uint32_t code) const {
    return Write(x) == code && Write(-x) == (code | sign_bit());
  }
};

void PrintTo(const FloatType& type, std::ostream* out) { *out << type.name; }

using Floats = testing::TestWithParam<FloatType>;
INSTANTIATE_TEST_SUITE_P(
    Each, Floats,
    testing::Values(FloatType{"f16", Family::kF16, 5, 10, 15, Specials::kIeee, 0x7BFF},
                    FloatType{"bf16", Family::kBf16, 8, 7, 127, Specials::kIeee, 0x7F7F},
                    FloatType{"e4m3", Family::kE4m3, 4, 3, 7, Specials::kOnlyNan, 0x7E},
                    FloatType{"e5m2", Family::kE5m2, 5, 2, 15, Specials::kIeee, 0x7B},
                    FloatType{"e4b15", Family::kE4b15, 4, 3, 15, Specials::kNone, 0x7E, true}),
    testing::PrintToStringParamName());

TEST_P(Floats, EveryCodeReadsAsItsValue) {
  const FloatType& type = GetParam();
  for (uint32_t code = 0; code < 2 * type.sign_bit(); ++code) {
    const double want = type.Value(code);
    const float got = type.Read(code);
    ASSERT_TRUE(std::isnan(want) ? std::isnan(got)
                                 : got == want && std::signbit(got) == std::signbit(want))
        << "code " << code << " reads as " << got << ", not " << want;
  }
}

TEST_P(Floats, RoundsToNearestAroundEveryBoundary) {
  const FloatType& type = GetParam();
  for (uint32_t below = 0; below < type.largest_written; ++below) {
    const uint32_t above = below + 1;
    const auto middle = static_cast<float>((type.Value(below) + type.Value(above)) / 2);
    const uint32_t at_tie = type.ties_away || above % 2 == 0 ? above : below;
    ASSERT_TRUE(type.WritesWithEitherSign(static_cast<float>(type.Value(below)), below)) << below;
    ASSERT_TRUE(type.WritesWithEitherSign(std::nextafter(middle, 0.0F), below)) << below;
    ASSERT_TRUE(type.WritesWithEitherSign(middle, at_tie)) << below;
    ASSERT_TRUE(type.WritesWithEitherSign(std::nextafter(middle, kInf), above)) << below;
  }
}

TEST_P(Floats, SaturatesAndUnderflows) {
  const FloatType& type = GetParam();
  const auto largest = static_cast<float>(type.Value(type.largest_written));
  EXPECT_EQ(FloatMax(type.family), largest);
  for (const float x : {largest, std::nextafter(largest, kInf), largest * 1.1F, kF32Max, kInf}) {
    EXPECT_TRUE(type.WritesWithEitherSign(x, type.largest_written)) << x;
  }
  EXPECT_TRUE(type.WritesWithEitherSign(std::numeric_limits<float>::denorm_min(), 0));
}

TEST_P(Floats, NanStaysNanWhereThereIsOne) {
  const FloatType& type = GetParam();
  // The last has its payload in bits that every narrow type drops.
  for (const float nan : {NAN, -NAN, BitCast<float>(0x7F800001)}) {
    const double written = type.Value(type.Write(nan));
    EXPECT_EQ(std::isnan(written), type.specials != Specials::kNone);
  }
}

}  // namespace
}  // namespace kvfold
