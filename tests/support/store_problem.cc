#include "tests/support/store_problem.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kvfold/store.h"
#include "src/core/status_macros.h"
#include "src/reference/codec.h"
#include "tests/support/accuracy.h"
#include "tests/support/encoding_match.h"
#include "tests/support/harness.h"
#include "tests/support/random.h"

namespace kvfold::test {
namespace {

constexpr int kFusedQueryHeads = 3;

// With some slots to spare, which must stay untouched.
int PagesFor(const StoreCase& c) { return (c.tokens + c.tokens / 4) / c.cache.page_size + 1; }

std::string Place(Part part, int token, int head) {
  return absl::StrCat(NameOf(part), " of token ", token, " head ", head);
}

}  // namespace

std::string Describe(const StoreCase& c) {
  constexpr std::array kRowNames = {"dense", "fused-qkv", "unaligned", "head-major"};
  return absl::StrCat(Describe(c.cache), " tokens=", c.tokens, " ", kvfold::NameOf(c.dtype),
                      " rows=", kRowNames[static_cast<int>(c.rows)],
                      " slots=", kvfold::NameOf(c.slot_type),
                      c.consecutive_slots ? " consecutive" : "", " skip_every=", c.skip_every,
                      c.portable ? " portable" : "", " threads=", c.threads, " seed=", c.seed);
}

TokenRows::TokenRows(const StoreCase& c, DType dtype) : heads_(c.cache.kv_heads) {
  const auto add_array = [&](int heads, const Spacing& spacing) {
    arrays_.push_back(Array(dtype, {c.tokens, heads, c.cache.head_dim}, spacing));
  };
  if (c.rows == RowPlacement::kFusedQkv) {
    add_array(kFusedQueryHeads + 2 * heads_, {});
  } else if (c.rows == RowPlacement::kUnaligned) {
    // Unlike each other, so that neither's strides work for both.
    add_array(heads_, kUnaligned);
    add_array(heads_, {.offset = 2, .row_gap = 1});
  } else {
    const Spacing spacing = c.rows == RowPlacement::kDense ? Spacing{} : Spacing{.order = {1, 0}};
    add_array(heads_, spacing);
    add_array(heads_, spacing);
  }
}

int TokenRows::ArrayOf(Part part) const { return arrays_.size() == 1 ? 0 : static_cast<int>(part); }

int TokenRows::FirstHead(Part part) const {
  return arrays_.size() == 1 ? kFusedQueryHeads + static_cast<int>(part) * heads_ : 0;
}

int64_t TokenRows::RowOf(Part part, int token, int head) const {
  return token * arrays_[ArrayOf(part)].tensor().shape[1] + FirstHead(part) + head;
}

Tensor TokenRows::tensor(Part part) const {
  return Slice(arrays_[ArrayOf(part)].tensor(), 1, FirstHead(part), heads_);
}

std::vector<float> TokenRows::Get(Part part, int token, int head) const {
  return arrays_[ArrayOf(part)].Floats(RowOf(part, token, head));
}

void TokenRows::Set(Part part, int token, int head, std::span<const float> vector) {
  arrays_[ArrayOf(part)].SetFloats(RowOf(part, token, head), vector);
}

StoreProblem::StoreProblem(const StoreCase& c)
    : case_(c),
      num_slots_(PagesFor(c) * c.cache.page_size),
      cache_(c.cache, PagesFor(c)),
      context_(c.portable, c.threads),
      inputs_(c, c.dtype),
      loaded_(c, DType::kF32),
      slot_array_(c.slot_type, {c.tokens}) {
  Random random(c.seed);
  slots_ = random.Permutation(num_slots_);
  slots_.resize(c.tokens);
  // They end with the cache, so that an overrun leaves the buffer.
  if (c.consecutive_slots) std::iota(slots_.begin(), slots_.end(), num_slots_ - c.tokens);
  for (int token = 0; c.skip_every > 0 && token < c.tokens; token += c.skip_every) {
    slots_[token] = -1 - token;
  }
  slot_array_.WriteInts(slots_);

  std::vector<float> vector(c.cache.head_dim);
  ForEachVector([&](Part part, int token, int head) {
    if (slots_[token] < 0) return;
    random.Fill(vector, std::exp2(random.Uniform(-4, 4)));
    if (part == Part::kKey) cache_.AddKeyOffset(head, vector);
    if (c.edit) c.edit(part, token, head, vector);
    inputs_.Set(part, token, head, vector);
  });
  for (Array& array : inputs_.arrays()) array.Upload();
}

void StoreProblem::ForEachVector(const std::function<void(Part, int, int)>& visit) const {
  for (int token = 0; token < case_.tokens; ++token) {
    for (int head = 0; head < case_.cache.kv_heads; ++head) {
      for (const Part part : kParts) visit(part, token, head);
    }
  }
}

void StoreProblem::SetSlot(int token, int64_t slot) {
  slots_[token] = slot;
  slot_array_.WriteInts(slots_);
}

void StoreProblem::StoreByReference() {
  ForEachVector([&](Part part, int token, int head) {
    if (!IsInCache(slots_[token])) return;
    cache_.Encode(part, slots_[token], head, inputs_.Get(part, token, head));
  });
  cache_.Upload();
}

absl::Status StoreProblem::Store() {
  return kvfold::Store(cache_.view(), inputs_.tensor(Part::kKey), inputs_.tensor(Part::kValue),
                       slot_tensor(), context_.get());
}

absl::Status StoreProblem::Load() {
  return kvfold::Load(cache_.view(), slot_tensor(), loaded_.tensor(Part::kKey),
                      loaded_.tensor(Part::kValue), context_.get());
}

absl::Status StoreProblem::CompareCache(uint64_t faults) {
  KVFOLD_RETURN_IF_ERROR(ReadHealth(context_.get()).status());
  cache_.Download();
  Health health = {.faults = faults};
  absl::Status status;
  ForEachVector([&](Part part, int token, int head) {
    if (!status.ok() || !IsInCache(slots_[token])) return;
    const Layout& layout = cache_.layout(part);
    const std::vector<float> vector = cache_.Balanced(part, head, inputs_.Get(part, token, head));
    std::vector<uint8_t> expected(layout.bytes);
    if (reference::Encode(layout, vector, cache_.Scale(part, head), expected.data())) {
      ++health.saturated_vectors;
    }
    const std::span<uint8_t> actual = cache_.Vector(part, slots_[token], head);
    status = Labelled(Place(part, token, head), MatchEncoding(layout, vector, expected, actual));
    std::ranges::fill(actual, kPoison);
  });
  if (status.ok() && !cache_.IsAllPoison()) status = Mismatch("a byte of no named vector changed");
  cache_.Download();
  status.Update(context_.CheckHealth(health));
  return status;
}

absl::Status StoreProblem::CompareLoaded(uint64_t faults) {
  KVFOLD_RETURN_IF_ERROR(context_.CheckHealth({.faults = faults}));
  for (Array& array : loaded_.arrays()) {
    array.Download();
    if (!array.GapsArePoison()) return Mismatch("a byte between the rows changed");
  }
  WorstError worst("rows", kF32Tolerance);
  ForEachVector([&](Part part, int token, int head) {
    const std::vector<float> actual = loaded_.Get(part, token, head);
    std::vector<double> expected(actual.size());
    if (IsInCache(slots_[token])) cache_.Decode(part, slots_[token], head, expected);
    const double unless_nan = IsWrittenNan(actual) ? 0 : INFINITY;
    worst.Add(slots_[token] < num_slots_ ? RelativeError(actual, expected) : unless_nan,
              [&] { return Place(part, token, head); });
  });
  return worst.status();
}

absl::Status StoreProblem::CheckStore(uint64_t faults) {
  RecordRun(Operation::kStore, cache_.format());
  return Labelled("store " + Describe(case_), CompareCache(faults));
}

absl::Status StoreProblem::CheckLoad(uint64_t faults) {
  RecordRun(Operation::kLoad, cache_.format());
  return Labelled("load " + Describe(case_), CompareLoaded(faults));
}

absl::Status TestStore(const StoreCase& c) {
  StoreProblem problem(c);
  KVFOLD_RETURN_IF_ERROR(Labelled("store " + Describe(c), problem.Store()));
  return problem.CheckStore();
}

absl::Status TestLoad(const StoreCase& c) {
  StoreProblem problem(c);
  problem.StoreByReference();
  KVFOLD_RETURN_IF_ERROR(Labelled("load " + Describe(c), problem.Load()));
  return problem.CheckLoad();
}

}  // namespace kvfold::test
