// One layer's queries, keys and values, found in a safetensors file.
#ifndef SRC_CLI_ACTIVATIONS_H_
#define SRC_CLI_ACTIVATIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "src/cli/catalog.h"
#include "src/io/safetensors.h"

namespace kvfold::cli {

// A stored tensor, read as [tokens, heads, head_dim] whichever way round the file has it.
struct Vectors {
  std::string name;
  io::StoredTensor tensor;
  bool head_major;
  int64_t tokens;
  int64_t heads;
  int64_t head_dim;

  // Fails on an element that is not finite.
  absl::Status Read(int64_t token, int64_t head, absl::Span<float> vector) const;
  // Dense [count, heads, head_dim].
  absl::StatusOr<std::vector<float>> ReadTokens(int64_t first, int64_t count) const;
};

// The queries stand at the last positions, and attention is causal.
struct Activations {
  Vectors queries;
  Vectors keys;
  Vectors values;
  std::optional<float> scale = {};
  std::optional<int> window = {};
  std::optional<float> softcap = {};
  std::vector<float> sinks = {};  // Empty, or one for each query head.

  Heads heads() const;
};

// What settles a file that could be read in more than one way.
struct ReadingHints {
  std::string prefix;
  std::optional<std::string> layout;  // "token-major" or "head-major".
};

// Reads little more than the header. The file must outlive the result.
absl::StatusOr<Activations> FindActivations(const io::Safetensors& file, const ReadingHints& hints);

}  // namespace kvfold::cli

#endif  // SRC_CLI_ACTIVATIONS_H_
