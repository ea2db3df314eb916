#include "src/cli/batch.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kvfold/limits.h"
#include "src/cli/noise.h"
#include "src/cli/units.h"
#include "src/core/messages.h"
#include "src/core/status_macros.h"

namespace kvfold::cli {
namespace {

std::pair<std::string_view, std::optional<std::string_view>> SplitAt(std::string_view text,
                                                                     char separator) {
  const size_t position = text.find(separator);
  if (position == std::string_view::npos) return {text, std::nullopt};
  return {text.substr(0, position), text.substr(position + 1)};
}

absl::StatusOr<BatchPart> ParsePart(std::string_view text, int default_queries) {
  const auto [size, queries] = SplitAt(text, ':');
  const auto [count, lengths] = SplitAt(size, 'x');
  if (!lengths.has_value()) return Invalid("must be BATCHxCONTEXT, such as 32x8k");
  const auto [shortest, longest] = SplitAt(*lengths, '-');

  BatchPart part = {0, 0, 0, default_queries};
  KVFOLD_ASSIGN_OR_RETURN(part.count, ParseCount("the batch", count, kMaxBatch));
  KVFOLD_ASSIGN_OR_RETURN(part.shortest, ParseCount("the context", shortest, kMaxSequenceLength));
  KVFOLD_ASSIGN_OR_RETURN(
      part.longest, ParseCount("the context", longest.value_or(shortest), kMaxSequenceLength));
  if (queries.has_value()) {
    KVFOLD_ASSIGN_OR_RETURN(part.queries,
                            ParseCount("the query count", *queries, kMaxTokensPerCall));
  }
  if (part.longest < part.shortest) return Invalid("a range must start with the shorter context");
  if (part.queries > part.shortest) {
    return Invalid(part.queries, " queries exceed the context of ", part.shortest,
                   ", which includes them");
  }
  return part;
}

void AppendPart(std::string* name, const BatchPart& part) {
  absl::StrAppend(name, part.count, "x", FormatCount(part.shortest));
  if (part.longest != part.shortest) absl::StrAppend(name, "-", FormatCount(part.longest));
  if (part.queries != 1) absl::StrAppend(name, ":", FormatCount(part.queries));
}

}  // namespace

int Sequence::FirstVisible(std::optional<int> window) const {
  return std::max(0, length - queries + 1 - window.value_or(length));
}

int64_t Sequence::VisiblePairs(std::optional<int> window) const {
  int64_t pairs = 0;
  for (int seen = length - queries + 1; seen <= length; ++seen) {
    pairs += std::min(seen, window.value_or(seen));
  }
  return pairs;
}

absl::StatusOr<Batch> Batch::Parse(std::string_view text, int queries) {
  const std::string plain = absl::StrReplaceAll(text, {{"×", "x"}, {"X", "x"}});
  Batch batch;
  int64_t sequences = 0;
  int64_t tokens = 0;
  for (const std::string_view part_text : absl::StrSplit(plain, '+')) {
    KVFOLD_ASSIGN_OR_RETURN(const BatchPart part, ParsePart(part_text, queries));
    batch.parts.push_back(part);
    sequences += part.count;
    tokens += int64_t{part.count} * part.queries;
  }
  if (sequences > kMaxBatch || tokens > kMaxTokensPerCall) {
    return Invalid("has ", sequences, " sequences and ", tokens, " queries, but one call takes ",
                   kMaxBatch, " and ", kMaxTokensPerCall, " at most");
  }
  return batch;
}

std::string Batch::Name() const { return absl::StrJoin(parts, "+", AppendPart); }

std::vector<Sequence> Batch::Sequences() const {
  std::vector<Sequence> sequences;
  for (const BatchPart& part : parts) {
    const int choices = part.longest - part.shortest + 1;
    for (int i = 0; i < part.count; ++i) {
      sequences.push_back(
          {part.shortest + static_cast<int>(RandomBits(i) % choices), part.queries});
    }
  }
  return sequences;
}

}  // namespace kvfold::cli
