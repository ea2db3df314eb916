// Inputs on which other implementations of attention went wrong.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/backend/cases.h"
#include "tests/support/accuracy.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/random.h"

namespace kvfold::test {
namespace {

using Hazards = StepTest;
KVFOLD_FOR_ALL_STEPS(Hazards);
using CacheHazards = StepTest;
KVFOLD_FOR_CACHED_STEPS(CacheHazards);
using Extremes = StepTest;
KVFOLD_FOR_ALL_STEPS(Extremes);

// Always the same signs, so two such vectors of sizes a and b give a logit of a * b * sqrt(dim).
void FillAligned(std::span<float> x, float size) {
  Random signs(1);
  for (float& element : x) element = signs.OneIn(2) ? size : -size;
}

float QuerySizeFor(float logit, std::span<float> x) {
  return logit / std::sqrt(static_cast<float>(x.size()));
}

TEST_P(Hazards, UnusedSlotsHoldPoison) {
  for (const std::string& format : CoveringFormats()) {
    ExpectOk(TestAttend(Case({.format = format, .page_size = 64}, {17})));
  }
}

TEST_P(Hazards, EmptySequences) {
  for (const std::string& format : PopularFormats()) {
    for (const bool sinks : {false, true}) {
      AttendCase c = Case({.format = format}, {12, 5, 5, 5, 0});
      c.sinks = sinks;
      ExpectOk(TestAttend(c));
    }
  }
}

TEST(DecodeHazards, EverySequenceIsEmpty) {
  for (const int columns : {0, 9}) {
    ExpectOk(TestAttend({.sequences = {{0}, {0}}, .spare_columns = columns}));
  }
}

// The answer is that token's value, found with the values' own strides.
TEST(DecodeHazards, SingleTokenOfEveryPair) {
  for (const std::string& format : AllFormats()) {
    ExpectOk(TestAttend(
        {.cache = {.format = format, .kv_heads = 3, .arrangement = Arrangement::kSeparate},
         .sequences = {{1}, {1}}}));
  }
}

// A tile's keys are identical, so that rounding cannot move their huge logits apart.
TEST_P(CacheHazards, RunningMaximumFollowsSteppingLogits) {
  for (int i = 0; const float step : {2.0F, -2.0F, 30.0F, -30.0F}) {
    for (const int tile : {16, 32, 64}) {
      for (const std::string& format : {std::string("bf16"), Cycle(PopularFormats(), i++)}) {
        AttendCase c = Case({.format = format, .kv_heads = 1}, {127, 128, 129, 130});
        c.edit = [=](const Site& site, std::span<float> x) {
          const int stair = site.position / tile + 1;
          if (site.role == Role::kQuery) FillAligned(x, QuerySizeFor(step, x));
          if (site.role == Role::kKey) FillAligned(x, static_cast<float>(stair));
        };
        const int stairs = 128 / tile + 1;
        c.logit_size = std::fabs(step) * static_cast<float>(stairs) / 4;
        ExpectOk(TestAttend(c));
      }
    }
  }
}

TEST_P(Hazards, SoftcapOfHugeScores) {
  for (const std::string& format : PopularFormats()) {
    AttendCase c = Case({.format = format}, {70, 12});
    c.softcap = 50;
    c.edit = [](const Site& site, std::span<float> x) {
      if (site.role == Role::kQuery) FillAligned(x, QuerySizeFor(10000, x));
      if (site.role == Role::kKey)
        FillAligned(x, site.sequence == 0 && site.position % 3 == 1 ? 1 : -1);
    };
    ExpectOk(TestAttend(c));
  }
}

// Far above them, it leaves an output too small for any float type.
TEST_P(Hazards, SinkFarAboveOrBelowTheLogits) {
  for (const float logit : {-200.0F, 200.0F}) {
    AttendCase c = Case({.format = "bf16"}, {70, 12});
    c.sinks = true;
    c.edit = [=](const Site& site, std::span<float> x) {
      if (site.role == Role::kQuery) FillAligned(x, QuerySizeFor(logit, x));
      if (site.role == Role::kKey) FillAligned(x, 1);
    };
    c.logit_size = std::fabs(logit) / 4;
    ExpectOk(TestAttend(c, {.usual = logit < 0 ? Outcome::kFinite : Outcome::kAccurate}));
  }
}

// With q = 0 and every value the same, the answer is that value and the LSE counts the keys.
TEST_P(CacheHazards, LargeSumKeepsItsPrecision) {
  constexpr int kLength = 131072;
  for (const std::string format : {"f16", "turboquant_k8v4", "turbo3"}) {
    AttendCase c = Case({.format = format, .kv_heads = 1}, {kLength});
    c.distinct_pages = 4;
    c.edit = [](const Site& site, std::span<float> x) {
      if (site.role != Role::kKey) std::ranges::fill(x, site.role == Role::kValue ? 1 : 0);
    };
    AttendProblem problem(c);
    ExpectOk(problem.Run());
    ExpectOk(problem.Check({.usual = Outcome::kAnything}));
    std::vector<double> value(c.cache.head_dim);
    problem.cache().Decode(Part::kValue, 0, 0, value);
    WorstError worst("rows and LSEs", kAttendTolerance);
    const int queries = c.sequences[0].queries;
    for (int row = 0; row < queries * c.group; ++row) {
      const int query = row / c.group;
      const auto place = [&] { return absl::StrCat("row ", row); };
      worst.Add(RelativeError(problem.out().Floats(row), value), place);
      worst.Add(AbsoluteError(problem.lse().Floats(query)[row % c.group],
                              std::log(kLength - queries + query + 1)),
                place);
    }
    ExpectOk(Labelled(problem.Label(), worst.status()));
  }
}

// The workspace holds poison, zeros, large finite floats, and then what the last run left.
TEST_P(Hazards, SameBitsWhateverTheWorkspaceHolds) {
  for (const std::string format : {"turboquant_k8v4", "turboquant_4bit_nc", "q8_0/turbo3"}) {
    AttendCase c = Case({.format = format}, {1500, 40, 0, 333});
    c.distinct_pages = 12;
    c.out_type = DType::kF32;
    AttendProblem problem(c);
    ExpectOk(problem.Run());
    ExpectOk(problem.Check());
    const auto results = [&] {
      std::vector<uint8_t> bytes;
      for (Array* array : {&problem.out(), &problem.lse()}) {
        array->Download();
        bytes.insert(bytes.end(), array->bytes().begin(), array->bytes().end());
        array->Fill(kPoison);
      }
      return bytes;
    };
    const std::vector<uint8_t> first = results();
    for (const int byte : {0x00, 0x7B, -1, -1}) {
      if (byte >= 0) problem.context().workspace().Fill(byte);
      absl::Status status = Attend(problem.cache().view(), problem.args(), problem.context().get());
      if (results() != first) status.Update(Mismatch(absl::StrCat("other bits after fill ", byte)));
      ExpectOk(Labelled(problem.Label(), status));
    }
  }
}

// What multiplies queries, keys and values.
using Gains = std::array<float, 3>;

absl::Status TestWithGains(AttendCase c, Gains gains, Outcome outcome) {
  c.edit = [=](const Site& site, std::span<float> x) {
    const float gain = gains[static_cast<int>(site.role)];
    for (float& element : x) element = std::clamp(element * gain, -1e38F, 1e38F);
  };
  return Labelled(absl::StrCat("gains ", gains[0], ",", gains[1], ",", gains[2]),
                  TestAttend(c, {.usual = outcome}));
}

// The logits stay ordinary, so the answer is as well conditioned as ever.
TEST_P(Extremes, AccurateBeyondTheRangeOfF16) {
  for (const std::string& format : CoveringFormats()) {
    AttendCase c = Case({.format = format, .kv_heads = 1}, {50});
    c.out_type = DType::kF32;
    ExpectOk(TestWithGains(c, {0x1p10F, 0x1p-10F, 0x1p-10F}, Outcome::kAccurate));
    ExpectOk(TestWithGains(c, {0x1p-10F, 0x1p10F, 0x1p10F}, Outcome::kAccurate));
    // The queries are drawn to suit the scale.
    for (const float scale : {1e-8F, 1e6F}) {
      c.scale = scale;
      ExpectOk(TestAttend(c));
    }
  }
  for (const std::string format : {"bf16", "fp8"}) {
    for (const float gain : {0x1p-24F, 0x1p24F}) {
      AttendCase c = Case({.format = format, .key_scales = {gain}, .value_scales = {gain}}, {50});
      c.out_type = DType::kF32;
      ExpectOk(TestWithGains(c, {1 / gain, gain, gain}, Outcome::kAccurate));
    }
  }
}

TEST_P(Extremes, FiniteInputGivesFiniteOutput) {
  constexpr auto kGains = std::to_array<Gains>({{1e38F, 1, 1},
                                                {1, 1e38F, 1},
                                                {0, 1, 1e38F},
                                                {1e38F, 1e38F, 1e38F},
                                                {1e5F, 1e5F, 1e5F},
                                                {1e-38F, 1e-38F, 1e-38F},
                                                {1e38F, 0, 0}});
  for (int i = 0; const std::string& format : CoveringFormats()) {
    for (const Gains gains : kGains) {
      AttendCase c = Case({.format = format, .kv_heads = 1}, {40, 3});
      c.out_type = Cycle(kFloatTypes, ++i);
      if (i % 4 == 0) c.softcap = 50;
      c.sinks = c.alibi = i % 5 == 0;
      ExpectOk(TestWithGains(c, gains, Outcome::kFinite));
    }
  }
}

TEST_P(Extremes, FiniteScalesGiveFiniteOutput) {
  for (const float scale : {1e-38F, 1e36F}) {
    AttendCase c = Case({.format = "fp8", .key_scales = {scale}, .value_scales = {scale}}, {300});
    c.out_type = DType::kF32;
    ExpectOk(TestWithGains(c, {1e38F, 1e38F, 1e38F}, Outcome::kFinite));
    c.softcap = scale < 1 ? 1e-30F : 1e38F;
    ExpectOk(TestWithGains(c, {1e38F, 1e38F, 1e38F}, Outcome::kFinite));
  }
}

// Store reports the clipping, and its tests check that.
TEST_P(Extremes, MetadataBeyondF16) {
  for (const std::string& format : CoveringFormats()) {
    AttendCase c = Case({.format = format, .kv_heads = 1}, {50, 20});
    c.edit = [](const Site& site, std::span<float> x) {
      if (site.sequence != 0) return;
      if (site.role == Role::kValue && site.position == 3) x[5] = -125000;
      if (site.role == Role::kKey && site.position == 7) FillAligned(x, QuerySizeFor(1e5F, x));
    };
    ExpectOk(TestAttend(c, {.by_sequence = {{0, Outcome::kFinite}}}));
  }
}

TEST_P(Extremes, NanStaysInItsSequence) {
  for (int i = 0; const std::string& format : PopularFormats()) {
    for (const Role role : {Role::kQuery, Role::kKey, Role::kValue}) {
      AttendCase c = Case({.format = format, .kv_heads = 1}, {40, 21, 3, 9, 20});
      c.group = Cycle(std::array{1, 4}, ++i);
      c.edit = [=](const Site& site, std::span<float> x) {
        if (site.role == role && site.sequence % 2 == 1) x[7] = NAN;
      };
      ExpectOk(TestAttend(c, {.by_sequence = {{1, Outcome::kAnything}, {3, Outcome::kAnything}}}));
    }
  }
}

}  // namespace
}  // namespace kvfold::test
