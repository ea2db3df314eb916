// Turns checked public arguments into the plain data that back ends take.
#ifndef SRC_API_LOWERING_H_
#define SRC_API_LOWERING_H_

#include <cstddef>
#include <optional>
#include <type_traits>

#include "absl/status/statusor.h"
#include "kvfold/cache_view.h"
#include "kvfold/context.h"
#include "kvfold/tensor.h"
#include "src/core/calls.h"

namespace kvfold {

Cache Lower(const CacheView& cache);

// Checks the context too, but for its workspace.
absl::StatusOr<Execution> Lower(const Context& context, Device device);

template <typename Void>
auto Lower(const BasicTensor<Void>& tensor) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  const auto stride = [&](int axis) {
    return tensor.shape[axis] > 1 ? tensor.strides[axis] * SizeOf(tensor.dtype) : 0;
  };
  return BasicRows<Byte>{static_cast<Byte*>(tensor.data), tensor.dtype, stride(0), stride(1)};
}

inline Rows Lower(const std::optional<Tensor>& tensor) {
  return tensor.has_value() ? Lower(*tensor) : Rows{};
}

template <typename Element>
const Element* DataOrNull(const std::optional<ConstTensor>& tensor) {
  return tensor.has_value() ? static_cast<const Element*>(tensor->data) : nullptr;
}

}  // namespace kvfold

#endif  // SRC_API_LOWERING_H_
