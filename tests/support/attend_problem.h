// A seeded call of Attend, and its judge.
#ifndef TESTS_SUPPORT_ATTEND_PROBLEM_H_
#define TESTS_SUPPORT_ATTEND_PROBLEM_H_

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kvfold/attend.h"
#include "src/reference/attention.h"
#include "tests/support/accuracy.h"
#include "tests/support/array.h"
#include "tests/support/attend_case.h"
#include "tests/support/random.h"
#include "tests/support/test_cache.h"
#include "tests/support/test_context.h"

namespace kvfold::test {

// What a sequence's rows must hold.
enum class Outcome { kAccurate, kFinite, kNan, kAnything };

struct Expectation {
  Outcome usual = Outcome::kAccurate;
  std::map<int, Outcome> by_sequence = {};
  uint64_t faults = 0;
};

// The reference encoder fills the cache, so a fault in Store cannot hide one in Attend. Whatever
// the call must not use is poison: tokens that no query sees or that the tail replaces, table
// entries of pages with no other tokens, padding rows, the outputs and the workspace.
class AttendProblem {
 public:
  explicit AttendProblem(const AttendCase& c);

  // Draws other contents into the same memory, as between replays of a graph. There must be as
  // many sequences as at first, with no more rows or pages, and none longer than the longest.
  void Redraw(const std::vector<Sequence>& sequences);

  AttendArgs args() const;
  TestCache& cache() { return cache_; }
  TestContext& context() { return context_; }
  Array& page_table() { return page_table_; }
  Array& seq_lens() { return seq_lens_; }
  Array& query_starts() { return query_starts_; }
  Array& tail_starts() { return tail_starts_; }
  Array& out() { return out_; }
  Array& lse() { return lse_; }
  // What page_table() was given, row by row.
  const std::vector<int64_t>& pages() const { return pages_; }

  // Returns what the library does.
  absl::Status Run() { return context_.PlanAndAttend(cache_.view(), args()); }
  // Compares the outputs with float64 attention over the values that the cache holds. Where that
  // would be slow it samples the rows, and checks that the rest are finite.
  absl::Status Check(const Expectation& expectation = {});
  // The case, and the kernel that was planned for it.
  std::string Label() const;

 private:
  struct Sizes {
    explicit Sizes(const AttendCase& c);

    int rows;
    int tail_rows;
    int columns = 0;
    int pages = 1;  // One stays unused.
  };

  struct Errors {
    WorstError kinds;
    WorstError out;
    WorstError lse;
  };

  // In attend_problem.cc.
  int FirstVisible(const Sequence& sequence) const;
  int CachedLength(const Sequence& sequence) const;
  int64_t SlotOf(int sequence, int position) const;
  std::vector<float> DrawVector(const Site& site);
  void DrawCache();
  void DrawRows(Role role, int sequence, int first_row, int count, Array& array);

  // In attend_judge.cc.
  std::vector<double> VisibleVectors(Part part, int sequence, int head);
  reference::AttentionOptions OptionsOf(int head) const;
  void JudgeHead(int sequence, int kv_head, Outcome outcome, Errors& errors);
  absl::Status CheckUnwrittenBytes() const;
  absl::Status Judge(const Expectation& expectation);

  AttendCase case_;
  Sizes sizes_;
  bool has_query_starts_;
  Random random_;
  TestCache cache_;
  TestContext context_;
  Array queries_;
  Array out_;
  Array lse_;
  Array page_table_;
  Array seq_lens_;
  Array query_starts_;
  Array tail_starts_;
  Array tail_keys_;
  Array tail_values_;
  Array sinks_;
  Array alibi_;
  std::vector<int64_t> pages_;
  std::vector<int> first_query_;  // The row of each sequence, and then the end.
  std::vector<int> first_tail_;
};

// Runs the case and judges it.
absl::Status TestAttend(const AttendCase& c, const Expectation& expectation = {});

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_ATTEND_PROBLEM_H_
