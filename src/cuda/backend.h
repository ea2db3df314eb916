// The CUDA back end.
#ifndef SRC_CUDA_BACKEND_H_
#define SRC_CUDA_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "src/core/calls.h"

namespace kvfold::cuda {

absl::StatusOr<std::string> DeviceName(int device);
absl::StatusOr<std::byte*> AllocateZeroed(int device, int64_t bytes);
void Free(std::byte* memory);
// Both wait: the first for the whole device, the second for the execution's stream.
absl::Status Copy(int device, void* destination, const void* source, size_t bytes);
absl::StatusOr<Health> ReadHealth(const Execution& execution);

// These only enqueue work on the execution's stream.
absl::Status Store(const StoreCall& call, const Execution& execution);
absl::Status Load(const LoadCall& call, const Execution& execution);
absl::Status Merge(const MergeCall& call, const Execution& execution);
absl::Status Attend(const AttendCall& call, const Execution& execution);

absl::StatusOr<int64_t> WorkspaceBytes(const AttendCall& call, const Execution& execution);
absl::StatusOr<std::string> KernelName(const AttendCall& call, const Execution& execution);

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_BACKEND_H_
