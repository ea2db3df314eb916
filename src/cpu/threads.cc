#include "src/cpu/threads.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <thread>

#include "absl/functional/function_ref.h"
#include "hwy/contrib/thread_pool/thread_pool.h"

namespace kvfold::cpu {
namespace {

// About what it costs to wake a sleeping thread.
constexpr double kLeastNanosecondsPerWorker = 50e3;
constexpr int kRangesPerWorker = 8;

int CountCores() {
  cpu_set_t cores;
  if (sched_getaffinity(getpid(), sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

std::atomic<bool> pool_taken = false;
// Guarded by pool_taken. Never deleted, so that calls still work while the process exits.
hwy::ThreadPool* pool = nullptr;

// A forked child has none of the pool's threads, so it makes another pool.
void AbandonPool() {
  pool = nullptr;
  pool_taken.store(false, std::memory_order_release);
}

bool TryTakePool() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, AbandonPool);
  if (pool_taken.exchange(true, std::memory_order_acquire)) return false;
  if (pool == nullptr) pool = new hwy::ThreadPool(UsableThreads(0));
  return true;
}

}  // namespace

int UsableThreads(int requested) {
  static const int cores = CountCores();
  return requested == 0 ? cores : std::min(requested, cores);
}

int WorkersFor(double nanoseconds, int threads) {
  return static_cast<int>(std::clamp<double>(nanoseconds / kLeastNanosecondsPerWorker, 1, threads));
}

void ParallelFor(int64_t tasks, int workers, absl::FunctionRef<void(int64_t, int)> body) {
  if (tasks <= 1 || workers <= 1 || !TryTakePool()) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  // The pool's own work stealing would use all of its threads, whatever `workers` says.
  std::atomic<int64_t> next_task = 0;
  std::atomic<int> next_worker = 0;
  pool->Run(0, pool->NumWorkers(), [&](uint64_t /*task*/, size_t /*thread*/) {
    const int worker = next_worker.fetch_add(1, std::memory_order_relaxed);
    if (worker >= workers) return;
    const auto take = [&] { return next_task.fetch_add(1, std::memory_order_relaxed); };
    for (int64_t task = take(); task < tasks; task = take()) body(task, worker);
  });
  pool_taken.store(false, std::memory_order_release);
}

void ParallelRanges(int64_t items, double nanoseconds_per_item, int requested_threads,
                    absl::FunctionRef<void(int64_t, int64_t)> body) {
  const int workers = WorkersFor(static_cast<double>(items) * nanoseconds_per_item,
                                 UsableThreads(requested_threads));
  const int64_t ranges = std::min<int64_t>(items, workers == 1 ? 1 : workers * kRangesPerWorker);
  ParallelFor(ranges, workers, [&](int64_t range, int /*worker*/) {
    body(items * range / ranges, items * (range + 1) / ranges);
  });
}

}  // namespace kvfold::cpu
