// From C's arguments to C++'s. This checks only what the C++ types cannot hold.
#ifndef SRC_C_API_ARGUMENTS_H_
#define SRC_C_API_ARGUMENTS_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/cache_view.h"
#include "kvfold/context.h"
#include "kvfold/format.h"
#include "kvfold/kvfold.h"
#include "kvfold/tensor.h"
#include "src/core/status_macros.h"

namespace kvfold::c_api {

absl::Status CheckNotNull(std::string_view name, const void* pointer);

absl::StatusOr<Format> ToFormat(const char* format);
absl::StatusOr<Device> ToDevice(std::string_view name, kvfold_device device);
absl::StatusOr<Tensor> ToTensor(std::string_view name, const kvfold_tensor* tensor);
absl::StatusOr<std::optional<Tensor>> ToOptional(std::string_view name,
                                                 const kvfold_tensor& tensor);
absl::StatusOr<std::optional<KeyBalance>> ToBalance(const kvfold_tensor& offset,
                                                    const kvfold_tensor& gain);
absl::StatusOr<Context> ToContext(const kvfold_context* context);

template <typename Number>
std::optional<Number> UnlessZero(Number option) {
  return option == 0 ? std::nullopt : std::optional(option);
}

// Checks the struct_size that a struct begins with. Every struct still has its first release's
// size; one that grows must go on taking that size, with zeros for the new fields.
absl::Status CheckStructSize(std::string_view name, const void* given, size_t known_size);

// A struct from a newer header is fine as long as it leaves the newer fields zero.
absl::Status CheckInputStruct(std::string_view name, const void* given, size_t known_size);

template <typename Struct>
absl::Status CheckInputStruct(std::string_view name, const Struct* given) {
  return CheckInputStruct(name, given, sizeof(Struct));
}

// Zeroes all but struct_size, so that a newer header's fields read as their defaults.
template <typename Struct>
absl::Status ClearOutputStruct(std::string_view name, Struct* given) {
  KVFOLD_RETURN_IF_ERROR(CheckStructSize(name, given, sizeof(Struct)));
  const size_t size = given->struct_size;
  std::memset(given, 0, size);
  given->struct_size = size;
  return absl::OkStatus();
}

}  // namespace kvfold::c_api

#endif  // SRC_C_API_ARGUMENTS_H_
