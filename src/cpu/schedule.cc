#include "src/cpu/schedule.h"

#include <algorithm>
#include <cstdint>

#include "src/core/calls.h"
#include "src/cpu/sizes.h"
#include "src/cpu/threads.h"
#include "src/cpu/workspace.h"

namespace kvfold::cpu {
namespace {

// Costs are counted in keys times rows. Reading a slot costs about as much as this many rows,
constexpr int kRowsPerRead = 3;
// and starting and finishing a task as much as this many keys.
constexpr int kKeysPerTask = 48;
constexpr double kNanosecondsPerCostAndElement = 0.025;
constexpr int kLeastKeysPerPart = 512;

int RowsOfSequence(const AttendCall& call, int sequence) {
  return call.QueriesOf(sequence).size() * call.GroupSize();
}

int BlocksOf(const AttendCall& call, int sequence) {
  return CeilDiv(RowsOfSequence(call, sequence), kBlockRows);
}

// A whole block, before it is split into parts.
Task BlockTask(const AttendCall& call, int sequence, int block) {
  Task task = {};
  task.sequence = sequence;
  task.first_row = block * kBlockRows;
  task.rows = std::min(RowsOfSequence(call, sequence) - task.first_row, kBlockRows);
  task.keys =
      call.VisibleKeys(PlaceOfRow(call, task, 0).position,
                       PlaceOfRow(call, task, task.rows - 1).position, call.seq_lens[sequence]);
  task.keys.end = std::max(task.keys.begin, task.keys.end);
  return task;
}

// A sequence's work, judged by its middle block.
struct Workload {
  int64_t blocks = 0;  // Of all KV heads.
  int keys = 0;
  int64_t cost_per_block = 0;
};

Workload WorkloadOf(const AttendCall& call, int sequence) {
  const int blocks = BlocksOf(call, sequence);
  if (blocks == 0) return {};
  const Task task = BlockTask(call, sequence, (blocks - 1) / 2);
  const int keys = task.keys.end - task.keys.begin;
  return {.blocks = int64_t{blocks} * call.cache.kv_heads,
          .keys = keys,
          .cost_per_block = int64_t{keys + kKeysPerTask} * (task.rows + kRowsPerRead)};
}

}  // namespace

// oracle[decode-head-groups]: triton_turboquant_decode.py:91-91
RowPlace PlaceOfRow(const AttendCall& call, const Task& task, int row) {
  const RowRange queries = call.QueriesOf(task.sequence);
  const int group = call.GroupSize();
  const int token = queries.begin + (task.first_row + row) / group;
  return {.token = token,
          .head = task.kv_head * group + (task.first_row + row) % group,
          .position = call.seq_lens[task.sequence] - (queries.end - token)};
}

Schedule::Schedule(const AttendCall& call, const Workspace& workspace)
    : call_(call), starts_(workspace.sequence_starts()) {
  int64_t cost = 0;
  for (int sequence = 0; sequence < call.batch; ++sequence) {
    const Workload work = WorkloadOf(call, sequence);
    cost += work.blocks * work.cost_per_block;
  }
  workers_ =
      WorkersFor(static_cast<double>(cost) * call.cache.head_dim * kNanosecondsPerCostAndElement,
                 workspace.threads());

  // No part is cheaper than this, so the partial blocks suffice.
  const int64_t part_cost =
      workers_ == 1 ? cost : CeilDiv<int64_t>(cost, workspace.partial_blocks());
  SequenceStart next = {};
  for (int sequence = 0; sequence < call.batch; ++sequence) {
    starts_[sequence] = next;
    const Workload work = WorkloadOf(call, sequence);
    if (work.blocks == 0) continue;
    const int64_t parts = std::max<int64_t>(
        1, std::min<int64_t>(work.cost_per_block / part_cost, work.keys / kLeastKeysPerPart));
    next.task += work.blocks * parts;
    if (parts > 1) next.partial += static_cast<int>(work.blocks * parts);
  }
  starts_[call.batch] = next;
  for (int i = 0; i < next.partial; ++i) *workspace.PartialAt(i).finished_parts = 0;
}

Task Schedule::TaskAt(int64_t index) const {
  const SequenceStart* after = std::partition_point(
      starts_, starts_ + call_.batch, [&](SequenceStart start) { return start.task <= index; });
  const SequenceStart start = after[-1];
  const auto sequence = static_cast<int>(after - 1 - starts_);
  const int blocks = BlocksOf(call_, sequence);
  const auto parts = static_cast<int>((after->task - start.task) / blocks / call_.cache.kv_heads);
  const auto unit = static_cast<int>((index - start.task) / parts);

  // Later queries see more keys, so they go first.
  Task task = BlockTask(call_, sequence, blocks - 1 - unit % blocks);
  task.kv_head = unit / blocks;
  task.part = static_cast<int>((index - start.task) % parts);
  task.parts = parts;
  task.first_partial = start.partial + unit * parts;
  const KeyRange all = task.keys;
  const int share = RoundUp(CeilDiv(all.end - all.begin, parts), kTileTokens);
  task.keys = {std::min(all.begin + task.part * share, all.end),
               std::min(all.begin + (task.part + 1) * share, all.end)};
  return task;
}

}  // namespace kvfold::cpu
