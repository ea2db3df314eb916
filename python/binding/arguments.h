// Python's arguments and exceptions, as the library's types and statuses.
#ifndef PYTHON_BINDING_ARGUMENTS_H_
#define PYTHON_BINDING_ARGUMENTS_H_

#include <tvm/ffi/any.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvfold/format.h"
#include "kvfold/tensor.h"

namespace kvfold::python {

// The library's name for an argument, and Python's.
using Renames = std::initializer_list<std::pair<std::string_view, std::string_view>>;

// Throws what Python raises as ValueError for a bad argument, and as RuntimeError for the rest.
void Raise(const absl::Status& status, Renames renames = {});

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result, Renames renames = {}) {
  Raise(result.status(), renames);
  return *std::move(result);
}

// A call's arguments, taken in order. A wrong type throws a TypeError that starts with `name`.
class Arguments {
 public:
  explicit Arguments(absl::Span<const tvm::ffi::AnyView> values) : rest_(values) {}

  Tensor Array(std::string_view name);
  std::optional<Tensor> OptionalArray(std::string_view name);
  Format FormatName();
  bool Flag(std::string_view name);
  int Integer(std::string_view name, int64_t least = std::numeric_limits<int>::min(),
              int64_t most = std::numeric_limits<int>::max());
  std::optional<int> OptionalInteger(std::string_view name);
  std::optional<float> OptionalNumber(std::string_view name);
  // Takes the next `count` arguments if all of them are None.
  bool TakeNones(size_t count);

 private:
  template <typename T>
  T Take(std::string_view name, std::string_view expected);

  absl::Span<const tvm::ffi::AnyView> rest_;
};

}  // namespace kvfold::python

#endif  // PYTHON_BINDING_ARGUMENTS_H_
