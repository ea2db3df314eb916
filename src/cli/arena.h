// The tensors around a call, kept alive together.
#ifndef SRC_CLI_ARENA_H_
#define SRC_CLI_ARENA_H_

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/attend.h"
#include "kvfold/buffer.h"
#include "src/cli/rig.h"

namespace kvfold::cli {

// Owns tensors on a rig's device until it goes.
class Arena {
 public:
  explicit Arena(Rig& rig) : rig_(rig) {}

  absl::StatusOr<Tensor> Keep(absl::StatusOr<Buffer> buffer, DType dtype,
                              std::initializer_list<int64_t> shape);
  absl::StatusOr<Tensor> Zeros(DType dtype, std::initializer_list<int64_t> shape);
  absl::StatusOr<Tensor> Noise(std::initializer_list<int64_t> shape);

  template <typename T>
  absl::StatusOr<Tensor> Upload(const std::vector<T>& elements, DType dtype,
                                std::initializer_list<int64_t> shape) {
    return Keep(rig_.Upload(elements), dtype, shape);
  }

  // The rig's context, with a zeroed Health.
  absl::StatusOr<Context> MakeContext();
  // Gives the context the workspace that this call needs, and names its kernel.
  absl::StatusOr<std::string> PrepareAttend(const CacheView& cache, const AttendArgs& args,
                                            Context& context);

 private:
  Rig& rig_;
  std::vector<Buffer> buffers_;
};

}  // namespace kvfold::cli

#endif  // SRC_CLI_ARENA_H_
