// Indices and scales out of range. The CPU refuses the call before it writes. A GPU cannot know in
// time, so it skips the access, gives NaN and sets a fault bit.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kvfold/health.h"
#include "src/core/status_macros.h"
#include "tests/backend/cases.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/refusal.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

constexpr int64_t kIntMax = std::numeric_limits<int32_t>::max();
constexpr int64_t kIntMin = std::numeric_limits<int32_t>::min();
constexpr std::array kBadScales = {0.0F, -1.0F, INFINITY, NAN};

absl::Status TestBadAttend(AttendProblem& problem, std::string_view argument, double value,
                           const Expectation& on_gpu) {
  const std::string label = absl::StrCat(argument, " holds ", value);
  absl::Status status = problem.Run();
  if (TestDevice().is_cuda() && status.ok()) return Labelled(label, problem.Check(on_gpu));
  if (!TestDevice().is_cuda()) {
    status = CheckRefused(status, argument, {&problem.out(), 1});
    status.Update(CheckUnwritten({&problem.lse(), 1}));
  }
  return Labelled(label, Labelled(problem.Label(), status));
}

void SetEntry(Array& array, int64_t row, int64_t column, int64_t value) {
  reinterpret_cast<int32_t*>(array.Row(row).data())[column] = static_cast<int32_t>(value);
  array.Upload();
}

class BadContents : public StepTest {
 protected:
  // The middle sequence is long enough to be split, and all its queries see its first 20 pages.
  static AttendCase ThreeSequences(const std::string& format = "turboquant_k8v4") {
    AttendCase c = Case({.format = format, .kv_heads = 1}, {45, 500, 21});
    c.distinct_pages = 9;
    return c;
  }
};
KVFOLD_FOR_ALL_STEPS(BadContents);

TEST_P(BadContents, Pages) {
  for (int i = 0; const int64_t page : {int64_t{-1}, int64_t{9}, kIntMax, kIntMin}) {
    for (const int column : {0, 19}) {
      AttendCase c = ThreeSequences(Cycle(PopularFormats(), i));
      c.portable = ++i % 3 == 0;
      AttendProblem problem(c);
      SetEntry(problem.page_table(), 1, column, page);
      ExpectOk(TestBadAttend(problem, "page_table", static_cast<double>(page),
                             {.by_sequence = {{1, Outcome::kNan}}, .faults = Health::kBadPage}));
    }
  }
}

TEST_P(BadContents, Lengths) {
  const AttendCase c = ThreeSequences();
  const int64_t capacity = AttendProblem(c).args().page_table.shape[1] * c.cache.page_size;
  for (const int64_t length :
       {int64_t{-1}, capacity + c.TailRows(c.sequences[1]) + 1, kIntMax, kIntMin}) {
    AttendProblem problem(c);
    SetEntry(problem.seq_lens(), 0, 1, length);
    ExpectOk(TestBadAttend(problem, "seq_lens", static_cast<double>(length),
                           {.by_sequence = {{1, Outcome::kNan}}, .faults = Health::kBadLength}));
  }
}

struct BadOffset {
  int index;
  int64_t value;
};

// The first and the last offset each bound one sequence alone.
std::vector<BadOffset> BadOuterOffsets(int64_t rows) {
  return {{0, -1}, {0, kIntMin}, {0, kIntMax}, {3, rows + 1}, {3, kIntMax}, {3, kIntMin}, {3, 0}};
}

TEST_P(BadContents, QueryStarts) {
  AttendCase c = ThreeSequences();
  c.padding_rows = 1;
  for (const BadOffset bad : BadOuterOffsets(AttendProblem(c).args().queries.shape[0])) {
    AttendProblem problem(c);
    SetEntry(problem.query_starts(), 0, bad.index, bad.value);
    ExpectOk(TestBadAttend(problem, "query_starts", static_cast<double>(bad.value),
                           {.by_sequence = {{std::min(bad.index, 2), Outcome::kAnything}},
                            .faults = Health::kBadQueryStarts}));
  }
}

// Then the other sequences' rows overlap, and may hold anything.
TEST_P(BadContents, QueryStartsThatFall) {
  AttendCase c = ThreeSequences();
  c.padding_rows = 1;
  // Whatever positions the queries then have, their pages are there.
  c.tail = Tail::kNone;
  AttendProblem problem(c);
  const int64_t end = problem.args().queries.shape[0] - 1;
  problem.query_starts().WriteInts({1, end, 1, end});
  ExpectOk(TestBadAttend(problem, "query_starts", 1,
                         {.usual = Outcome::kAnything, .faults = Health::kBadQueryStarts}));
}

TEST(TailBadContents, TailStarts) {
  for (const int queries : {1, 20}) {
    const AttendCase c = {.sequences = {{45, queries, 7}, {90, 2, 20}, {21, queries, 3}},
                          .tail = Tail::kOwnStarts};
    for (const BadOffset bad : BadOuterOffsets(30)) {
      AttendProblem problem(c);
      SetEntry(problem.tail_starts(), 0, bad.index, bad.value);
      ExpectOk(TestBadAttend(problem, "tail.starts", static_cast<double>(bad.value),
                             {.by_sequence = {{std::min(bad.index, 2), Outcome::kNan}},
                              .faults = Health::kBadQueryStarts}));
    }
  }
}

TEST_P(BadContents, Scales) {
  AttendCase c = ThreeSequences("fp8");
  c.cache.key_scales = c.cache.value_scales = {0.5F};
  for (const Part part : kParts) {
    for (const float scale : kBadScales) {
      AttendProblem problem(c);
      problem.cache().SetScales(part, {scale});
      ExpectOk(TestBadAttend(problem, absl::StrCat(NameOf(part), "_scale"), scale,
                             {.usual = Outcome::kNan, .faults = Health::kBadScale}));
    }
  }
}

struct BadBalance {
  bool in_gain;
  float value;

  std::string_view Argument() const { return in_gain ? "key_balance.gain" : "key_balance.offset"; }

  void Plant(TestCache& cache) const {
    Array& table = in_gain ? cache.balance_gains() : cache.balance_offsets();
    std::vector<float> row = table.Floats(0);
    row[row.size() - 3] = value;
    table.SetFloats(0, row);
    table.Upload();
  }
};

constexpr auto kBadBalances = std::to_array<BadBalance>(
    {{true, 0}, {true, -1}, {true, INFINITY}, {true, NAN}, {false, -INFINITY}, {false, NAN}});

TEST_P(BadContents, KeyBalance) {
  AttendCase c = ThreeSequences();
  c.cache.key_offset = 1;
  for (const BadBalance& bad : kBadBalances) {
    AttendProblem problem(c);
    bad.Plant(problem.cache());
    ExpectOk(TestBadAttend(problem, bad.Argument(), bad.value,
                           {.usual = Outcome::kNan, .faults = Health::kBadScale}));
  }
}

absl::Status TestBadSlot(DType slot_type, int64_t beyond) {
  StoreProblem problem({.slot_type = slot_type});
  const CacheView view = problem.cache().view();
  problem.SetSlot(5, std::max(beyond, view.num_pages() * view.page_size()));
  if (!TestDevice().is_cuda()) {
    KVFOLD_RETURN_IF_ERROR(CheckRefused(problem.Store(), "slots", problem.cache().arrays()));
    return CheckRefused(problem.Load(), "slots", problem.loaded().arrays());
  }
  KVFOLD_RETURN_IF_ERROR(problem.Store());
  KVFOLD_RETURN_IF_ERROR(problem.CheckStore(Health::kBadSlot));
  KVFOLD_RETURN_IF_ERROR(problem.Load());
  return problem.CheckLoad(Health::kBadSlot);
}

TEST(StoreBadContents, Slots) {
  for (const int64_t slot : {int64_t{0}, kIntMax}) ExpectOk(TestBadSlot(DType::kI32, slot));
  // The second would be in range if it were cut to 32 bits.
  for (const int64_t slot : {int64_t{0}, int64_t{1} << 32, std::numeric_limits<int64_t>::max()}) {
    ExpectOk(Labelled(absl::StrCat("slot ", slot), TestBadSlot(DType::kI64, slot)));
  }
}

absl::Status TestBadStoreScale(StoreProblem& problem, Part part, std::string_view argument) {
  if (!TestDevice().is_cuda()) {
    KVFOLD_RETURN_IF_ERROR(CheckRefused(problem.Store(), argument, problem.cache().arrays()));
    return CheckRefused(problem.Load(), argument, problem.loaded().arrays());
  }
  KVFOLD_RETURN_IF_ERROR(problem.Store());
  KVFOLD_RETURN_IF_ERROR(problem.context().CheckHealth({.faults = Health::kBadScale}));
  KVFOLD_RETURN_IF_ERROR(CheckUnwritten(problem.cache().arrays()));
  problem.cache().arrays()[0].Fill(0);
  KVFOLD_RETURN_IF_ERROR(problem.Load());
  KVFOLD_RETURN_IF_ERROR(problem.context().CheckHealth({.faults = Health::kBadScale}));
  for (Array& array : problem.loaded().arrays()) array.Download();
  return IsWrittenNan(problem.loaded().Get(part, 0, 0)) ? absl::OkStatus()
                                                        : Mismatch("a loaded row is not NaN");
}

TEST(StoreBadContents, Scales) {
  for (const Part part : kParts) {
    for (const float scale : kBadScales) {
      StoreProblem problem({.cache = {.format = "fp8", .key_scales = {1}, .value_scales = {1}}});
      problem.cache().SetScales(part, {scale});
      const std::string argument = absl::StrCat(NameOf(part), "_scale");
      ExpectOk(
          Labelled(absl::StrCat(argument, " ", scale), TestBadStoreScale(problem, part, argument)));
    }
  }
}

TEST(StoreBadContents, KeyBalance) {
  for (const BadBalance& bad : kBadBalances) {
    StoreProblem problem({.cache = {.kv_heads = 1, .key_offset = 1}});
    bad.Plant(problem.cache());
    ExpectOk(Labelled(absl::StrCat(bad.Argument(), " ", bad.value),
                      TestBadStoreScale(problem, Part::kKey, bad.Argument())));
  }
}

}  // namespace
}  // namespace kvfold::test
