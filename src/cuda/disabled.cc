// The CUDA back end of a CPU-only build: every call says so.
#include "src/cuda/backend.h"

namespace kvfold::cuda {
namespace {

absl::Status Disabled() {
  return absl::UnavailableError("device: this kvfold was built without CUDA");
}

}  // namespace

absl::StatusOr<std::string> DeviceName(int) { return Disabled(); }
absl::StatusOr<std::byte*> AllocateZeroed(int, int64_t) { return Disabled(); }
void Free(std::byte*) {}
absl::Status Copy(int, void*, const void*, size_t) { return Disabled(); }
absl::StatusOr<Health> ReadHealth(const Execution&) { return Disabled(); }
absl::Status Store(const StoreCall&, const Execution&) { return Disabled(); }
absl::Status Load(const LoadCall&, const Execution&) { return Disabled(); }
absl::Status Merge(const MergeCall&, const Execution&) { return Disabled(); }
absl::Status Attend(const AttendCall&, const Execution&) { return Disabled(); }
absl::StatusOr<int64_t> WorkspaceBytes(const AttendCall&, const Execution&) { return Disabled(); }
absl::StatusOr<std::string> KernelName(const AttendCall&, const Execution&) { return Disabled(); }

}  // namespace kvfold::cuda
