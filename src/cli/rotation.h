// How many copies of its data a timed call needs, so that each is cold when its turn comes.
#ifndef SRC_CLI_ROTATION_H_
#define SRC_CLI_ROTATION_H_

#include "absl/status/statusor.h"
#include "src/cli/rig.h"

namespace kvfold::cli {

// More would make a tiny case slow to set up.
inline constexpr int kMostCopies = 512;

struct Rotation {
  int copies;
  bool cold;  // Whether they are enough to push each other out of the processor's caches.
};

// In doubles, since a size that was typed can overflow an integer.
struct Footprint {
  double touched_per_call;
  double allocated_per_copy;
  double allocated_once;
};

// Fails if not even one copy fits.
absl::StatusOr<Rotation> PlanRotation(const Rig& rig, const Footprint& bytes);

}  // namespace kvfold::cli

#endif  // SRC_CLI_ROTATION_H_
