// kvfold formats.
#ifndef SRC_CLI_FORMATS_H_
#define SRC_CLI_FORMATS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "src/cli/report.h"

namespace kvfold::cli {

// As typed.
struct FormatsOptions {
  std::vector<std::string> formats;
  std::optional<std::string> model;
  std::optional<std::string> shape;
  std::optional<int> layers;
  std::string context = "32k";
  std::string memory = "16GiB";
};

absl::Status RunFormats(const FormatsOptions& options, Report& report);

}  // namespace kvfold::cli

#endif  // SRC_CLI_FORMATS_H_
