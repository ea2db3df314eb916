// The property tests on each instruction set that both this build and this processor have.
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "tests/backend/cases.h"
#include "tests/backend/random_cases.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

// The seeds follow those of property_test.cc, so that the best target sees new cases too.
void ExpectOkOnEachTarget(int cases, const std::function<absl::Status(uint64_t seed)>& test) {
  constexpr int kFirstSeed = 1000;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int seed = kFirstSeed; seed < kFirstSeed + cases; ++seed) {
      ExpectOk(Labelled(hwy::TargetName(target), test(seed)));
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

template <typename Case>
Case Dispatched(Case c) {
  c.portable = false;
  return c;
}

TEST(StoreTargets, RandomCases) {
  ExpectOkOnEachTarget(60,
                       [](uint64_t seed) { return TestStore(Dispatched(DrawStoreCase(seed))); });
}

TEST(LoadTargets, RandomCases) {
  ExpectOkOnEachTarget(40, [](uint64_t seed) { return TestLoad(Dispatched(DrawStoreCase(seed))); });
}

using Targets = StepTest;
KVFOLD_FOR_ALL_STEPS(Targets);

TEST_P(Targets, RandomCases) {
  ExpectOkOnEachTarget(
      30, [](uint64_t seed) { return TestAttend(Dispatched(DrawAttendCase(GetParam(), seed))); });
}

// Without this, the tests above might run one target many times.
TEST(DecodeTargets, EachHasItsOwnKernel) {
  std::set<std::string> kernels;
  ExpectOkOnEachTarget(1, [&](uint64_t /*seed*/) {
    AttendProblem problem({.sequences = {{.length = 40}}});
    const absl::Status status = problem.Run();
    kernels.insert(problem.context().kernel());
    return status.ok() ? problem.Check() : status;
  });
  EXPECT_EQ(kernels.size(), hwy::SupportedAndGeneratedTargets().size());
}

}  // namespace
}  // namespace kvfold::test
