// Draws the arguments of an AttendProblem.
#include "tests/support/attend_problem.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/harness.h"

namespace kvfold::test {
namespace {

constexpr float kLogitDeviation = 1.2F;

Spacing SpacingOf(const AttendCase& c, const Spacing& strided = kUnaligned) {
  return c.strided ? strided : Spacing{};
}

}  // namespace

AttendProblem::Sizes::Sizes(const AttendCase& c)
    : rows(2 * c.padding_rows), tail_rows(c.tail == Tail::kNone ? 0 : rows) {
  for (const Sequence& sequence : c.sequences) {
    const int cached = std::max(0, sequence.length - c.TailRows(sequence));
    const int needed = (cached + c.cache.page_size - 1) / c.cache.page_size;
    rows += sequence.queries;
    tail_rows += c.TailRows(sequence);
    columns = std::max(columns, needed);
    pages += needed;
  }
  columns += c.spare_columns;
  if (c.distinct_pages > 0) pages = c.distinct_pages;
}

AttendProblem::AttendProblem(const AttendCase& c)
    : case_(c),
      sizes_(c),
      has_query_starts_(c.padding_rows > 0 ||
                        std::ranges::any_of(c.sequences, [](auto s) { return s.queries != 1; })),
      random_(c.seed),
      cache_(c.cache, sizes_.pages),
      context_(c.portable, c.threads),
      queries_(c.query_type, {sizes_.rows, c.query_heads(), c.cache.head_dim}, SpacingOf(c)),
      out_(c.out_type, {sizes_.rows, c.query_heads(), c.cache.head_dim},
           SpacingOf(c, {.offset = 3, .row_gap = 1, .order = {1, 0}})),
      lse_(DType::kF32, {sizes_.rows, c.query_heads()}, SpacingOf(c)),
      page_table_(DType::kI32, {std::ssize(c.sequences), sizes_.columns}, SpacingOf(c)),
      seq_lens_(DType::kI32, {std::ssize(c.sequences)}, SpacingOf(c)),
      query_starts_(DType::kI32, {std::ssize(c.sequences) + 1}, SpacingOf(c)),
      tail_starts_(DType::kI32, {std::ssize(c.sequences) + 1}, SpacingOf(c)),
      tail_keys_(c.tail_type, {sizes_.tail_rows, c.cache.kv_heads, c.cache.head_dim}, SpacingOf(c)),
      tail_values_(c.tail_type, {sizes_.tail_rows, c.cache.kv_heads, c.cache.head_dim},
                   SpacingOf(c, {.offset = 2, .row_gap = 5})),
      sinks_(DType::kF32, {c.query_heads()}, SpacingOf(c)),
      alibi_(DType::kF32, {c.query_heads()}, SpacingOf(c)) {
  std::vector<float> per_head(c.query_heads());
  for (float& sink : per_head) sink = random_.Uniform(-1, 3);
  sinks_.WriteFloats(per_head);
  for (float& slope : per_head) slope = std::exp2(random_.Uniform(-8, -1));
  alibi_.WriteFloats(per_head);
  Redraw(c.sequences);
}

int AttendProblem::FirstVisible(const Sequence& sequence) const {
  if (sequence.queries == 0) return sequence.length;
  if (!case_.window.has_value() || *case_.window > sequence.length) return 0;
  return std::max(0, sequence.length - sequence.queries - *case_.window + 1);
}

int AttendProblem::CachedLength(const Sequence& sequence) const {
  return sequence.length - case_.TailRows(sequence);
}

int64_t AttendProblem::SlotOf(int sequence, int position) const {
  const int page_size = case_.cache.page_size;
  return pages_[sequence * sizes_.columns + position / page_size] * page_size +
         position % page_size;
}

std::vector<float> AttendProblem::DrawVector(const Site& site) {
  const int dim = case_.cache.head_dim;
  // Sizes differ from token to token, so that using a neighbour's scale shows.
  float deviation = random_.Uniform(0.7F, 1.3F);
  if (site.role == Role::kQuery) {
    const float scale = std::fabs(case_.scale.value_or(0)) * std::sqrt(static_cast<float>(dim));
    deviation = kLogitDeviation / (scale > 0 ? scale : 1);
  }
  std::vector<float> vector(dim);
  random_.Fill(vector, deviation);
  if (case_.cache.key_offset.has_value() && site.role != Role::kValue) {
    // Channels are as uneven as the gains say, so that balanced logits have the usual spread.
    const bool is_key = site.role == Role::kKey;
    const std::vector<float> gains =
        cache_.balance_gains().Floats(is_key ? site.head : site.head / case_.group);
    for (int i = 0; i < dim; ++i) vector[i] *= is_key ? 1 / gains[i] : gains[i];
    if (is_key) cache_.AddKeyOffset(site.head, vector);
  }
  if (case_.edit) case_.edit(site, vector);
  return vector;
}

void AttendProblem::DrawCache() {
  for (Array& array : cache_.arrays()) std::ranges::fill(array.bytes(), kPoison);
  const std::vector<int64_t> free_pages = random_.Permutation(sizes_.pages);
  std::vector<bool> drawn(sizes_.pages * case_.cache.page_size);
  int taken = 0;
  pages_.assign(case_.sequences.size() * sizes_.columns, -1);
  for (int s = 0; s < std::ssize(case_.sequences); ++s) {
    const Sequence& sequence = case_.sequences[s];
    for (int position = FirstVisible(sequence); position < CachedLength(sequence); ++position) {
      int64_t& page = pages_.at(s * sizes_.columns + position / case_.cache.page_size);
      if (page < 0) page = taken < sizes_.pages ? free_pages[taken++] : random_.Pick(free_pages);
      const int64_t slot = SlotOf(s, position);
      if (drawn[slot]) continue;
      drawn[slot] = true;
      for (int head = 0; head < case_.cache.kv_heads; ++head) {
        cache_.Encode(Part::kKey, slot, head, DrawVector({Role::kKey, s, position, head}));
        cache_.Encode(Part::kValue, slot, head, DrawVector({Role::kValue, s, position, head}));
      }
    }
  }
  cache_.Upload();
  page_table_.WriteInts(pages_);
}

// The rows stand at the sequence's last positions.
void AttendProblem::DrawRows(Role role, int sequence, int first_row, int count, Array& array) {
  const auto heads = static_cast<int>(array.tensor().shape[1]);
  for (int i = 0; i < count; ++i) {
    const int position = case_.sequences[sequence].length - count + i;
    if (role != Role::kQuery && position < FirstVisible(case_.sequences[sequence])) continue;
    for (int head = 0; head < heads; ++head) {
      array.SetFloats((first_row + i) * heads + head, DrawVector({role, sequence, position, head}));
    }
  }
}

void AttendProblem::Redraw(const std::vector<Sequence>& sequences) {
  case_.sequences = sequences;
  DrawCache();
  const auto row_arrays = {&queries_, &tail_keys_, &tail_values_, &out_, &lse_};
  for (Array* array : row_arrays) std::ranges::fill(array->bytes(), kPoison);
  std::vector<int64_t> lengths(sequences.size());
  first_query_ = first_tail_ = {case_.padding_rows};
  for (int s = 0; s < std::ssize(sequences); ++s) {
    const int tail = case_.TailRows(sequences[s]);
    DrawRows(Role::kQuery, s, first_query_[s], sequences[s].queries, queries_);
    DrawRows(Role::kKey, s, first_tail_[s], tail, tail_keys_);
    DrawRows(Role::kValue, s, first_tail_[s], tail, tail_values_);
    first_query_.push_back(first_query_[s] + sequences[s].queries);
    first_tail_.push_back(first_tail_[s] + tail);
    lengths[s] = sequences[s].length;
  }
  for (Array* array : row_arrays) array->Upload();
  seq_lens_.WriteInts(lengths);
  query_starts_.WriteInts({first_query_.begin(), first_query_.end()});
  tail_starts_.WriteInts({first_tail_.begin(), first_tail_.end()});
}

AttendArgs AttendProblem::args() const {
  AttendArgs args = {.queries = queries_.tensor(),
                     .page_table = page_table_.tensor(),
                     .seq_lens = seq_lens_.tensor(),
                     .out = out_.tensor(),
                     .scale = case_.scale,
                     .causal = case_.causal,
                     .window = case_.window,
                     .softcap = case_.softcap};
  if (case_.lse) args.lse = lse_.tensor();
  if (has_query_starts_) args.query_starts = query_starts_.tensor();
  if (case_.tail != Tail::kNone) args.tail = ExactTail{tail_keys_.tensor(), tail_values_.tensor()};
  if (case_.tail == Tail::kOwnStarts) args.tail->starts = tail_starts_.tensor();
  if (case_.sinks) args.sinks = sinks_.tensor();
  if (case_.alibi) args.alibi = alibi_.tensor();
  return args;
}

std::string AttendProblem::Label() const {
  return absl::StrCat(Describe(case_), " [", context_.kernel(), "]");
}

absl::Status TestAttend(const AttendCase& c, const Expectation& expectation) {
  AttendProblem problem(c);
  const absl::Status status = problem.Run();
  return status.ok() ? problem.Check(expectation) : Labelled(problem.Label(), status);
}

}  // namespace kvfold::test
