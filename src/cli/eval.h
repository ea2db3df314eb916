// kvfold eval.
#ifndef SRC_CLI_EVAL_H_
#define SRC_CLI_EVAL_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "src/cli/activations.h"
#include "src/cli/report.h"
#include "src/cli/rig.h"

namespace kvfold::cli {

// As typed.
struct EvalOptions {
  std::optional<std::string> file;  // None means the built-in sample.
  ReadingHints hints;
  std::vector<std::string> formats;
  std::optional<int> queries;
  DeviceOptions device;
};

absl::Status RunEval(const EvalOptions& options, Report& report);

}  // namespace kvfold::cli

#endif  // SRC_CLI_EVAL_H_
