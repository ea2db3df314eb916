// Merge against its definition, and against attention over a whole sequence.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kvfold/attend.h"
#include "src/core/status_macros.h"
#include "tests/backend/cases.h"
#include "tests/support/accuracy.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/random.h"

namespace kvfold::test {
namespace {

struct PartialArrays {
  PartialArrays(DType dtype, int64_t tokens, int64_t heads, int64_t dim,
                const Spacing& spacing = {})
      : out(dtype, {tokens, heads, dim}, spacing), lse(DType::kF32, {tokens, heads}, spacing) {}

  Partial view() const { return {out.tensor(), lse.tensor()}; }

  Array out;
  Array lse;
};

enum class Target { kNew, kOverA, kOverB, kNewWithoutLse };

struct MergeCase {
  int tokens = 5;
  int heads = 3;
  int dim = 128;
  std::array<DType, 3> types = {DType::kF32, DType::kF32,
                                DType::kF32};  // Of a, b and a new result.
  Target target = Target::kNew;
  bool strided = false;
  bool portable = false;
  std::array<float, 2> lse_offsets = {};
  std::array<int, 2> empty_every = {};  // Rows of each part that saw nothing.
};

std::string Describe(const MergeCase& c) {
  using kvfold::NameOf;
  return absl::StrCat("merge ", c.tokens, "x", c.heads, "x", c.dim, " ", NameOf(c.types[0]), "+",
                      NameOf(c.types[1]), "->", NameOf(c.types[2]),
                      " target=", static_cast<int>(c.target), c.strided ? " strided" : "",
                      c.portable ? " portable" : "", " lse_offsets=", c.lse_offsets[0], ",",
                      c.lse_offsets[1], " empty_every=", c.empty_every[0], ",", c.empty_every[1]);
}

PartialArrays DrawPart(const MergeCase& c, int index) {
  Random random(index);
  PartialArrays part(c.types[index], c.tokens, c.heads, c.dim,
                     c.strided ? Spacing{.offset = 1, .row_gap = 1 + index} : Spacing{});
  std::vector<float> lse(c.tokens * c.heads);
  std::vector<float> vector(c.dim);
  for (int row = 0; row < std::ssize(lse); ++row) {
    const bool empty = c.empty_every[index] > 0 && row % c.empty_every[index] == 0;
    lse[row] = empty ? -INFINITY : c.lse_offsets[index] + random.Uniform(-3, 3);
    random.Fill(vector, empty ? 0 : 1);
    part.out.SetFloats(row, vector);
  }
  part.out.Upload();
  part.lse.WriteFloats(lse);
  return part;
}

reference::Attention MergeRow(const PartialArrays& a, const PartialArrays& b, int token, int head) {
  const int64_t row = token * a.lse.tensor().shape[1] + head;
  const double a_lse = a.lse.Floats(token)[head];
  const double b_lse = b.lse.Floats(token)[head];
  const std::vector<float> a_out = a.out.Floats(row);
  const std::vector<float> b_out = b.out.Floats(row);
  reference::Attention merged = {std::vector<double>(a_out.size()), std::max(a_lse, b_lse)};
  if (std::isinf(merged.lse)) return merged;
  merged.lse += std::log1p(std::exp(-std::fabs(a_lse - b_lse)));
  for (size_t i = 0; i < a_out.size(); ++i) {
    merged.out[i] =
        a_out[i] * std::exp(a_lse - merged.lse) + b_out[i] * std::exp(b_lse - merged.lse);
  }
  return merged;
}

absl::Status RunAndJudge(const MergeCase& c) {
  PartialArrays a = DrawPart(c, 0);
  PartialArrays b = DrawPart(c, 1);
  std::vector<reference::Attention> expected(c.tokens * c.heads);
  for (int row = 0; row < std::ssize(expected); ++row) {
    expected[row] = MergeRow(a, b, row / c.heads, row % c.heads);
  }
  PartialArrays fresh(c.types[2], c.tokens, c.heads, c.dim, c.strided ? kUnaligned : Spacing{});
  PartialArrays& result = c.target == Target::kOverA ? a : c.target == Target::kOverB ? b : fresh;
  std::optional<Tensor> lse;
  if (c.target != Target::kNewWithoutLse) lse = result.lse.tensor();

  TestContext context(c.portable);
  KVFOLD_RETURN_IF_ERROR(Merge(a.view(), b.view(), result.out.tensor(), lse, context.get()));
  KVFOLD_RETURN_IF_ERROR(context.CheckHealth());
  RecordRun(Operation::kMerge);
  result.out.Download();
  result.lse.Download();

  WorstError outs("rows", AfterRounding(kF32Tolerance, result.out.tensor().dtype));
  WorstError lses("LSEs", kF32Tolerance * std::max(1.0F, std::ranges::max(c.lse_offsets)));
  for (int row = 0; row < std::ssize(expected); ++row) {
    const auto place = [&] { return absl::StrCat("row ", row); };
    outs.Add(RelativeError(result.out.Floats(row), expected[row].out), place);
    if (!lse.has_value()) continue;
    lses.Add(AbsoluteError(result.lse.Floats(row / c.heads)[row % c.heads], expected[row].lse),
             place);
  }
  KVFOLD_RETURN_IF_ERROR(outs.status());
  if (!result.out.GapsArePoison() || !result.lse.GapsArePoison()) {
    return Mismatch("a byte between the rows changed");
  }
  return lses.status();
}

absl::Status TestMerge(const MergeCase& c) { return Labelled(Describe(c), RunAndJudge(c)); }

constexpr std::array kTargets = {Target::kNew, Target::kOverA, Target::kOverB,
                                 Target::kNewWithoutLse};

TEST(Merge, EveryMixOfTypes) {
  for (const DType a : kFloatTypes) {
    for (const DType b : kFloatTypes) {
      for (const DType out : kFloatTypes) ExpectOk(TestMerge({.types = {a, b, out}}));
    }
  }
}

TEST(Merge, ShapesStridesAndTargets) {
  for (int i = 0; const int dim : kHeadDims) {
    for (const Target target : kTargets) {
      const DType type = Cycle(kFloatTypes, ++i);
      ExpectOk(TestMerge({.tokens = Cycle(std::array{1, 2, 9, 40, 0}, i),
                          .heads = Cycle(std::array{1, 7, 12}, i / 3),
                          .dim = dim,
                          .types = {type, type, type},
                          .target = target,
                          .strided = i % 7 < 3,
                          .portable = i % 11 < 3}));
    }
  }
}

TEST(MergeSmoke, EmptyPartsInPlace) {
  for (const Target target : kTargets) {
    ExpectOk(TestMerge({.dim = 127, .target = target, .strided = true, .empty_every = {2, 3}}));
  }
}

TEST(Merge, HugeLogSumExps) {
  for (const std::array<float, 2> offsets :
       std::to_array<std::array<float, 2>>({{1e3F, 1e3F}, {1e4F, -1e4F}, {-3e38F, 3e38F}})) {
    ExpectOk(TestMerge({.types = {DType::kF32, DType::kF32, DType::kF16}, .lse_offsets = offsets}));
  }
}

// Three devices' shares of the first sequences' pages: whole pages that every query sees, twice,
// and then the rest. The last sequence is short, so its first two parts are empty.
absl::Status AttendInPartsAndMerge(AttendProblem& problem, const AttendCase& c) {
  constexpr int kPagesPerPart = 3;
  const int part_length = kPagesPerPart * c.cache.page_size;
  const AttendArgs whole = problem.args();
  const auto shape = whole.out.shape;
  std::vector<PartialArrays> parts;
  for (int part = 0; part < 3; ++part) {
    const bool is_last = part == 2;
    std::vector<int64_t> lengths;
    std::vector<int64_t> pages;
    const int64_t columns = whole.page_table.shape[1];
    for (int s = 0; s < std::ssize(c.sequences); ++s) {
      const int share = s + 1 < std::ssize(c.sequences) ? part_length : 0;
      lengths.push_back(is_last ? c.sequences[s].length - 2 * share : share);
      const auto row = problem.pages().begin() + s * columns;
      pages.insert(pages.end(), row + part * share / c.cache.page_size, row + columns);
      pages.resize((s + 1) * columns, -1);
    }
    const Array seq_lens = Array::OfInts(lengths);
    Array page_table(DType::kI32, {std::ssize(lengths), columns});
    page_table.WriteInts(pages);
    parts.emplace_back(DType::kF32, shape[0], shape[1], shape[2]);

    AttendArgs args = whole;
    args.page_table = page_table.tensor();
    args.seq_lens = seq_lens.tensor();
    args.out = parts.back().out.tensor();
    args.lse = parts.back().lse.tensor();
    args.causal = is_last;
    if (!is_last) args.tail.reset();
    if (part != 1) args.sinks.reset();
    KVFOLD_RETURN_IF_ERROR(problem.context().PlanAndAttend(problem.cache().view(), args));
    KVFOLD_RETURN_IF_ERROR(problem.context().CheckHealth());
  }
  KVFOLD_RETURN_IF_ERROR(
      Merge(parts[0].view(), parts[1].view(), parts[0].out.tensor(), parts[0].lse.tensor()));
  KVFOLD_RETURN_IF_ERROR(Merge(parts[0].view(), parts[2].view(), whole.out, whole.lse));
  return problem.context().CheckHealth();
}

using SplitSequence = StepTest;
KVFOLD_FOR_ALL_STEPS(SplitSequence);

TEST_P(SplitSequence, MergesToTheWhole) {
  for (int i = 0; const std::string& format : CoveringFormats()) {
    AttendCase c = Case({.format = format, .kv_heads = 1}, {150, 170, 9});
    c.sinks = ++i % 2 == 0;
    AttendProblem problem(c);
    ExpectOk(Labelled(problem.Label(), AttendInPartsAndMerge(problem, c)));
    ExpectOk(problem.Check());
    RecordRun(Operation::kMerge);
  }
}

}  // namespace
}  // namespace kvfold::test
