#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>

#include "absl/strings/str_cat.h"
#include "src/core/calls.h"
#include "src/cpu/attend_job.h"
#include "src/cpu/backend.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/dispatch.h"
#include "src/cpu/schedule.h"
#include "src/cpu/threads.h"
#include "src/cpu/workspace.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "src/cpu/attend.cc"
#include "hwy/foreach_target.h"  // Must precede highway.h.
#include "hwy/highway.h"
#include "src/cpu/accumulator-inl.h"
#include "src/cpu/balance-inl.h"
#include "src/cpu/partial-inl.h"
#include "src/cpu/scorer-inl.h"
#include "src/cpu/softmax-inl.h"
#include "src/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// Sums restart after this many keys, which bounds their rounding error.
constexpr int kKeysPerSpan = 1 << 16;

class TaskRunner {
 public:
  TaskRunner(const AttendJob& job, const Task& task, int worker)
      : job_(job),
        call_(job.call),
        task_(task),
        scratch_(job.workspace.ScratchOf(worker)),
        length_(call_.seq_lens[task.sequence]),
        padded_dim_(RoundUp(call_.cache.head_dim, kLanes)) {}

  void Run() const {
    const PartialBlock result = task_.parts == 1 ? scratch_.result : Part(task_.part);
    std::fill_n(result.masses, task_.rows, Mass());
    const int tail_begin = length_ - call_.TailOf(task_.sequence).size();
    const KeyRange cached = {task_.keys.begin, std::min(task_.keys.end, tail_begin)};
    const KeyRange exact = {std::max(task_.keys.begin, tail_begin), task_.keys.end};
    if (cached.begin < cached.end) AttendTo(CacheSource(), job_.keys, job_.values, cached, result);
    if (exact.begin < exact.end)
      AttendTo(TailSource(tail_begin), job_.tail, job_.tail, exact, result);

    if (task_.parts > 1) {
      const std::atomic_ref finished(*Part(0).finished_parts);
      if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 < task_.parts) return;
    }
    Finish(task_.parts == 1 ? result : Part(0));
  }

 private:
  PartialBlock Part(int part) const { return job_.workspace.PartialAt(task_.first_partial + part); }

  Source CacheSource() const {
    const auto stream = [&](const Side& side) -> Stream {
      return {side.Vector(0, task_.kv_head, 0), side.page_stride, side.token_stride,
              side.layout.bytes, side.Scale(task_.kv_head)};
    };
    return {.keys = stream(call_.cache.key),
            .values = stream(call_.cache.value),
            .pages = call_.page_table + task_.sequence * call_.page_table_stride,
            .page_size = call_.cache.page_size,
            .first_position = 0,
            .interleaved = call_.cache.slot_bytes != 0,
            .balanced = call_.cache.balance.IsPresent()};
  }

  Source TailSource(int first_position) const {
    static constexpr int32_t kOnlyPage = 0;
    const auto stream = [&](const ConstRows& rows) -> Stream {
      const std::byte* first = rows.Row(call_.TailOf(task_.sequence).begin, task_.kv_head);
      return {reinterpret_cast<const uint8_t*>(first), 0, rows.token_stride, job_.tail.layout.bytes,
              1};
    };
    return {.keys = stream(call_.tail_keys),
            .values = stream(call_.tail_values),
            .pages = &kOnlyPage,
            .page_size = std::numeric_limits<int>::max(),
            .first_position = first_position,
            .interleaved = false,
            .balanced = false};
  }

  void StartRow(const Source& source, int row, Scorer& scorer) const {
    const RowPlace place = PlaceOfRow(call_, task_, row);
    RowState& state = scratch_.rows[row];
    state.position = place.position;
    state.slope = call_.alibi == nullptr ? 0 : call_.alibi[place.head];
    state.logit_shift = 0;
    const auto set_query = [&](const std::byte* query, DType dtype) HWY_ATTR {
      scorer.SetQuery(row, query, dtype, call_.cache.head_dim,
                      double{call_.scale} * source.keys.scale);
    };
    const std::byte* query = call_.queries.Row(place.token, place.head);
    const DType dtype = call_.queries.dtype;
    if (!source.balanced) return set_query(query, dtype);
    Balancer balancer(call_.cache, task_.kv_head);
    state.logit_shift = Saturate(balancer.DotOffset(query, dtype) * call_.scale, kLogitLimit);
    set_query(balancer.BalanceQuery(query, dtype), DType::kF32);
  }

  HWY_NOINLINE void AttendTo(const Source& source, const ChunkFormat& keys,
                             const ChunkFormat& values, KeyRange range,
                             const PartialBlock& result) const {
    Scorer scorer(keys, scratch_, task_.rows);
    const Accumulator accumulator(values, scratch_, task_.rows);
    for (int row = 0; row < task_.rows; ++row) StartRow(source, row, scorer);

    for (int begin = range.begin; begin < range.end; begin += kKeysPerSpan) {
      const int end = std::min(begin + kKeysPerSpan, range.end);
      const Softmax softmax(call_, scratch_, task_.rows, length_);
      for (TileWalker walker(source, begin, end, scratch_.lines); walker.Advance();) {
        const bool in_integers = scorer.ChooseIntegers(walker.tile());
        Prefetcher prefetcher =
            walker.PrefetcherOfNext(TicksPerTile(keys, task_.rows, in_integers) +
                                    TicksPerTile(values, task_.rows, !values.IsFloat()));
        scorer.Score(walker.tile(), in_integers, prefetcher);
        softmax.Weigh(walker.tile());
        accumulator.Add(walker.tile(), prefetcher);
      }

      for (int row = 0; row < task_.rows; ++row) {
        const Mass mass = softmax.MassOfRow(row);
        if (mass.sum == 0) continue;
        HWY_ALIGN std::array<float, kMaxHeadDim> mean;
        accumulator.Mean(row, softmax.SumOfWeights(row), mean.data());
        if (source.values.scale != 1) Scale(mean.data(), padded_dim_, source.values.scale);
        Absorb(mass, mean.data(), padded_dim_, result.masses[row], MeanOf(result, row));
      }
    }
  }

  float* MeanOf(const PartialBlock& block, int row) const {
    return block.means + row * scratch_.columns;
  }

  // Merges the other parts into the first, always in the same order, and writes the rows.
  // oracle[attend-sinks]: triton_attention_helpers.py:129-138
  void Finish(const PartialBlock& total) const {
    for (int part = 1; part < task_.parts; ++part) {
      const PartialBlock other = Part(part);
      for (int row = 0; row < task_.rows; ++row) {
        Absorb(other.masses[row], MeanOf(other, row), padded_dim_, total.masses[row],
               MeanOf(total, row));
      }
    }
    for (int row = 0; row < task_.rows; ++row) {
      const RowPlace place = PlaceOfRow(call_, task_, row);
      if (call_.sinks != nullptr) {
        Absorb(MassOf(call_.sinks[place.head]), nullptr, padded_dim_, total.masses[row],
               MeanOf(total, row));
      }
      WriteResult(total.masses[row], MeanOf(total, row), call_.cache.head_dim, call_.out, call_.lse,
                  place.token, place.head);
    }
  }

  const AttendJob& job_;
  const AttendCall& call_;
  const Task& task_;
  Scratch scratch_;
  int length_;
  int padded_dim_;
};

void RunTask(const AttendJob& job, const Task& task, int worker) {
  TaskRunner(job, task, worker).Run();
}

int64_t Target() { return HWY_TARGET; }

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvfold::cpu {

namespace {

HWY_EXPORT(RunTask);
HWY_EXPORT(Target);

Workspace WorkspaceOf(const AttendCall& call, const Execution& execution) {
  return {call, UsableThreads(execution.threads), execution.workspace};
}

}  // namespace

int64_t WorkspaceBytes(const AttendCall& call, const Execution& execution) {
  return WorkspaceOf(call, execution).bytes();
}

std::string KernelName(const AttendCall& call, const Execution& execution) {
  const auto arithmetic = [](const Side& side) {
    return IsFloat(side.layout.family) ? "f32" : "int16";
  };
  const int threads = WorkspaceOf(call, execution).threads();
  return absl::StrCat("cpu ", hwy::TargetName(KVFOLD_DISPATCH(Target, execution)()), " tiled, ",
                      arithmetic(call.cache.key), " keys, ", arithmetic(call.cache.value),
                      " values, ", threads, threads == 1 ? " thread" : " threads");
}

void Attend(const AttendCall& call, const Execution& execution) {
  const Workspace workspace = WorkspaceOf(call, execution);
  const Schedule schedule(call, workspace);
  const AttendJob job = {.call = call,
                         .workspace = workspace,
                         .keys = MakeChunkFormat(call.cache.key.layout, Role::kKeys),
                         .values = MakeChunkFormat(call.cache.value.layout, Role::kValues),
                         .tail = MakeChunkFormat(call.tail_keys.dtype, call.cache.head_dim)};
  ParallelFor(schedule.tasks(), schedule.workers(), [&](int64_t index, int worker) {
    KVFOLD_DISPATCH(RunTask, execution)(job, schedule.TaskAt(index), worker);
  });
}

}  // namespace kvfold::cpu
#endif  // HWY_ONCE
