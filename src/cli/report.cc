#include "src/cli/report.h"

#include <algorithm>
#include <cstdio>
#include <type_traits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

namespace kvfold::cli {
namespace {

using Json = nlohmann::ordered_json;

Json ToJson(const Value& value) {
  return std::visit(
      []<typename T>(const T& held) -> Json {
        if constexpr (std::is_same_v<T, std::monostate>) {
          return nullptr;
        } else {
          return held;
        }
      },
      value);
}

Json ToJson(const std::vector<Field>& fields) {
  Json object = Json::object();
  for (const Field& field : fields) object[field.key] = ToJson(field.value);
  return object;
}

std::string CellText(const Field& field) {
  if (!field.text.empty()) return field.text;
  if (const auto* text = std::get_if<std::string>(&field.value)) return *text;
  return ToJson(field.value).dump();
}

std::string TableLine(const std::vector<Field>& row, bool headings) {
  std::string line;
  for (const Field& field : row) {
    if (field.heading.empty()) continue;
    const int width = std::max(field.width, static_cast<int>(field.heading.size()));
    absl::StrAppendFormat(&line, "%*s  ",
                          std::holds_alternative<std::string>(field.value) ? -width : width,
                          headings ? field.heading : CellText(field));
  }
  absl::StripTrailingAsciiWhitespace(&line);
  return line;
}

void WriteLine(std::FILE* stream, std::string_view line) {
  std::fputs(absl::StrCat(line, "\n").c_str(), stream);
  std::fflush(stream);
}

}  // namespace

std::string Fixed(std::optional<double> number, int decimals, std::string_view unit) {
  return number.has_value() ? absl::StrFormat("%.*f%s", decimals, *number, unit) : "-";
}

std::string Percent(std::optional<double> share, int decimals) {
  return share.has_value() ? Fixed(*share * 100, decimals, "%") : "-";
}

std::string Printable(std::string_view text) {
  std::string printable(text);
  std::ranges::replace_if(printable, absl::ascii_iscntrl, '?');
  return printable;
}

void Tell(std::string_view message) {
  WriteLine(stderr, absl::StrCat("kvfold: ", Printable(message)));
}

void Report::Say(std::string_view line) const {
  if (style_ == Style::kTable) WriteLine(stdout, Printable(line));
}

void Report::AddFact(std::string key, Value value) {
  facts_.push_back({std::move(key), std::move(value)});
}

void Report::AddRow(std::vector<Field> row) {
  if (rows_.empty()) Say(TableLine(row, /*headings=*/true));
  Say(TableLine(row, /*headings=*/false));
  rows_.push_back(std::move(row));
}

void Report::AddError(const absl::Status& error) {
  Tell(error.message());
  errors_.emplace_back(error.message());
}

void Report::PrintJson() const {
  Json object = ToJson(facts_);
  object["rows"] = Json::array();
  for (const std::vector<Field>& row : rows_) object["rows"].push_back(ToJson(row));
  object["errors"] = errors_;
  WriteLine(stdout, object.dump(style_ == Style::kJsonLine ? -1 : 2, ' ', /*ensure_ascii=*/false,
                                Json::error_handler_t::replace));
}

absl::Status Report::Finish() const {
  if (style_ != Style::kTable) PrintJson();
  if (std::ferror(stdout) != 0) return absl::DataLossError("could not write the output");
  if (errors_.empty()) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat(errors_.size(), " of the cases failed"));
}

}  // namespace kvfold::cli
