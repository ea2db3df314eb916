#include "src/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

namespace kvfold::reference {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// `distance` is the query's position less the key's.
// oracle[attend-mask]: triton_attention_helpers.py:307-337
// oracle[attend-score-order]: triton_unified_attention.py:536-554
double Logit(std::span<const double> query, const double* key, int distance,
             const AttentionOptions& options) {
  if (options.causal && distance < 0) return kHidden;
  if (options.window.has_value() && std::abs(distance) >= *options.window) return kHidden;
  double logit = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size()))) *
                 std::transform_reduce(query.begin(), query.end(), key, 0.0);
  if (options.softcap.has_value()) logit = *options.softcap * std::tanh(logit / *options.softcap);
  return logit - options.alibi_slope * std::abs(distance);
}

}  // namespace

Attention Attend(std::span<const double> query, int position, std::span<const double> keys,
                 std::span<const double> values, const AttentionOptions& options) {
  const size_t dim = query.size();
  const int length = static_cast<int>(keys.size() / dim);
  const double sink = options.sink.value_or(kHidden);
  std::vector<double> logits(length);
  double largest = sink;
  for (int j = 0; j < length; ++j) {
    logits[j] = Logit(query, &keys[j * dim], position - j, options);
    largest = std::max(largest, logits[j]);
  }
  std::vector<double> out(dim);
  if (largest == kHidden) return {out, kHidden};

  double sum = std::exp(sink - largest);
  for (int j = 0; j < length; ++j) {
    if (logits[j] == kHidden) continue;
    const double weight = std::exp(logits[j] - largest);
    sum += weight;
    for (size_t i = 0; i < dim; ++i) out[i] += weight * values[j * dim + i];
  }
  for (double& element : out) element /= sum;
  return {out, largest + std::log(sum)};
}

}  // namespace kvfold::reference
