// Reads the options of every command.
#ifndef SRC_CLI_COMMAND_LINE_H_
#define SRC_CLI_COMMAND_LINE_H_

#include <optional>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "src/cli/bench.h"
#include "src/cli/eval.h"
#include "src/cli/formats.h"

namespace kvfold::cli {

struct CommandLine {
  // One of these three is set.
  std::optional<EvalOptions> eval;
  std::optional<BenchOptions> bench;
  std::optional<FormatsOptions> formats;
  std::optional<std::string> bench_cases;  // The path of a file with a line of options for each.
  bool json = false;
};

// Gives an exit status instead once it has printed help, or what is wrong.
std::variant<CommandLine, int> ParseCommandLine(int argc, char** argv);

// The line's options replace those of `options`.
absl::StatusOr<BenchOptions> ParseBenchLine(const std::string& line, BenchOptions options);

}  // namespace kvfold::cli

#endif  // SRC_CLI_COMMAND_LINE_H_
