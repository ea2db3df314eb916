// Seeded random cases, and a short tour of every kind of kernel.
#include <array>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backend/cases.h"
#include "tests/backend/random_cases.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

constexpr int kSeeds = 150;

TEST(StoreProperty, RandomCases) {
  for (int seed = 0; seed < 2 * kSeeds; ++seed) ExpectOk(TestStore(DrawStoreCase(seed)));
}

TEST(LoadProperty, RandomCases) {
  for (int seed = 0; seed < kSeeds; ++seed) ExpectOk(TestLoad(DrawStoreCase(seed)));
}

using Property = StepTest;
KVFOLD_FOR_ALL_STEPS(Property);

TEST_P(Property, RandomCases) {
  for (int seed = 0; seed < kSeeds; ++seed) ExpectOk(TestAttend(DrawAttendCase(GetParam(), seed)));
}

CacheSpec UnusualCache(const std::string& format, int index) {
  return {.format = format,
          .head_dim = Cycle(std::array{127, 64, 512, 80, 256, 33, 192}, index),
          .page_size = Cycle(std::array{16, 1, 7, 64, 32}, index),
          .arrangement = Cycle(AllArrangements(), index)};
}

TEST(StoreSmoke, EveryCodec) {
  for (int i = 0; const std::string& format : CoveringFormats()) {
    const StoreCase c = {.cache = UnusualCache(format, i),
                         .tokens = 7,
                         .dtype = Cycle(kFloatTypes, i),
                         .rows = Cycle(kRowPlacements, i),
                         .consecutive_slots = true,
                         .skip_every = 4};
    ExpectOk(TestStore(c));
    ExpectOk(TestLoad(c));
    ++i;
  }
}

using Smoke = StepTest;
KVFOLD_FOR_ALL_STEPS(Smoke);

TEST_P(Smoke, PopularFormats) {
  for (const std::string& format : PopularFormats()) {
    ExpectOk(TestAttend(Case({.format = format, .kv_heads = 1}, {290, 21})));
  }
}

// Each step takes every other format, and they take turns.
TEST_P(Smoke, UnusualShapesAndOptions) {
  const int step = static_cast<int>(GetParam());
  const std::vector<std::string> formats = CoveringFormats();
  for (int i = step % 2; i < std::ssize(formats); i += 2) {
    AttendCase c = Case(UnusualCache(formats[i], i + step), {110, 0, 19});
    c.group = Cycle(std::array{7, 1, 12}, i);
    c.portable = (i + step) % 4 == 0;
    if (i % 3 == 0) {
      c.window = 50;
      c.softcap = 3;
      c.sinks = c.alibi = c.strided = true;
    }
    ExpectOk(TestAttend(c));
  }
}

}  // namespace
}  // namespace kvfold::test
