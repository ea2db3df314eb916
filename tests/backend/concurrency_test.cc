// Calls from several threads at once.
#include <array>
#include <functional>
#include <list>
#include <string>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "kvfold/store.h"
#include "tests/backend/cases.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

constexpr int kThreads = 4;
constexpr int kRounds = 4;

void OnEachThread(const std::function<void(int thread)>& work) {
  std::array<std::jthread, kThreads> threads;
  for (int i = 0; i < kThreads; ++i) threads[i] = std::jthread(work, i);
}

using Concurrency = StepTest;
KVFOLD_FOR_CACHED_STEPS(Concurrency);

// Each has its own workspace and outputs, but they all read the first one's cache.
TEST_P(Concurrency, CallsShareACache) {
  std::list<AttendProblem> problems;
  for (int i = 0; i < kThreads; ++i) {
    AttendCase c = Case({.format = "turboquant_4bit_nc"}, {2500, 40});
    c.distinct_pages = 5;
    c.threads = i;
    AttendProblem& problem = problems.emplace_back(c);
    RequireOk(problem.context().Plan(problem.cache().view(), problem.args()));
  }
  const CacheView shared = problems.front().cache().view();
  OnEachThread([&](int thread) {
    AttendProblem& problem = *std::next(problems.begin(), thread);
    for (int round = 0; round < kRounds; ++round) {
      ExpectOk(Attend(shared, problem.args(), problem.context().get()));
    }
  });
  for (AttendProblem& problem : problems) ExpectOk(problem.Check());
}

// Slots of odd size lie next to those of other threads, and all add to one count.
TEST(StoreConcurrency, CallsShareACacheAndItsCounters) {
  constexpr int kShare = 150;
  StoreProblem problem({.cache = {.head_dim = 127},
                        .tokens = kThreads * kShare,
                        .edit = [](Part, int token, int, std::span<float> x) {
                          if (token % 2 == 0) x[0] = 1e6F;
                        }});
  const CacheView view = problem.cache().view();
  OnEachThread([&](int thread) {
    const auto share = [&](const Tensor& all) { return Slice(all, 0, thread * kShare, kShare); };
    ExpectOk(Store(view, share(problem.inputs().tensor(Part::kKey)),
                   share(problem.inputs().tensor(Part::kValue)), share(problem.slot_tensor()),
                   problem.context().get()));
  });
  ExpectOk(problem.CheckStore());
  OnEachThread([&](int thread) {
    const auto share = [&](const Tensor& all) { return Slice(all, 0, thread * kShare, kShare); };
    ExpectOk(Load(view, share(problem.slot_tensor()), share(problem.loaded().tensor(Part::kKey)),
                  share(problem.loaded().tensor(Part::kValue)), problem.context().get()));
  });
  ExpectOk(problem.CheckLoad());
}

}  // namespace
}  // namespace kvfold::test
