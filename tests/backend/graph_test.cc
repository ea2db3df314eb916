// Calls captured in a CUDA graph once, and replayed on other contents.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kvfold/attend.h"
#include "src/core/status_macros.h"
#include "tests/backend/cases.h"
#include "tests/backend/late_writer.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

void RequireSuccess(cudaError_t error) {
  if (error != cudaSuccess) RequireOk(absl::InternalError(cudaGetErrorString(error)));
}

// Capture fails if a call allocates, waits, or uses a stream other than its context's.
class Graph {
 public:
  Graph(Context& context, const std::function<absl::Status()>& calls) : context_(context) {
    RequireSuccess(cudaStreamCreate(&stream_));
    context.stream = stream_;
    RequireSuccess(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    const absl::Status status = calls();
    const cudaError_t ended = cudaStreamEndCapture(stream_, &graph_);
    RequireOk(status);
    RequireSuccess(ended);
    RequireSuccess(cudaGraphInstantiate(&executable_, graph_));
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    context_.stream = nullptr;
    cudaGraphExecDestroy(executable_);
    cudaGraphDestroy(graph_);
    cudaStreamDestroy(stream_);
  }

  void Replay() { RequireSuccess(cudaGraphLaunch(executable_, stream_)); }

 private:
  Context& context_;
  cudaStream_t stream_ = nullptr;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

Graph CaptureAttend(AttendProblem& problem) {
  Context& context = problem.context().get();
  const CacheView view = problem.cache().view();
  RequireOk(problem.context().Plan(view, problem.args()));
  return {context, [&] { return Attend(view, problem.args(), context); }};
}

// The first batch is the largest. The graph is captured on the last, and replayed on each.
void ExpectReplaysFollow(AttendCase c, const std::vector<std::vector<Sequence>>& batches) {
  c.sequences = batches.front();
  for (const bool portable : {false, true}) {
    c.portable = portable;
    AttendProblem problem(c);
    problem.Redraw(batches.back());
    Graph graph = CaptureAttend(problem);
    for (const std::vector<Sequence>& batch : batches) {
      problem.Redraw(batch);
      graph.Replay();
      ExpectOk(problem.Check());
    }
  }
}

using Graphs = StepTest;
KVFOLD_FOR_ALL_STEPS(Graphs);

TEST_P(Graphs, ReplayWithOtherLengths) {
  for (const std::string format : {"turboquant_k8v4", "q4_0/turbo3"}) {
    const auto with = [&](const std::vector<int>& lengths) {
      return Case({.format = format, .kv_heads = 1}, lengths);
    };
    ExpectReplaysFollow(with({}), {with({1000, 300, 77}).sequences, with({17, 900, 0}).sequences,
                                   with({1, 1, 1}).sequences});
  }
}

TEST(DecodeDraftGraphs, ReplayWithOtherQueryStarts) {
  ExpectReplaysFollow({}, {{{1000, 4}, {1000, 4}, {1000, 4}},
                           {{70, 1}, {300, 8}, {20, 0}},
                           {{70, 0}, {5, 0}, {20, 0}},
                           {{1, 4}, {1, 4}, {1, 4}}});
}

void ExpectDecodeCanBecomePrefill(Tail tail) {
  ExpectReplaysFollow({.tail = tail, .spare_columns = 10}, {{{400, 40}, {400, 40}, {400, 40}},
                                                            {{70, 1}, {300, 118}, {20, 1}},
                                                            {{120, 120}, {5, 0}, {20, 0}},
                                                            {{90, 4}, {1, 1}, {33, 2}}});
}

TEST(PrefillGraphs, ReplayWithOtherQueryStarts) { ExpectDecodeCanBecomePrefill(Tail::kNone); }
TEST(TailPrefillGraphs, ReplayWithOtherQueryStarts) {
  ExpectDecodeCanBecomePrefill(Tail::kNewTokens);
}

TEST_P(Graphs, ReplayWithOtherScales) {
  AttendProblem problem(
      Case({.format = "fp8", .key_scales = {1, 1}, .value_scales = {1}}, {150, 20}));
  Graph graph = CaptureAttend(problem);
  for (const float scale : {1.0F, 0.25F, 1.25F}) {
    problem.cache().SetScales(Part::kKey, {scale, 0.75F});
    problem.cache().SetScales(Part::kValue, {2 * scale});
    graph.Replay();
    ExpectOk(problem.Check());
  }
}

// The input holds stale numbers when the call's first kernel starts, and its own once the kernel
// before has ended.
void ExpectLateWriteIsSeen(AttendProblem& problem, Array& input,
                           const std::vector<int64_t>& stale) {
  Array truth(DType::kU8, {std::ssize(input.bytes())});
  std::ranges::copy(input.bytes(), truth.bytes().begin());
  truth.Upload();
  Context& context = problem.context().get();
  const CacheView view = problem.cache().view();
  RequireOk(problem.context().Plan(view, problem.args()));
  Graph graph(context, [&] {
    RequireSuccess(LaunchLateCopy(input.tensor().data, truth.tensor().data, truth.bytes().size(),
                                  static_cast<cudaStream_t>(context.stream)));
    return Attend(view, problem.args(), context);
  });
  input.WriteInts(stale);
  problem.out().Fill(kPoison);
  graph.Replay();
  input.Download();
  ExpectOk(problem.Check());
}

TEST_P(Graphs, SeeWhatThePreviousKernelWritesLate) {
  for (const CacheSpec& cache :
       {CacheSpec{.format = "turboquant_4bit_nc", .kv_heads = 1, .page_size = 5},
        CacheSpec{.format = "turboquant_4bit_nc", .kv_heads = 2},
        CacheSpec{
            .format = "turboquant_k8v4", .kv_heads = 8, .arrangement = Arrangement::kTokenMajor}}) {
    AttendCase c = Case(cache, {3000, 40, 700});
    c.padding_rows = 1;  // So that there are query_starts.
    AttendProblem problem(c);
    for (const std::vector<int64_t>& stale :
         {std::vector<int64_t>{2999, 40, 700}, {0, 0, 0}, {16, 3000, 3000}, {-5, 1 << 30, 700}}) {
      ExpectLateWriteIsSeen(problem, problem.seq_lens(), stale);
    }
    ExpectLateWriteIsSeen(problem, problem.query_starts(), {0, 2, 3, 4});
    ExpectLateWriteIsSeen(problem, problem.query_starts(), {9, -1, 3, 1 << 30});
    for (const int64_t page : {0, 1 << 30}) {
      ExpectLateWriteIsSeen(problem, problem.page_table(),
                            std::vector<int64_t>(problem.pages().size(), page));
    }
  }
}

// Load follows Store with no wait between them, so it also shows that it sees Store's bytes.
TEST(StoreGraphs, ReplayWithOtherScalesAndSlots) {
  StoreProblem problem(
      {.cache = {.format = "fp8", .key_scales = {1, 1}, .value_scales = {1}}, .tokens = 300});
  Graph graph(problem.context().get(), [&] {
    KVFOLD_RETURN_IF_ERROR(problem.Store());
    return problem.Load();
  });
  for (int token = 0; const float scale : {1.0F, 0.25F, 3.0F}) {
    problem.cache().SetScales(Part::kKey, {scale, 0.75F});
    problem.cache().SetScales(Part::kValue, {2 * scale});
    problem.SetSlot(token++, -1);
    problem.cache().arrays()[0].Fill(kPoison);
    graph.Replay();
    ExpectOk(problem.CheckStore());
    ExpectOk(problem.CheckLoad());
  }
}

}  // namespace
}  // namespace kvfold::test
