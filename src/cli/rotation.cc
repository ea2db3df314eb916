#include "src/cli/rotation.h"

#include <algorithm>
#include <cmath>

namespace kvfold::cli {

absl::StatusOr<Rotation> PlanRotation(const Rig& rig, const Footprint& bytes) {
  constexpr double kLeastColdBytes = 0x1p28;
  const double cold_bytes =
      std::max(kLeastColdBytes, 2 * static_cast<double>(rig.LastLevelCacheBytes()));
  // New memory is slow to touch on a CPU.
  const double most_bytes = (rig.device().is_cuda() ? 16 : 2) * cold_bytes;

  KVFOLD_RETURN_IF_ERROR(rig.CheckFits(bytes.allocated_once + bytes.allocated_per_copy));
  KVFOLD_ASSIGN_OR_RETURN(const int64_t free, rig.FreeBytes());
  const double budget =
      std::min(most_bytes, (static_cast<double>(free) - bytes.allocated_once) / 2);

  // Enough that cold_bytes of other data pass between two uses of a copy.
  const double wanted = 1 + std::ceil(cold_bytes / bytes.touched_per_call);
  const double affordable = std::floor(budget / bytes.allocated_per_copy);
  const double copies = std::clamp<double>(std::min(wanted, affordable), 1, kMostCopies);
  return Rotation{static_cast<int>(copies), copies * bytes.touched_per_call >= cold_bytes};
}

}  // namespace kvfold::cli
