// kvfold bench.
#ifndef SRC_CLI_BENCH_H_
#define SRC_CLI_BENCH_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "src/cli/report.h"
#include "src/cli/rig.h"

namespace kvfold::cli {

// As typed. Every combination of the lists is a case, and an empty list means its default.
struct BenchOptions {
  bool store = false;
  std::vector<std::string> models;
  std::vector<std::string> shapes;
  std::vector<std::string> formats;
  std::vector<std::string> sizes;
  std::vector<std::string> batches;
  std::vector<std::string> contexts;
  std::vector<std::string> queries;
  std::vector<std::string> tokens;
  std::vector<std::string> page_sizes;
  std::vector<std::string> layouts;
  std::optional<std::string> window;
  std::optional<float> softcap;
  bool sinks = false;
  bool alibi = false;
  bool exact_tail = false;
  std::optional<std::string> exact_window;
  bool key_balance = false;
  bool no_baseline = false;
  std::optional<double> seconds;
  DeviceOptions device;
};

absl::Status RunBench(const BenchOptions& options, Report& report);

}  // namespace kvfold::cli

#endif  // SRC_CLI_BENCH_H_
