#include "tests/support/attend_case.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"

namespace kvfold::test {
namespace {

// Such as "70,300q4t2": lengths, with the numbers of queries and tail rows that are not the usual.
std::string Describe(const std::vector<Sequence>& sequences) {
  constexpr int kListed = 8;
  std::string text;
  for (int i = 0; i < std::ssize(sequences) && i < kListed; ++i) {
    absl::StrAppend(&text, i > 0 ? "," : "", sequences[i].length);
    if (sequences[i].queries != 1) absl::StrAppend(&text, "q", sequences[i].queries);
    if (sequences[i].tail != 0) absl::StrAppend(&text, "t", sequences[i].tail);
  }
  if (sequences.size() > kListed) absl::StrAppend(&text, ",...(", sequences.size(), ")");
  return text;
}

}  // namespace

int AttendCase::TailRows(const Sequence& sequence) const {
  if (tail == Tail::kNone) return 0;
  return tail == Tail::kNewTokens ? sequence.queries : sequence.tail;
}

bool AttendCase::IsPrefill() const {
  return std::ranges::any_of(sequences,
                             [](const Sequence& s) { return s.queries > kMostDecodeQueries; });
}

std::string Describe(const AttendCase& c) {
  using kvfold::NameOf;
  std::string text =
      absl::StrCat(Describe(c.cache), " group=", c.group, " lengths=", Describe(c.sequences), " ",
                   NameOf(c.query_type), "->", NameOf(c.out_type));
  const auto add_if = [&](bool present, const auto&... parts) {
    if (present) absl::StrAppend(&text, " ", parts...);
  };
  add_if(c.scale.has_value(), "scale=", c.scale.value_or(0));
  add_if(!c.causal, "non-causal");
  add_if(c.window.has_value(), "window=", c.window.value_or(0));
  add_if(c.softcap.has_value(), "softcap=", c.softcap.value_or(0));
  add_if(c.sinks, "sinks");
  add_if(c.alibi, "alibi");
  add_if(c.tail != Tail::kNone, c.tail == Tail::kNewTokens ? "new-token" : "own-starts",
         "-tail=", NameOf(c.tail_type));
  add_if(!c.lse, "no-lse");
  add_if(c.strided, "strided");
  add_if(c.padding_rows > 0, "padding_rows=", c.padding_rows);
  add_if(c.spare_columns > 0, "spare_columns=", c.spare_columns);
  add_if(c.distinct_pages > 0, "distinct_pages=", c.distinct_pages);
  add_if(c.portable, "portable");
  add_if(c.threads > 0, "threads=", c.threads);
  add_if(c.seed != 1, "seed=", c.seed);
  return text;
}

}  // namespace kvfold::test
