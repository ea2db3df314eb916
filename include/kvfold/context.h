// Where and how a call runs.
#ifndef KVFOLD_CONTEXT_H_
#define KVFOLD_CONTEXT_H_

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/health.h"
#include "kvfold/tensor.h"

namespace kvfold {

// Whether the process started with KVFOLD_PORTABLE=1.
bool PortableByDefault();

struct Context {
  // A cudaStream_t. Calls on a GPU only enqueue work, so they can be captured in a graph.
  void* stream = nullptr;
  // Scratch for Attend: uint8 [bytes], 16-byte aligned, with any content. PlanAttend gives the
  // size. Calls that run at the same time need their own.
  std::optional<Tensor> workspace = {};
  // int64 [2] on the cache's device, laid out as a Health.
  std::optional<Tensor> health = {};
  // The most CPU threads to use. 0 means every core that the process may run on.
  int threads = 0;
  // Avoid architecture-specific kernels: no bulk copies, dependent launch or wgmma on a GPU, and
  // the baseline instruction set on a CPU.
  bool portable = PortableByDefault();
  // Without a workspace, Attend asks this for one of at least so many bytes. It suits an allocator
  // that orders reuse by stream, and saves the call to PlanAttend.
  std::function<Tensor(int64_t bytes)> allocate_workspace = {};
};

// Waits for context.stream and copies context.health to the host.
absl::StatusOr<Health> ReadHealth(const Context& context);

// OK, or an error that names each fault.
absl::Status CheckFaults(const Health& health);

}  // namespace kvfold

#endif  // KVFOLD_CONTEXT_H_
