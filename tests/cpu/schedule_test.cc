// These tests plan for more threads than the machine may have.
#include "src/cpu/schedule.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "kvfold/limits.h"
#include "src/core/calls.h"
#include "src/cpu/workspace.h"
#include "src/format/codec_table.h"
#include "src/format/layout.h"

namespace kvfold::cpu {
namespace {

struct Batch {
  std::vector<int32_t> lengths = {};
  std::vector<int32_t> starts = {0};

  void Add(int length, int queries) {
    lengths.push_back(length);
    starts.push_back(starts.back() + queries);
  }

  AttendCall Call(int kv_heads, int group, int head_dim = 128) const {
    AttendCall call = {};
    call.cache.key.layout = call.cache.value.layout = MakeLayout(kCodecTable[0], head_dim);
    call.cache.kv_heads = kv_heads;
    call.cache.head_dim = head_dim;
    call.seq_lens = lengths.data();
    call.query_starts = starts.data();
    call.batch = static_cast<int>(lengths.size());
    call.tokens = starts.back();
    call.query_heads = kv_heads * group;
    call.window = kNoWindow;
    call.causal = true;
    return call;
  }
};

struct Plan {
  std::vector<Task> tasks;
  int workers;
  int partial_blocks;
};

Plan PlanOf(const AttendCall& call, int threads) {
  std::vector<std::byte> memory(Workspace(call, threads, nullptr).bytes());
  const Workspace workspace(call, threads, memory.data());
  const Schedule schedule(call, workspace);
  Plan plan = {{}, schedule.workers(), workspace.partial_blocks()};
  for (int64_t i = 0; i < schedule.tasks(); ++i) plan.tasks.push_back(schedule.TaskAt(i));
  return plan;
}

void ExpectEachRowMeetsItsKeysOnce(const AttendCall& call, const Plan& plan) {
  std::map<std::pair<int, int>, int> keys_left;  // By token and head.
  for (const Task& task : plan.tasks) {
    for (int row = 0; row < task.rows; ++row) {
      const RowPlace place = PlaceOfRow(call, task, row);
      const KeyRange visible =
          call.VisibleKeys(place.position, place.position, call.seq_lens[task.sequence]);
      const auto entry = keys_left.try_emplace({place.token, place.head},
                                               std::max(0, visible.end - visible.begin));
      entry.first->second -= std::max(
          0, std::min(visible.end, task.keys.end) - std::max(visible.begin, task.keys.begin));
    }
  }
  EXPECT_EQ(std::ssize(keys_left), call.tokens * call.query_heads);
  EXPECT_TRUE(std::ranges::all_of(keys_left, [](const auto& row) { return row.second == 0; }));
}

void ExpectEachPartHasItsOwnBlock(const Plan& plan) {
  std::set<int> taken;
  for (const Task& task : plan.tasks) {
    if (task.parts == 1) continue;
    EXPECT_LT(task.first_partial + task.part, plan.partial_blocks);
    EXPECT_TRUE(taken.insert(task.first_partial + task.part).second);
  }
}

TEST(Schedule, RandomBatches) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(trial);
    Batch batch;
    for (int i = below(6); i >= 0; --i) batch.Add(below(1 << below(21)), below(1 << below(7)));
    AttendCall call = batch.Call(1 + below(3), 1 + below(9));
    call.causal = below(2) == 0;
    if (below(3) == 0) call.window = 1 + below(5000);
    const Plan plan = PlanOf(call, 1 + below(24));
    ExpectEachRowMeetsItsKeysOnce(call, plan);
    ExpectEachPartHasItsOwnBlock(plan);
  }
}

TEST(Schedule, OneLongSequenceOfOneHeadKeepsAllThreadsBusy) {
  Batch batch;
  batch.Add(131072, 1);
  for (const int threads : {2, 16, 48}) {
    const Plan plan = PlanOf(batch.Call(1, 8), threads);
    EXPECT_EQ(plan.workers, threads);
    for (const Task& task : plan.tasks) {
      EXPECT_LE(task.keys.end - task.keys.begin, 131072 / threads / 4);
    }
  }
}

TEST(Schedule, OnlyTheLongSequenceOfARaggedBatchIsSplit) {
  Batch batch;
  batch.Add(131072, 1);
  for (int i = 0; i < 31; ++i) batch.Add(1024, 1);
  for (const Task& task : PlanOf(batch.Call(2, 4), 8).tasks) {
    EXPECT_EQ(task.parts > 1, task.sequence == 0);
  }
}

TEST(Schedule, ShortCallStaysOnTheCallingThread) {
  Batch batch;
  batch.Add(64, 1);
  EXPECT_EQ(PlanOf(batch.Call(8, 4), 16).workers, 1);
}

TEST(Workspace, StaysWithinTheLimitForAnyThreads) {
  Batch batch;
  for (int i = 0; i < kMaxBatch; ++i) batch.Add(kMaxSequenceLength, kMaxTokensPerCall / kMaxBatch);
  for (const int threads : {1, 2, 64, 4096}) {
    const Workspace workspace(batch.Call(1, kMaxHeads, kMaxHeadDim), threads, nullptr);
    EXPECT_LE(workspace.bytes(), kMaxWorkspaceBytes);
    EXPECT_GE(workspace.threads(), std::min(threads, 64));
    EXPECT_GE(workspace.partial_blocks(), threads == 1 ? 0 : workspace.threads());
  }
}

}  // namespace
}  // namespace kvfold::cpu
