// Reads the safetensors format: https://huggingface.co/docs/safetensors
#ifndef SRC_IO_SAFETENSORS_H_
#define SRC_IO_SAFETENSORS_H_

#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace kvfold::io {

// A row-major, little-endian tensor. It lives as long as any copy of its Safetensors.
struct StoredTensor {
  std::string dtype;  // As the file spells it: "F16", "BF16", "F32", "U8", "I64", ...
  std::vector<int64_t> shape;
  absl::Span<const uint8_t> bytes;  // At any alignment.

  int64_t num_elements() const;
  // For example "BF16 [512, 8, 128]".
  std::string Describe() const;

  // Converts elements first, first + 1, ... of a float, integer or boolean tensor.
  absl::Status ReadFloats(int64_t first, absl::Span<float> out) const;
  absl::StatusOr<std::vector<float>> Floats() const;

  // The bytes as they are, in elements of T.
  template <typename T>
  std::vector<T> CopyAs() const {
    std::vector<T> elements(bytes.size() / sizeof(T));
    if (!elements.empty()) std::memcpy(elements.data(), bytes.data(), elements.size() * sizeof(T));
    return elements;
  }
};

class Safetensors {
 public:
  template <typename Value>
  using ByName = std::map<std::string, Value, std::less<>>;

  // Reads only the header, so the file's size does not matter. Errors start with the path.
  static absl::StatusOr<Safetensors> Open(const std::string& path);
  // The bytes must outlive the result.
  static absl::StatusOr<Safetensors> Parse(std::string_view bytes);

  // The error lists the names that the file has.
  absl::StatusOr<StoredTensor> Get(std::string_view name) const;
  const ByName<StoredTensor>& tensors() const { return tensors_; }
  const ByName<std::string>& metadata() const { return metadata_; }
  // The first few names, for a message.
  std::string ListNames() const;

 private:
  Safetensors() = default;

  std::shared_ptr<void> mapping_;
  ByName<StoredTensor> tensors_;
  ByName<std::string> metadata_;
};

}  // namespace kvfold::io

#endif  // SRC_IO_SAFETENSORS_H_
