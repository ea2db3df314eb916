// The judges of tests/support must refuse wrong results, or every other test passes for nothing.
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "src/reference/codec.h"
#include "tests/support/attend_problem.h"
#include "tests/support/encoding_match.h"
#include "tests/support/harness.h"
#include "tests/support/random.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

using testing::HasSubstr;

std::vector<uint8_t> Encode(const Layout& layout, const std::vector<float>& x) {
  std::vector<uint8_t> bytes(layout.bytes);
  reference::Encode(layout, x, 1, bytes.data());
  return bytes;
}

TEST(MatchEncoding, RefusesEveryFlippedBitButTheScalesLast) {
  std::vector<float> x(127);
  Random(1).Fill(x);
  for (const Codec codec : Codec::All()) {
    const Layout layout = LayoutOf(codec, 127);
    const std::vector<uint8_t> expected = Encode(layout, x);
    const bool scale_may_differ = IsRotated(layout.family) || layout.family == Family::kMinmax;
    for (int bit = 0; bit < 8 * layout.bytes; ++bit) {
      std::vector<uint8_t> actual = expected;
      actual[bit / 8] ^= 1 << bit % 8;
      ASSERT_EQ(MatchEncoding(layout, x, expected, actual).ok(),
                scale_may_differ && bit == 8 * layout.scale_offset)
          << codec.name() << ", bit " << bit;
    }
  }
}

TEST(MatchEncoding, AcceptsOnlyTheOtherSideOfATie) {
  const Layout layout = LayoutOf(Codec::Parse("minmax4").value(), 32);
  const auto with = [](float element) {
    std::vector<float> x(32);
    x[0] = 15;
    x[1] = element;
    return x;
  };
  const auto matches = [&](float element, float written) {
    return MatchEncoding(layout, with(element), Encode(layout, with(element)),
                         Encode(layout, with(written)))
        .ok();
  };
  EXPECT_TRUE(matches(2.5, 2));
  EXPECT_FALSE(matches(2.5, 4));
  EXPECT_FALSE(matches(2.501F, 2));
}

// Two equal elements cancel in half of the rotated coordinates, and zero is a threshold.
TEST(MatchEncoding, RotatedZerosAreTiesUnlessTheBlockIsZero) {
  for (const std::string_view codec : {"mse3", "turbo4"}) {
    const Layout layout = LayoutOf(Codec::Parse(codec).value(), 128);
    std::vector<float> x(128);
    std::vector<uint8_t> lowered = Encode(layout, x);
    lowered[layout.codes_offset] ^= (1 << layout.bits) - 1;
    EXPECT_FALSE(MatchEncoding(layout, x, Encode(layout, x), lowered).ok()) << codec;

    x[0] = x[1] = 1;
    std::vector<float> nudged = x;
    nudged[1] = 1 + 0x1p-21F;
    ASSERT_NE(Encode(layout, x), Encode(layout, nudged)) << codec;
    ExpectOk(MatchEncoding(layout, x, Encode(layout, x), Encode(layout, nudged)));
  }
}

TEST(StoreJudge, NoticesAMissingStoreAndAWrittenPadByte) {
  StoreProblem problem({.cache = {.head_dim = 127}});
  EXPECT_THAT(problem.CheckStore().message(), HasSubstr("key of token 0 head 0"));
  EXPECT_FALSE(problem.CheckLoad().ok());
  problem.StoreByReference();
  ExpectOk(problem.CheckStore());
  const auto value = problem.cache().Vector(Part::kValue, problem.slots()[0], 0);
  *(value.data() + value.size()) = 0;
  problem.cache().Upload();
  EXPECT_THAT(problem.CheckStore().message(), HasSubstr("no named vector"));
}

const AttendCase& EveryOption() {
  static const AttendCase c = {.cache = {.head_dim = 64},
                               .sequences = {{70, 3}, {20, 2}},
                               .causal = false,
                               .window = 30,
                               .softcap = 2,
                               .sinks = true,
                               .alibi = true,
                               .strided = true,
                               .padding_rows = 1};
  return c;
}

TEST(AttendJudge, NoticesEachIgnoredOption) {
  const std::vector<std::function<void(AttendArgs&)>> faults = {
      [](AttendArgs& args) { args.causal = true; },  [](AttendArgs& args) { args.window = 29; },
      [](AttendArgs& args) { args.softcap = {}; },   [](AttendArgs& args) { args.sinks = {}; },
      [](AttendArgs& args) { args.alibi = {}; },     [](AttendArgs& args) { args.lse = {}; },
      [](AttendArgs& args) { args.scale = 0.127F; },
  };
  for (int i = 0; i < std::ssize(faults); ++i) {
    AttendProblem problem(EveryOption());
    AttendArgs args = problem.args();
    faults[i](args);
    RequireOk(problem.context().PlanAndAttend(problem.cache().view(), args));
    EXPECT_FALSE(problem.Check().ok()) << "fault " << i;
  }
}

TEST(AttendJudge, NoticesStrayWritesAndMissingNan) {
  AttendProblem problem(EveryOption());
  RequireOk(problem.Run());
  ExpectOk(problem.Check());
  EXPECT_FALSE(problem.Check({.by_sequence = {{1, Outcome::kNan}}}).ok());
  problem.out().Row(0)[0] = 0;
  problem.out().Upload();
  EXPECT_THAT(problem.Check().message(), HasSubstr("padding row 0"));
  problem.out().bytes()[0] = 0;
  problem.out().Upload();
  EXPECT_THAT(problem.Check().message(), HasSubstr("between the rows"));
}

TEST(AttendJudge, UnwrittenRowsAreNeitherFiniteNorNan) {
  AttendProblem problem(EveryOption());
  for (const Outcome outcome : {Outcome::kAccurate, Outcome::kFinite, Outcome::kNan}) {
    EXPECT_FALSE(problem.Check({.usual = outcome}).ok());
  }
}

}  // namespace
}  // namespace kvfold::test
