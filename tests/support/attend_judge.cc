// Judges the outputs of an AttendProblem.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "src/core/status_macros.h"
#include "src/format/floats.h"
#include "src/reference/attention.h"
#include "tests/support/accuracy.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"

namespace kvfold::test {
namespace {

// The elements of K that the reference may read for one KV head of one sequence.
constexpr int64_t kWorkPerHead = 1'000'000;

bool IsOfKind(Outcome outcome, std::span<const float> row) {
  if (outcome == Outcome::kNan) return IsWrittenNan(row);
  return std::ranges::all_of(row, [](float x) { return std::isfinite(x); });
}

}  // namespace

std::vector<double> AttendProblem::VisibleVectors(Part part, int sequence, int head) {
  const Sequence& s = case_.sequences[sequence];
  const size_t dim = case_.cache.head_dim;
  const Array& tail = part == Part::kKey ? tail_keys_ : tail_values_;
  std::vector<double> vectors((s.length - FirstVisible(s)) * dim);
  double* next = vectors.data();
  for (int position = FirstVisible(s); position < s.length; ++position, next += dim) {
    if (position < CachedLength(s)) {
      cache_.Decode(part, SlotOf(sequence, position), head, {next, dim});
    } else {
      const int token = first_tail_[sequence] + position - CachedLength(s);
      std::ranges::copy(tail.Floats(token * case_.cache.kv_heads + head), next);
    }
  }
  return vectors;
}

reference::AttentionOptions AttendProblem::OptionsOf(int head) const {
  reference::AttentionOptions options = {.scale = case_.scale,
                                         .causal = case_.causal,
                                         .window = case_.window,
                                         .softcap = case_.softcap};
  if (case_.sinks) options.sink = sinks_.Floats(0)[head];
  if (case_.alibi) options.alibi_slope = alibi_.Floats(0)[head];
  return options;
}

void AttendProblem::JudgeHead(int sequence, int kv_head, Outcome outcome, Errors& errors) {
  const Sequence& s = case_.sequences[sequence];
  std::vector<double> keys;
  std::vector<double> values;
  if (outcome == Outcome::kAccurate) {
    keys = VisibleVectors(Part::kKey, sequence, kv_head);
    values = VisibleVectors(Part::kValue, sequence, kv_head);
  }
  const int rows = s.queries * case_.group;
  const int sample_one_in =
      static_cast<int>(std::min<int64_t>(rows * std::ssize(keys) / kWorkPerHead, rows / 8) + 1);

  for (int i = 0; i < rows; ++i) {
    const int query = i / case_.group;
    const int head = kv_head * case_.group + i % case_.group;
    const int token = first_query_[sequence] + query;
    const int64_t row = token * case_.query_heads() + head;
    const std::vector<float> out = out_.Floats(row);
    const float lse = case_.lse ? lse_.Floats(token)[head] : 0;
    const auto place = [&] {
      return absl::StrFormat("sequence %d query %d head %d, out[0]=%g lse=%g", sequence, query,
                             head, out[0], lse);
    };
    // The LSE of a row that sees nothing is rightly infinite, so the reference judges that.
    const bool lse_is_of_kind =
        !case_.lse || outcome == Outcome::kAccurate || IsOfKind(outcome, {&lse, 1});
    const bool is_of_kind = IsOfKind(outcome, out) && lse_is_of_kind;
    errors.kinds.Add(is_of_kind ? 0 : INFINITY, place);
    if (outcome != Outcome::kAccurate) continue;
    if (i > 0 && i + 1 < rows && !random_.OneIn(sample_one_in)) continue;

    const std::vector<float> q = queries_.Floats(row);
    reference::Attention want = reference::Attend(std::vector<double>(q.begin(), q.end()),
                                                  s.length - s.queries + query - FirstVisible(s),
                                                  keys, values, OptionsOf(head));
    if (case_.out_type == DType::kF16) {
      for (double& x : want.out) x = std::clamp<double>(x, -kF16Max, kF16Max);
    }
    const auto comparison = [&] {
      return absl::StrFormat("%s, want %g and %g", place(), want.out[0], want.lse);
    };
    errors.out.Add(RelativeError(out, want.out), comparison);
    if (case_.lse) errors.lse.Add(AbsoluteError(lse, want.lse), comparison);
  }
}

absl::Status AttendProblem::CheckUnwrittenBytes() const {
  if (!out_.GapsArePoison() || !lse_.GapsArePoison()) {
    return Mismatch("a byte between the rows of out or lse changed");
  }
  for (int token = 0; token < sizes_.rows; ++token) {
    if (first_query_.front() <= token && token < first_query_.back()) continue;
    bool untouched = IsPoison(lse_.Row(token));
    for (int head = 0; head < case_.query_heads(); ++head) {
      untouched &= IsPoison(out_.Row(token * case_.query_heads() + head));
    }
    if (!untouched) return Mismatch(absl::StrCat("padding row ", token, " changed"));
  }
  return absl::OkStatus();
}

absl::Status AttendProblem::Judge(const Expectation& expectation) {
  KVFOLD_RETURN_IF_ERROR(context_.CheckHealth({.faults = expectation.faults}));
  out_.Download();
  lse_.Download();
  Errors errors = {.kinds = {"rows, which must be finite or be NaN after a fault,", 0},
                   .out = {"rows", AttendTolerance(case_.out_type)},
                   .lse = {"LSEs", kAttendTolerance * case_.logit_size}};
  for (int sequence = 0; sequence < std::ssize(case_.sequences); ++sequence) {
    const auto listed = expectation.by_sequence.find(sequence);
    const Outcome outcome =
        listed == expectation.by_sequence.end() ? expectation.usual : listed->second;
    for (int head = 0; outcome != Outcome::kAnything && head < case_.cache.kv_heads; ++head) {
      JudgeHead(sequence, head, outcome, errors);
    }
  }
  KVFOLD_RETURN_IF_ERROR(errors.out.status());
  KVFOLD_RETURN_IF_ERROR(errors.lse.status());
  KVFOLD_RETURN_IF_ERROR(errors.kinds.status());
  return CheckUnwrittenBytes();
}

absl::Status AttendProblem::Check(const Expectation& expectation) {
  RecordRun(case_.IsPrefill() ? Operation::kPrefill : Operation::kDecode, cache_.format());
  return Labelled(Label(), Judge(expectation));
}

}  // namespace kvfold::test
