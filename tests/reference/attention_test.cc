// The reference attention against answers worked out by hand.
#include "src/reference/attention.h"

#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "gtest/gtest.h"

namespace kvfold::reference {
namespace {

// Four keys whose products with the query are 2 ln 1 to 2 ln 4, so that the default scale of 1/2
// gives weights of 1 to 4. The values are one-hot, so the output is the normalized weights.
void ExpectWeights(int position, const AttentionOptions& options, std::array<double, 4> weights,
                   double sink_weight = 0) {
  std::vector<double> keys(16);
  std::vector<double> values(16);
  for (int j = 0; j < 4; ++j) {
    keys[4 * j + 1] = std::log(j + 1);
    keys[4 * j + 2] = 7;
    values[4 * j + j] = 1;
  }
  const Attention result = Attend(std::array{0.0, 2.0, 0.0, 0.0}, position, keys, values, options);
  const double sum = std::accumulate(weights.begin(), weights.end(), sink_weight);
  for (int j = 0; j < 4; ++j) EXPECT_NEAR(result.out[j] * sum, weights[j], 1e-12) << "key " << j;
  EXPECT_NEAR(std::exp(result.lse), sum, 1e-12);
}

TEST(Attention, Scale) {
  ExpectWeights(3, {}, {1, 2, 3, 4});
  ExpectWeights(3, {.scale = 1}, {1, 4, 9, 16});
}

TEST(Attention, Masks) {
  ExpectWeights(1, {}, {1, 2, 0, 0});
  ExpectWeights(1, {.causal = false}, {1, 2, 3, 4});
  ExpectWeights(2, {.window = 1}, {0, 0, 3, 0});
  ExpectWeights(2, {.window = 2}, {0, 2, 3, 0});
  ExpectWeights(2, {.causal = false, .window = 2}, {0, 2, 3, 4});
  ExpectWeights(-1, {.causal = false, .window = 3}, {1, 2, 0, 0});
}

TEST(Attention, AlibiCountsDistanceBothWays) {
  ExpectWeights(1, {.causal = false, .alibi_slope = std::numbers::ln2}, {0.5, 2, 1.5, 1});
}

// tanh(ln n) = (n² − 1) / (n² + 1).
TEST(Attention, SoftcapComesBeforeAlibiAndSparesTheSink) {
  ExpectWeights(3, {.scale = 1, .softcap = 2, .sink = 3, .alibi_slope = 1},
                {std::exp(-3), std::exp(1.2 - 2), std::exp(1.6 - 1), std::exp(30.0 / 17)},
                std::exp(3));
}

TEST(Attention, NothingVisibleGivesZerosAndOnlyTheSink) {
  const std::array one = {1.0};
  const Attention hidden = Attend(one, -1, one, one);
  EXPECT_EQ(hidden.out, std::vector{0.0});
  EXPECT_EQ(hidden.lse, -INFINITY);
  const Attention empty = Attend(one, 0, {}, {}, {.sink = 2.5});
  EXPECT_EQ(empty.out, std::vector{0.0});
  EXPECT_EQ(empty.lse, 2.5);
}

TEST(Attention, HugeLogitsAndHiddenNanDoNoHarm) {
  const double nan = NAN;
  const Attention result =
      Attend(std::array{1e38}, 1, std::array{1e38, -1e38, nan}, std::array{5.0, 6.0, nan});
  EXPECT_EQ(result.out, std::vector{5.0});
  EXPECT_DOUBLE_EQ(result.lse, 1e76);
}

}  // namespace
}  // namespace kvfold::reference
