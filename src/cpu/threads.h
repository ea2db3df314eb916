// The process's one thread pool.
#ifndef SRC_CPU_THREADS_H_
#define SRC_CPU_THREADS_H_

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace kvfold::cpu {

// `requested`, limited to the cores that the process could run on at the first call. 0 means all.
int UsableThreads(int requested);

// How many of `threads` are worth waking for work that takes one core about this long.
int WorkersFor(double nanoseconds, int threads);

// Runs body(task, worker) for each task in [0, tasks), starting them in that order. `worker` is
// below `workers`, and no two tasks have the same one at the same time. While another call has the
// pool, the tasks run on the calling thread.
void ParallelFor(int64_t tasks, int workers, absl::FunctionRef<void(int64_t, int)> body);

// Runs body(begin, end) over runs of items that cover [0, items).
void ParallelRanges(int64_t items, double nanoseconds_per_item, int requested_threads,
                    absl::FunctionRef<void(int64_t, int64_t)> body);

}  // namespace kvfold::cpu

#endif  // SRC_CPU_THREADS_H_
