// The sequences of one call, as --size describes them.
#ifndef SRC_CLI_BATCH_H_
#define SRC_CLI_BATCH_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace kvfold::cli {

struct Sequence {
  int length;  // The queries' own tokens included.
  int queries;

  // The oldest key that any of its queries sees.
  int FirstVisible(std::optional<int> window) const;
  int64_t VisiblePairs(std::optional<int> window) const;
};

// Sequences with the same number of queries, and lengths drawn evenly from a range.
struct BatchPart {
  int count;
  int shortest;
  int longest;
  int queries;
};

struct Batch {
  std::vector<BatchPart> parts;

  // Parts are joined by "+", and each is COUNTxLENGTH[-LONGEST][:QUERIES]. `queries` serves the
  // parts that give none.
  static absl::StatusOr<Batch> Parse(std::string_view text, int queries);

  std::string Name() const;
  // A part has the same lengths on every run, and in whatever batch.
  std::vector<Sequence> Sequences() const;
};

}  // namespace kvfold::cli

#endif  // SRC_CLI_BATCH_H_
