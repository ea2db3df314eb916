#include "src/cpu/threads.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace kvfold::cpu {
namespace {

// Whether every task ran once, and no worker was out of range or shared.
bool RunsEachTaskOnce(int tasks, int workers) {
  std::vector<int> runs(tasks);
  std::vector<std::atomic<bool>> busy(workers);
  std::atomic<bool> misused = false;
  ParallelFor(tasks, workers, [&](int64_t task, int worker) {
    if (worker < 0 || worker >= workers || busy[worker].exchange(true)) {
      misused = true;
      return;
    }
    ++runs[task];
    busy[worker] = false;
  });
  return !misused && runs == std::vector<int>(tasks, 1);
}

// Whether as many tasks as there are cores were all running at one time.
bool RunsOnEveryCore() {
  const int cores = UsableThreads(0);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  std::atomic<int> started = 0;
  std::atomic<bool> timed_out = false;
  ParallelFor(cores, cores, [&](int64_t /*task*/, int /*worker*/) {
    ++started;
    while (started < cores && !timed_out) {
      std::this_thread::yield();
      if (std::chrono::steady_clock::now() > deadline) timed_out = true;
    }
  });
  return !timed_out;
}

TEST(Threads, RequestsAreLimitedToTheCores) {
  EXPECT_GE(UsableThreads(0), 1);
  EXPECT_EQ(UsableThreads(1), 1);
  EXPECT_EQ(UsableThreads(1 << 20), UsableThreads(0));
}

TEST(Threads, OnlyLongWorkWakesWorkers) {
  EXPECT_EQ(WorkersFor(0, 16), 1);
  EXPECT_EQ(WorkersFor(10e3, 16), 1);
  EXPECT_EQ(WorkersFor(1e18, 16), 16);
}

TEST(Threads, EachTaskRunsOnce) {
  for (const int tasks : {0, 1, 2, 3, 1000}) {
    for (const int workers : {1, 2, 64}) {
      EXPECT_TRUE(RunsEachTaskOnce(tasks, workers)) << tasks << " tasks, " << workers << " workers";
    }
  }
}

TEST(Threads, EveryCoreTakesPart) { EXPECT_TRUE(RunsOnEveryCore()); }

TEST(Threads, RangesCoverEachItemOnce) {
  for (const int items : {0, 1, 7, 1001}) {
    for (const double nanoseconds : {1.0, 1e6}) {
      std::vector<int> visits(items);
      ParallelRanges(items, nanoseconds, 0, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item) ++visits[item];
      });
      EXPECT_EQ(visits, std::vector<int>(items, 1));
    }
  }
}

TEST(Threads, CallsMayOverlap) {
  std::atomic<int> failures = 0;
  std::vector<std::jthread> callers;
  callers.reserve(4);
  for (int i = 0; i < 4; ++i) {
    callers.emplace_back([&] {
      for (int call = 0; call < 20; ++call) failures += RunsEachTaskOnce(100, 2) ? 0 : 1;
    });
  }
  callers.clear();
  EXPECT_EQ(failures, 0);
}

TEST(Threads, IdleWorkersSleep) {
  ASSERT_TRUE(RunsOnEveryCore());
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(400));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);
}

// ThreadSanitizer does not support threads in the child of a process that has some.
#ifndef __SANITIZE_THREAD__
bool ChildRunsOnEveryCore() {
  const pid_t child = fork();
  if (child == 0) {
    alarm(40);  // Waiting for the parent's threads would never end.
    _exit(RunsOnEveryCore() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(Threads, ForkedChildGetsItsOwnPool) {
  ASSERT_TRUE(RunsOnEveryCore());
  EXPECT_TRUE(ChildRunsOnEveryCore());
}

TEST(Threads, ForkDuringAnotherThreadsCall) {
  std::atomic<bool> is_inside = false;
  std::atomic<bool> may_finish = false;
  const std::jthread caller([&] {
    ParallelFor(2, 2, [&](int64_t /*task*/, int /*worker*/) {
      is_inside = true;
      is_inside.notify_all();
      may_finish.wait(false);
    });
  });
  is_inside.wait(false);
  EXPECT_TRUE(ChildRunsOnEveryCore());
  may_finish = true;
  may_finish.notify_all();
}
#endif

}  // namespace
}  // namespace kvfold::cpu
