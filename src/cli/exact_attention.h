// Float64 attention over uncompressed activations, and how far an output is from it.
#ifndef SRC_CLI_EXACT_ATTENTION_H_
#define SRC_CLI_EXACT_ATTENTION_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "src/cli/activations.h"

namespace kvfold::cli {

// Each is |output - exact| / |exact|.
struct RelativeError {
  double overall;
  double worst_head;
};

class ExactAttention {
 public:
  // For the last `queries` queries. Holds one KV head in memory at a time.
  static absl::StatusOr<ExactAttention> Compute(const Activations& layer, int64_t queries);

  // `output` is [queries, query_heads, head_dim].
  RelativeError Compare(const std::vector<float>& output) const;

 private:
  ExactAttention(Heads heads, std::vector<double> exact)
      : heads_(heads), exact_(std::move(exact)) {}

  Heads heads_;
  std::vector<double> exact_;
};

}  // namespace kvfold::cli

#endif  // SRC_CLI_EXACT_ATTENTION_H_
