// Caches with a key balance. The judges work on unbalanced keys, as Load gives them.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backend/cases.h"
#include "tests/support/accuracy.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

// Moves logits by about their own spread, so that softcap and sinks still matter.
constexpr float kMildOffset = 12;
constexpr float kLargeOffset = 900;

using Balance = StepTest;
KVFOLD_FOR_ALL_STEPS(Balance);

TEST(StoreBalance, EveryKeyCodecAndHeadDim) {
  for (int i = 0; const std::string& format : CoveringFormats()) {
    for (const int head_dim : {128, Cycle(kHeadDims, i)}) {
      const StoreCase c = {.cache = {.format = format,
                                     .head_dim = head_dim,
                                     .arrangement = Cycle(AllArrangements(), i),
                                     .key_scales = {0.5F},
                                     .key_offset = i % 4 == 0 ? kLargeOffset : kMildOffset},
                           .dtype = Cycle(kFloatTypes, i),
                           .skip_every = 5};
      ExpectOk(TestStore(c));
      ExpectOk(TestLoad(c));
      ++i;
    }
  }
}

// The point of a balance. Without it the same keys come back with errors far above their spread.
TEST(StoreBalance, KeysThatShareALargeOffsetKeepTheirDifferences) {
  const StoreCase c = {.cache = {.format = "turboquant_4bit_nc", .key_offset = kLargeOffset},
                       .dtype = DType::kF32};
  StoreProblem problem(c);
  ExpectOk(problem.Store());
  ExpectOk(problem.Load());
  ExpectOk(problem.context().CheckHealth({}));
  for (Array& array : problem.loaded().arrays()) array.Download();
  for (int token = 0; token < c.tokens; ++token) {
    const auto balanced = [&](const TokenRows& rows) {
      return problem.cache().Balanced(Part::kKey, 1, rows.Get(Part::kKey, token, 1));
    };
    const std::vector<float> given = balanced(problem.inputs());
    // Four bits leave an error of about 0.1.
    EXPECT_LT(
        RelativeError(balanced(problem.loaded()), std::vector<double>(given.begin(), given.end())),
        0.15);
  }
}

TEST_P(Balance, Smoke) {
  AttendCase c = Case({.format = "turboquant_4bit_nc", .key_offset = kMildOffset}, {90, 12});
  c.sinks = true;
  ExpectOk(TestAttend(c));
}

TEST_P(Balance, EveryKeyCodecWithSoftcapAndSinks) {
  for (int i = 0; const std::string& format : CoveringFormats()) {
    for (const bool capped : {false, true}) {
      AttendCase c =
          Case({.format = format, .key_scales = {0.5F}, .key_offset = kMildOffset}, {75, 12});
      if (capped) c.softcap = 2;
      c.sinks = true;
      c.alibi = i % 3 == 0;
      c.tail_type = Cycle(kFloatTypes, i / 2);
      c.query_type = Cycle(kFloatTypes, i++);
      ExpectOk(TestAttend(c));
    }
  }
}

TEST_P(Balance, EveryHeadDim) {
  for (int i = 0; const int head_dim : kHeadDims) {
    AttendCase c = Case({.format = Cycle(PopularFormats(), i),
                         .head_dim = head_dim,
                         .arrangement = Cycle(AllArrangements(), i),
                         .key_offset = kMildOffset},
                        {75, 12});
    c.group = Cycle(std::array{4, 1, 7, 12}, i);
    c.strided = i % 3 == 0;
    if (++i % 2 == 0) c.softcap = 2;
    ExpectOk(TestAttend(c));
  }
}

// Logits are near 100, and their spread near 1. The long sequence is split.
TEST_P(Balance, KeysShareALargeOffset) {
  for (int i = 0; const std::string& format : PopularFormats()) {
    AttendCase c = Case({.format = format, .key_offset = kLargeOffset}, {1500, 45, 0});
    c.distinct_pages = 12;
    c.tail_type = Cycle(kFloatTypes, i++);
    ExpectOk(TestAttend(c));
  }
}

// Queries that nearly miss the offset, so that the cap does not flatten every logit.
TEST_P(Balance, LargeOffsetUnderSoftcapAndSinks) {
  for (const DType tail_type : kFloatTypes) {
    AttendCase c = Case({.format = "turbo4", .kv_heads = 1, .key_offset = kLargeOffset}, {200, 45});
    std::vector<float> offset(c.cache.head_dim);
    TestCache(c.cache, 1).AddKeyOffset(0, offset);
    c.edit = [&](const Site& site, std::span<float> x) {
      if (site.role != Role::kQuery) return;
      const float along = std::inner_product(x.begin(), x.end(), offset.begin(), 0.0F);
      const float share = 0.99F * along / (kLargeOffset * kLargeOffset);
      for (int i = 0; i < std::ssize(x); ++i) x[i] -= share * offset[i];
    };
    c.tail_type = tail_type;
    c.sinks = true;
    ExpectOk(TestAttend(c));
    c.softcap = 3;
    ExpectOk(TestAttend(c));
  }
}

TEST_P(Balance, FiniteContentsGiveFiniteOutput) {
  for (int i = 0; const float gain : {1e-44F, 1e-30F, 1e38F}) {
    for (const float size : {1.0F, 1e38F}) {
      AttendCase c =
          Case({.format = Cycle(PopularFormats(), ++i), .kv_heads = 1, .key_offset = size}, {50});
      c.out_type = DType::kF32;
      c.sinks = true;
      if (i % 3 == 0) c.softcap = 50;
      c.edit = [=](const Site& /*site*/, std::span<float> x) {
        for (float& element : x) element = std::clamp(element * size, -3e38F, 3e38F);
      };
      AttendProblem problem(c);
      problem.cache().balance_gains().WriteFloats(std::vector(c.cache.head_dim, gain));
      ExpectOk(problem.Run());
      ExpectOk(problem.Check({.usual = Outcome::kFinite}));
    }
  }
}

}  // namespace
}  // namespace kvfold::test
