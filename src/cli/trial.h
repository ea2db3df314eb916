// Stores a layer's activations in one format after another, and attends over them.
#ifndef SRC_CLI_TRIAL_H_
#define SRC_CLI_TRIAL_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/attend.h"
#include "kvfold/format.h"
#include "src/cli/activations.h"
#include "src/cli/arena.h"
#include "src/cli/rig.h"

namespace kvfold::cli {

struct TrialResult {
  std::vector<float> output;  // [queries, query_heads, head_dim].
  int64_t saturated_vectors;
  double store_microseconds_per_token;
  double decode_microseconds;  // The last query alone.
};

class Trial {
 public:
  // Uses the last `queries` queries.
  Trial(Rig& rig, const Activations& layer, int64_t queries)
      : rig_(rig), layer_(layer), queries_(queries), arena_(rig) {}

  // Call once, before Run.
  absl::Status Upload();
  absl::StatusOr<TrialResult> Run(Format format);

 private:
  absl::StatusOr<Tensor> UploadVectors(const Vectors& vectors, int64_t first);
  absl::Status StoreFrom(int64_t first, const CacheView& cache, const Context& context) const;

  Rig& rig_;
  const Activations& layer_;
  int64_t queries_;
  Arena arena_;
  Tensor keys_;
  Tensor values_;
  Tensor slots_;
  AttendArgs args_;  // All but the output.
};

}  // namespace kvfold::cli

#endif  // SRC_CLI_TRIAL_H_
