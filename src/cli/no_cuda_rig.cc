// Takes the place of cuda_rig.cc in a CPU-only build.
#include "src/cli/rig.h"

namespace kvfold::cli {

absl::StatusOr<std::unique_ptr<Rig>> MakeCudaRig(Device /*device*/, const Context& /*context*/) {
  return absl::UnavailableError("this kvfold was built without CUDA");
}

}  // namespace kvfold::cli
