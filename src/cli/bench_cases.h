// Turns the lists on bench's command line into cases.
#ifndef SRC_CLI_BENCH_CASES_H_
#define SRC_CLI_BENCH_CASES_H_

#include <vector>

#include "absl/status/statusor.h"
#include "kvfold/tensor.h"
#include "src/cli/bench.h"
#include "src/cli/measure.h"

namespace kvfold::cli {

// Formats vary fastest. The default sizes depend on the device.
absl::StatusOr<std::vector<BenchCase>> ListCases(const BenchOptions& options, Device device);

}  // namespace kvfold::cli

#endif  // SRC_CLI_BENCH_CASES_H_
