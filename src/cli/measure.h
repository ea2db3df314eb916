// Times one benchmark case with its data cold, and the floor for the same bytes.
#ifndef SRC_CLI_MEASURE_H_
#define SRC_CLI_MEASURE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/format.h"
#include "src/cli/batch.h"
#include "src/cli/cache_pool.h"
#include "src/cli/catalog.h"
#include "src/cli/rig.h"
#include "src/cli/rotation.h"

namespace kvfold::cli {

struct BenchCase {
  LayerKind kind;
  Format format;
  PageLayout layout;
  std::optional<int> page_size;  // None means one page for each sequence.
  Batch batch;                   // A store writes the batch's queries' tokens.
  bool alibi;
  bool exact_tail;
  int exact_window;  // How many of each sequence's last tokens are exact, or 0.
  bool key_balance;
};

struct Measurement {
  double microseconds = 0;
  double floor_microseconds = 0;
  int64_t bytes = 0;  // What one call must move.
  int64_t workspace_bytes = 0;
  double flops = 0;
  Rotation rotation = {};
  std::string kernel;
  absl::Status check;  // Whether the timed calls gave a sound result.
};

absl::StatusOr<Measurement> MeasureAttend(Rig& rig, const BenchCase& bench, double seconds);
absl::StatusOr<Measurement> MeasureStore(Rig& rig, const BenchCase& bench, double seconds);

}  // namespace kvfold::cli

#endif  // SRC_CLI_MEASURE_H_
