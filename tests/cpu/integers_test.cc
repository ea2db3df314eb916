// Inputs at the limits of the 16-bit arithmetic in which the CPU multiplies codes.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "gtest/gtest.h"
#include "tests/support/attend_case.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"

namespace kvfold::test {
namespace {

constexpr std::array kFormats = {
    "turboquant_4bit_nc", "turboquant_3bit_nc", "q8_0", "q4_0", "turbo2", "turbo3", "turbo4"};

// Runs the case for each format, with rows that decode as they multiply and rows that share a
// panel.
void ExpectAccurate(AttendCase c, int length) {
  c.cache.kv_heads = 1;
  c.query_type = c.out_type = DType::kF32;
  c.sequences = {{.length = length}, {.length = length, .queries = 6}};
  for (const char* format : kFormats) {
    c.cache.format = format;
    ExpectOk(TestAttend(c));
  }
}

// The LSE keeps its plain tolerance, which integers alone would miss for the larger logits.
TEST(Integers, LogitsOfAnySize) {
  for (int doublings = 0; doublings <= 8; ++doublings) {
    ExpectAccurate({.scale = std::ldexp(0.09F, doublings)}, 150);
  }
}

TEST(Integers, OnlySomeTilesHaveLargeKeys) {
  const auto edit = [](const Site& site, std::span<float> vector) {
    // Queries ignore the first element, so its size changes the error more than the logits.
    if (site.role == Role::kQuery) vector[0] = 0;
    if (site.role == Role::kKey && site.position % 150 == 70) vector[0] = 3000;
  };
  ExpectAccurate({.edit = edit}, 300);
}

// A query along its keys makes the largest sums. Rotated codecs flatten the one vector and
// concentrate the other.
TEST(Integers, AlignedQueriesDoNotOverflow) {
  for (const int head_dim : {32, 512}) {
    for (const bool is_flat : {false, true}) {
      const auto edit = [&](const Site& site, std::span<float> vector) {
        if (site.role == Role::kValue) return;
        const float sign = site.role == Role::kKey && site.position % 2 == 1 ? -1 : 1;
        std::ranges::fill(vector, is_flat ? sign / 4 : 0);
        if (!is_flat) vector[0] = 4 * sign;
      };
      ExpectAccurate({.cache = {.head_dim = head_dim}, .edit = edit}, 70);
    }
  }
}

TEST(Integers, EqualWeightsOnEqualValuesDoNotOverflow) {
  const auto edit = [](const Site& site, std::span<float> vector) {
    if (site.role == Role::kQuery) std::ranges::fill(vector, 0);
    if (site.role != Role::kValue) return;
    for (int i = 0; i < std::ssize(vector); ++i) vector[i] = i % 5 == 0 ? -1 : 1;
  };
  ExpectAccurate({.edit = edit}, 128);
}

// The worst case of rounding: all but one of a tile's weights are about half a unit, and their
// values agree.
TEST(Integers, SmallWeightsBesideALargeOne) {
  for (const float gap : {9.0F, 10.3F, 11.0F, 11.1F, 11.2F, 12.0F}) {
    const auto edit = [](const Site& site, std::span<float> vector) {
      std::ranges::fill(vector, 0);
      if (site.role == Role::kValue) {
        for (int i = 0; i < std::ssize(vector); ++i) {
          vector[i] = (i + (site.position == 0 ? 1 : 0)) % 2 == 0 ? 1 : -1;
        }
      } else if (site.role == Role::kQuery || site.position == 0) {
        vector[0] = 1;
      }
    };
    ExpectAccurate({.scale = gap, .edit = edit}, 64);
  }
}

}  // namespace
}  // namespace kvfold::test
