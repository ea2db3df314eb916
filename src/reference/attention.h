// Attention of one query of one head, in float64, straight from its definition.
#ifndef SRC_REFERENCE_ATTENTION_H_
#define SRC_REFERENCE_ATTENTION_H_

#include <optional>
#include <span>
#include <vector>

namespace kvfold::reference {

struct AttentionOptions {
  std::optional<double> scale = {};  // By default 1 / sqrt(head_dim).
  bool causal = true;
  std::optional<int> window = {};
  std::optional<double> softcap = {};
  std::optional<double> sink = {};
  double alibi_slope = 0;
};

struct Attention {
  std::vector<double> out;
  double lse;
};

// `keys` and `values` are dense [length, query.size()], and row j stands at position j. The query's
// position may be negative.
Attention Attend(std::span<const double> query, int position, std::span<const double> keys,
                 std::span<const double> values, const AttentionOptions& options = {});

}  // namespace kvfold::reference

#endif  // SRC_REFERENCE_ATTENTION_H_
