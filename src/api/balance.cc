#include "kvfold/balance.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string_view>
#include <vector>

#include "kvfold/limits.h"
#include "kvfold/store.h"
#include "src/api/lowering.h"
#include "src/api/tensor_checks.h"
#include "src/core/rows.h"
#include "src/core/status_macros.h"

namespace kvfold {
namespace {

constexpr Device kCpu = Device::Cpu();

// A channel's power counts as if this many more samples had the median channel's, so that a small
// sample cannot make a channel look unused.
constexpr double kPriorSamples = 4;

// One number for each channel of a head.
using Channels = std::vector<double>;

absl::Status CheckSamples(const ConstTensor& keys, const ConstTensor& queries) {
  const Axis tokens = {"tokens", 1, kMaxTokensPerCall};
  KVFOLD_RETURN_IF_ERROR(
      CheckTensor("keys", keys, kCpu, kFloatTypes,
                  {tokens, {"kv_heads", 1, kMaxHeads}, {"head_dim", kMinHeadDim, kMaxHeadDim}}));
  KVFOLD_RETURN_IF_ERROR(
      CheckTensor("queries", queries, kCpu, kFloatTypes,
                  {tokens, {"query_heads", 1, kMaxHeads}, {"head_dim", keys.shape[2]}}));
  return CheckQueryHeads(queries.shape[1], keys.shape[1]);
}

// The rows of a tensor that belong to one KV head.
struct HeadSample {
  HeadSample(std::string_view name, const ConstTensor& tensor, int kv_head, int64_t kv_heads)
      : name(name),
        rows(Lower(tensor)),
        tokens(tensor.shape[0]),
        group(static_cast<int>(tensor.shape[1] / kv_heads)),
        first_head(kv_head * group),
        channels(static_cast<int>(tensor.shape[2])) {}

  double Count() const { return static_cast<double>(tokens * group); }

  // The mean of term(element, token, channel) in each channel.
  template <typename Term>
  absl::StatusOr<Channels> Mean(Term term) const {
    Channels means(channels);
    for (int64_t token = 0; token < tokens; ++token) {
      for (int head = first_head; head < first_head + group; ++head) {
        const std::byte* row = rows.Row(token, head);
        for (int channel = 0; channel < channels; ++channel) {
          means[channel] += term(double{ReadFloat(row, rows.dtype, channel)}, token, channel);
        }
      }
    }
    for (double& mean : means) {
      if (!std::isfinite(mean)) return BadArgument(name, "holds a NaN or an infinity");
      mean /= Count();
    }
    return means;
  }

  absl::StatusOr<Channels> Power() const {
    return Mean([](double x, int64_t, int) { return x * x; });
  }

  std::string_view name;
  ConstRows rows;
  int64_t tokens;
  int group;
  int first_head;
  int channels;
};

// Every result is positive. A head with no power at all counts as uniform.
Channels WithPrior(Channels powers, double samples) {
  Channels used = powers;
  std::erase(used, 0.0);
  const auto median = used.begin() + std::ssize(used) / 2;
  std::ranges::nth_element(used, median);
  const double prior = used.empty() ? 1 : *median;
  for (double& power : powers) {
    power = (samples * power + kPriorSamples * prior) / (samples + kPriorSamples);
  }
  return powers;
}

// A rotating codec spreads its error evenly over the channels, so the logits' error is proportional
// to sum(variance * gain^2) * sum(query_power / gain^2). This gain minimises that product.
Channels BestGains(const Channels& variances, const Channels& query_powers) {
  Channels gains(variances.size());
  double power = 0;
  for (size_t i = 0; i < gains.size(); ++i) {
    gains[i] = std::sqrt(std::sqrt(query_powers[i] / variances[i]));
    power += variances[i] * gains[i] * gains[i] / static_cast<double>(gains.size());
  }
  // Unit power is well inside the range of every codec.
  for (double& gain : gains) gain /= std::sqrt(power);
  return gains;
}

// The keys as a cache of this format gives them back.
absl::StatusOr<std::vector<float>> RoundTrip(Format format, const ConstTensor& keys,
                                             const std::optional<KeyBalance>& balance) {
  const int64_t tokens = keys.shape[0];
  const int64_t heads = keys.shape[1];
  const int dim = static_cast<int>(keys.shape[2]);
  const int64_t slot_bytes = format.SlotBytes(dim);
  std::vector<uint8_t> page(heads * tokens * slot_bytes);
  const Tensor pages = Tensor::Dense(page.data(), DType::kU8, kCpu, {1, heads, tokens, slot_bytes});
  KVFOLD_ASSIGN_OR_RETURN(CacheView cache, CacheView::Wrap(format, pages, dim));
  if (balance.has_value()) {
    KVFOLD_ASSIGN_OR_RETURN(cache, cache.WithKeyBalance(*balance));
  }
  std::vector<int32_t> indices(tokens);
  std::iota(indices.begin(), indices.end(), 0);
  const Tensor slots = Tensor::Dense(indices.data(), DType::kI32, kCpu, {tokens});
  const auto as_rows = [&](std::vector<float>& numbers) {
    return Tensor::Dense(numbers.data(), DType::kF32, kCpu, {tokens, heads, dim});
  };
  std::vector<float> loaded(tokens * heads * dim);
  std::vector<float> unused_values(loaded.size());
  const Context one_thread = {.threads = 1};
  KVFOLD_RETURN_IF_ERROR(Store(cache, keys, keys, slots, one_thread));
  KVFOLD_RETURN_IF_ERROR(Load(cache, slots, as_rows(loaded), as_rows(unused_values), one_thread));
  return loaded;
}

}  // namespace

absl::Status FitKeyBalance(const ConstTensor& keys, const ConstTensor& queries,
                           const Tensor& offset, const Tensor& gain) {
  KVFOLD_RETURN_IF_ERROR(CheckSamples(keys, queries));
  const int64_t heads = keys.shape[1];
  const std::initializer_list<Axis> axes = {{"kv_heads", heads}, {"head_dim", keys.shape[2]}};
  KVFOLD_RETURN_IF_ERROR(CheckOutput("offset", offset, kCpu, {DType::kF32}, axes));
  KVFOLD_RETURN_IF_ERROR(CheckOutput("gain", gain, kCpu, {DType::kF32}, axes));
  if (offset.data == gain.data) return BadArgument("gain", "is the same memory as offset");

  for (int head = 0; head < heads; ++head) {
    const HeadSample k("keys", keys, head, heads);
    const HeadSample q("queries", queries, head, heads);
    KVFOLD_ASSIGN_OR_RETURN(const Channels means, k.Mean([](double x, int64_t, int) { return x; }));
    const auto squared_deviation = [&](double x, int64_t, int channel) {
      return (x - means[channel]) * (x - means[channel]);
    };
    KVFOLD_ASSIGN_OR_RETURN(const Channels variances, k.Mean(squared_deviation));
    KVFOLD_ASSIGN_OR_RETURN(const Channels query_powers, q.Power());
    const Channels gains =
        BestGains(WithPrior(variances, k.Count()), WithPrior(query_powers, q.Count()));
    std::ranges::copy(means, static_cast<float*>(offset.data) + head * offset.strides[0]);
    std::ranges::copy(gains, static_cast<float*>(gain.data) + head * gain.strides[0]);
  }
  return absl::OkStatus();
}

absl::StatusOr<float> LogitNoise(Format format, const ConstTensor& keys, const ConstTensor& queries,
                                 const std::optional<KeyBalance>& balance,
                                 std::optional<float> scale) {
  KVFOLD_RETURN_IF_ERROR(CheckSamples(keys, queries));
  KVFOLD_RETURN_IF_ERROR(CheckLogitScale(scale));
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<float> loaded, RoundTrip(format, keys, balance));
  const int64_t heads = keys.shape[1];
  const int64_t dim = keys.shape[2];
  double worst = 0;
  for (int head = 0; head < heads; ++head) {
    const auto squared_error = [&](double x, int64_t token, int channel) {
      const double error = x - loaded[(token * heads + head) * dim + channel];
      return error * error;
    };
    KVFOLD_ASSIGN_OR_RETURN(const Channels errors,
                            HeadSample("keys", keys, head, heads).Mean(squared_error));
    KVFOLD_ASSIGN_OR_RETURN(const Channels powers,
                            HeadSample("queries", queries, head, heads).Power());
    // A codec's errors in different channels are nearly independent.
    worst = std::max(worst, std::inner_product(errors.begin(), errors.end(), powers.begin(), 0.0));
  }
  return static_cast<float>(std::sqrt(worst) * std::abs(scale.value_or(1 / std::sqrt(dim))));
}

}  // namespace kvfold
