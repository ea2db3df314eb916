// Small helpers for host vectors, buffers and tensors.
#ifndef SRC_CLI_TENSORS_H_
#define SRC_CLI_TENSORS_H_

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvfold/buffer.h"
#include "kvfold/tensor.h"
#include "src/core/status_macros.h"

namespace kvfold::cli {

template <typename T>
std::vector<T> Consecutive(int64_t first, int64_t count) {
  std::vector<T> numbers(count);
  std::iota(numbers.begin(), numbers.end(), static_cast<T>(first));
  return numbers;
}

template <typename T>
absl::Span<const std::byte> BytesOf(const std::vector<T>& elements) {
  return {reinterpret_cast<const std::byte*>(elements.data()), elements.size() * sizeof(T)};
}

template <typename T>
absl::StatusOr<std::vector<T>> Download(const Buffer& buffer) {
  std::vector<T> elements(buffer.size() / sizeof(T));
  auto* bytes = reinterpret_cast<std::byte*>(elements.data());
  KVFOLD_RETURN_IF_ERROR(buffer.CopyToHost({bytes, elements.size() * sizeof(T)}));
  return elements;
}

// Rows [first, first + count).
template <typename Void>
BasicTensor<Void> SliceRows(BasicTensor<Void> tensor, int64_t first, int64_t count) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  tensor.data = static_cast<Byte*>(tensor.data) + first * tensor.strides[0] * SizeOf(tensor.dtype);
  tensor.shape[0] = count;
  return tensor;
}

}  // namespace kvfold::cli

#endif  // SRC_CLI_TENSORS_H_
