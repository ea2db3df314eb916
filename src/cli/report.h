// What a command prints: a table whose rows appear as they are measured, or one JSON object.
#ifndef SRC_CLI_REPORT_H_
#define SRC_CLI_REPORT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"

namespace kvfold::cli {

using Value = std::variant<std::monostate, bool, int64_t, double, std::string>;

inline Value OrNull(std::optional<double> number) {
  return number.has_value() ? Value(*number) : Value();
}

// One value of a row. Every row of a report has the same fields.
struct Field {
  std::string key;  // In JSON.
  Value value;
  std::string heading = {};  // In the table. A field without one is left out there.
  std::string text = {};     // In the table. By default, the value as it is.
  int width = 0;             // At least the heading's. Strings align left, and the rest right.
};

// For Field::text: "12.30x", or "-" for no number.
std::string Fixed(std::optional<double> number, int decimals, std::string_view unit = "");
std::string Percent(std::optional<double> share, int decimals);

// Makes text from a file or a command line safe for a terminal.
std::string Printable(std::string_view text);

class Report {
 public:
  enum class Style : uint8_t { kTable, kJson, kJsonLine };

  explicit Report(Style style) : style_(style) {}

  // A line of the text output only.
  void Say(std::string_view line) const;
  // A top-level member of the JSON output only.
  void AddFact(std::string key, Value value);
  void AddRow(std::vector<Field> row);
  // A failure that does not stop the remaining rows.
  void AddError(const absl::Status& error);

  // Prints the JSON, and fails if there were errors.
  absl::Status Finish() const;

 private:
  void PrintJson() const;

  Style style_;
  std::vector<Field> facts_;
  std::vector<std::vector<Field>> rows_;
  std::vector<std::string> errors_;
};

// Writes "kvfold: <message>" to stderr.
void Tell(std::string_view message);

}  // namespace kvfold::cli

#endif  // SRC_CLI_REPORT_H_
