// The checks of arguments that several calls share. Every error starts with the argument's name.
#ifndef SRC_API_TENSOR_CHECKS_H_
#define SRC_API_TENSOR_CHECKS_H_

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "kvfold/tensor.h"
#include "src/core/messages.h"

namespace kvfold {

template <typename... Parts>
absl::Status BadArgument(std::string_view name, const Parts&... cause) {
  return Invalid(name, ": ", cause...);
}

// The sizes that an axis may have.
struct Axis {
  Axis(std::string_view name, int64_t size) : Axis(name, size, size) {}
  Axis(std::string_view name, int64_t least, int64_t most) : name(name), least(least), most(most) {}

  std::string_view name;
  int64_t least;
  int64_t most;
};

inline constexpr std::array kFloatTypes = {DType::kF16, DType::kBf16, DType::kF32};

// Checks the device, dtype, shape and alignment, that no stride is negative and that the last is 1.
absl::Status CheckTensor(std::string_view name, const ConstTensor& tensor, Device device,
                         absl::Span<const DType> dtypes, std::initializer_list<Axis> axes);

// CheckTensor for a tensor that is written, so no two of its elements may overlap.
absl::Status CheckOutput(std::string_view name, const Tensor& tensor, Device device,
                         absl::Span<const DType> dtypes, std::initializer_list<Axis> axes);

absl::Status CheckHeadDim(int64_t head_dim);
absl::Status CheckQueryHeads(int64_t query_heads, int64_t kv_heads);
absl::Status CheckLogitScale(std::optional<float> scale);

}  // namespace kvfold

#endif  // SRC_API_TENSOR_CHECKS_H_
