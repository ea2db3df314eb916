#include "src/cli/exact_attention.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>

#include "src/core/messages.h"
#include "src/core/status_macros.h"
#include "src/reference/attention.h"

namespace kvfold::cli {
namespace {

// Dense [tokens - first, head_dim].
absl::StatusOr<std::vector<double>> ReadHead(const Vectors& vectors, int head, int64_t first) {
  std::vector<float> vector(vectors.head_dim);
  std::vector<double> rows;
  rows.reserve((vectors.tokens - first) * vectors.head_dim);
  for (int64_t token = first; token < vectors.tokens; ++token) {
    KVFOLD_RETURN_IF_ERROR(vectors.Read(token, head, absl::MakeSpan(vector)));
    rows.append_range(vector);
  }
  return rows;
}

}  // namespace

absl::StatusOr<ExactAttention> ExactAttention::Compute(const Activations& layer, int64_t queries) {
  const auto [query_heads, kv_heads, head_dim] = layer.heads();
  const int group = query_heads / kv_heads;
  reference::AttentionOptions options = {
      .scale = layer.scale, .window = layer.window, .softcap = layer.softcap};
  std::vector<double> exact(queries * query_heads * head_dim);
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    KVFOLD_ASSIGN_OR_RETURN(const std::vector<double> keys, ReadHead(layer.keys, kv_head, 0));
    KVFOLD_ASSIGN_OR_RETURN(const std::vector<double> values, ReadHead(layer.values, kv_head, 0));
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      KVFOLD_ASSIGN_OR_RETURN(const std::vector<double> rows,
                              ReadHead(layer.queries, head, layer.queries.tokens - queries));
      if (!layer.sinks.empty()) options.sink = layer.sinks[head];
      for (int64_t row = 0; row < queries; ++row) {
        const auto position = static_cast<int>(layer.keys.tokens - queries + row);
        const reference::Attention attention = reference::Attend(
            std::span(rows).subspan(row * head_dim, head_dim), position, keys, values, options);
        std::ranges::copy(attention.out, &exact[(row * query_heads + head) * head_dim]);
      }
    }
  }
  if (std::ranges::all_of(exact, [](double x) { return x == 0; })) {
    return Invalid("exact attention is all zeros, so it has no relative error. Is ",
                   layer.values.name, " all zeros?");
  }
  return ExactAttention(layer.heads(), std::move(exact));
}

RelativeError ExactAttention::Compare(const std::vector<float>& output) const {
  std::vector<double> errors(heads_.query_heads);
  std::vector<double> norms(heads_.query_heads);
  for (size_t i = 0; i < exact_.size(); ++i) {
    const size_t head = i / heads_.head_dim % heads_.query_heads;
    errors[head] += (output[i] - exact_[i]) * (output[i] - exact_[i]);
    norms[head] += exact_[i] * exact_[i];
  }
  double worst = 0;
  for (int head = 0; head < heads_.query_heads; ++head) {
    if (norms[head] > 0) worst = std::max(worst, errors[head] / norms[head]);
  }
  const auto sum = [](const std::vector<double>& terms) {
    return std::reduce(terms.begin(), terms.end());
  };
  return {std::sqrt(sum(errors) / sum(norms)), std::sqrt(worst)};
}

}  // namespace kvfold::cli
