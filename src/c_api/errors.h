// The edge of the library, where a status or an exception becomes a code and a message.
#ifndef SRC_C_API_ERRORS_H_
#define SRC_C_API_ERRORS_H_

#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kvfold/kvfold.h"

namespace kvfold::c_api {

kvfold_status Run(absl::FunctionRef<absl::Status()> call);

// Writes as much of the text as fits, and a terminator. The destination is not empty.
void CopyText(std::string_view text, absl::Span<char> destination);

}  // namespace kvfold::c_api

#endif  // SRC_C_API_ERRORS_H_
