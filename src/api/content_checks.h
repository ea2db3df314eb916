// Checks of what index and scale tensors hold. They read the tensors, so only CPU calls run them;
// GPU kernels guard themselves and report through Health.
#ifndef SRC_API_CONTENT_CHECKS_H_
#define SRC_API_CONTENT_CHECKS_H_

#include "absl/status/status.h"
#include "src/core/calls.h"

namespace kvfold {

absl::Status CheckContents(const Cache& cache, const Slots& slots);
absl::Status CheckContents(const AttendCall& call);

}  // namespace kvfold

#endif  // SRC_API_CONTENT_CHECKS_H_
