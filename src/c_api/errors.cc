#include "src/c_api/errors.h"

#include <array>
#include <exception>
#include <new>
#include <string_view>

namespace kvfold::c_api {
namespace {

// Of a fixed size, so that reporting a failed allocation needs no other.
thread_local std::array<char, 1024> last_error = {};

kvfold_status Fail(kvfold_status code, std::string_view message) {
  CopyText(message, absl::MakeSpan(last_error));
  return code;
}

kvfold_status CodeOf(const absl::Status& failure) {
  switch (failure.code()) {
    case absl::StatusCode::kInvalidArgument:
      return KVFOLD_INVALID_ARGUMENT;
    case absl::StatusCode::kUnavailable:
      return KVFOLD_UNAVAILABLE;
    case absl::StatusCode::kResourceExhausted:
      return KVFOLD_OUT_OF_MEMORY;
    default:
      return KVFOLD_INTERNAL;
  }
}

}  // namespace

kvfold_status Run(absl::FunctionRef<absl::Status()> call) {
  try {
    const absl::Status status = call();
    return status.ok() ? KVFOLD_OK : Fail(CodeOf(status), status.message());
  } catch (const std::bad_alloc&) {
    return Fail(KVFOLD_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return Fail(KVFOLD_INTERNAL, error.what());
  }
}

void CopyText(std::string_view text, absl::Span<char> destination) {
  destination[text.copy(destination.data(), destination.size() - 1)] = '\0';
}

}  // namespace kvfold::c_api

const char* kvfold_last_error() { return kvfold::c_api::last_error.data(); }
