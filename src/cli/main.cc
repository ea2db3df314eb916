// Runs the command that the command line names.
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <system_error>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "src/cli/command_line.h"
#include "src/cli/report.h"
#include "src/core/messages.h"
#include "src/core/status_macros.h"

namespace kvfold::cli {
namespace {

// `bazel run` starts a program in its runfiles, and says where the user was.
void ReturnToUsersDirectory() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started.
  const char* const directory = std::getenv("BUILD_WORKING_DIRECTORY");
  std::error_code error;
  if (directory != nullptr) std::filesystem::current_path(directory, error);
  if (error) Tell(absl::StrCat("cannot enter ", directory, ": ", error.message()));
}

absl::StatusOr<std::vector<std::string>> ReadCases(const std::string& path) {
  std::ifstream file(path == "-" ? "/dev/stdin" : path);
  std::vector<std::string> lines;
  for (std::string text; std::getline(file, text);) {
    for (std::string_view line : absl::StrSplit(text, '\r')) {
      absl::ConsumePrefix(&line, "\uFEFF");  // Windows starts UTF-8 with this mark.
      line = absl::StripAsciiWhitespace(line.substr(0, line.find('#')));
      if (!line.empty()) lines.emplace_back(line);
    }
  }
  if (!file.eof()) return Invalid("--cases: cannot read ", path);
  if (lines.empty()) return Invalid("--cases: ", path, " has no cases");
  return lines;
}

absl::Status RunBenchFile(const std::string& path, const BenchOptions& shared, bool json) {
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<std::string> lines, ReadCases(path));
  int failures = 0;
  for (const std::string& line : lines) {
    Report report(json ? Report::Style::kJsonLine : Report::Style::kTable);
    report.AddFact("options", line);
    report.Say(absl::StrCat("# ", line));
    const absl::StatusOr<BenchOptions> options = ParseBenchLine(line, shared);
    const absl::Status status = options.ok() ? RunBench(*options, report) : options.status();
    if (!status.ok()) report.AddError(Within(line, status));
    if (!report.Finish().ok()) ++failures;
  }
  if (failures > 0) return absl::AbortedError(absl::StrCat(failures, " of the lines failed"));
  return absl::OkStatus();
}

absl::Status Run(const CommandLine& line) {
  ReturnToUsersDirectory();
  if (line.bench && line.bench_cases)
    return RunBenchFile(*line.bench_cases, *line.bench, line.json);
  Report report(line.json ? Report::Style::kJson : Report::Style::kTable);
  if (line.eval) KVFOLD_RETURN_IF_ERROR(RunEval(*line.eval, report));
  if (line.bench) KVFOLD_RETURN_IF_ERROR(RunBench(*line.bench, report));
  if (line.formats) KVFOLD_RETURN_IF_ERROR(RunFormats(*line.formats, report));
  return report.Finish();
}

}  // namespace
}  // namespace kvfold::cli

int main(int argc, char** argv) {
  const auto line = kvfold::cli::ParseCommandLine(argc, argv);
  if (const int* const exit_status = std::get_if<int>(&line)) return *exit_status;
  const absl::Status status = kvfold::cli::Run(std::get<kvfold::cli::CommandLine>(line));
  if (!status.ok()) kvfold::cli::Tell(status.message());
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
