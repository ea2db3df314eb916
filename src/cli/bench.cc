#include "src/cli/bench.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <ranges>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "src/cli/bench_cases.h"
#include "src/cli/measure.h"
#include "src/cli/progress.h"
#include "src/cli/units.h"
#include "src/core/messages.h"

namespace kvfold::cli {
namespace {

// A GPU's times are steady; a CPU shares its cores with other programs.
constexpr double kGpuSeconds = 0.04;
constexpr double kCpuSeconds = 0.1;

// What tells one case from another.
std::vector<Field> LabelsOf(const BenchCase& bench, bool store) {
  const std::string size =
      store ? FormatCount(bench.batch.parts.front().queries) : bench.batch.Name();
  const std::string page = bench.page_size.has_value() ? absl::StrCat(*bench.page_size) : "unpaged";
  return {{"model", bench.kind.name, "model"},
          {"page_size", page, "page"},
          {"layout", std::string(kPageLayoutNames[std::to_underlying(bench.layout)]), "layout"},
          {"size", size, store ? "tokens" : "size"},
          {"format", bench.format.Name(), "format"}};
}

const std::string& TextOf(const Field& label) { return std::get<std::string>(label.value); }

std::string NameOf(const BenchCase& bench, bool store) {
  return absl::StrJoin(LabelsOf(bench, store), " ",
                       [](std::string* name, const Field& label) { name->append(TextOf(label)); });
}

// Measures each case once, whether a row asks for it or only a comparison does.
class Measurements {
 public:
  Measurements(Rig& rig, bool store, double seconds)
      : rig_(rig), store_(store), seconds_(seconds) {}

  const absl::StatusOr<Measurement>& Of(const BenchCase& bench) {
    const auto [entry, is_new] = by_name_.try_emplace(NameOf(bench, store_));
    if (is_new) entry->second = (store_ ? MeasureStore : MeasureAttend)(rig_, bench, seconds_);
    return entry->second;
  }

  // Nothing if the case failed, as a baseline does that is too large to fit.
  std::optional<double> TimeOf(const BenchCase& bench) {
    const absl::StatusOr<Measurement>& result = Of(bench);
    return result.ok() && result->check.ok() ? std::optional(result->microseconds) : std::nullopt;
  }

  std::optional<double> SpeedUp(const BenchCase& bench, double microseconds) {
    BenchCase baseline = bench;
    baseline.format = BaselineFormat();
    return TimeOf(baseline).transform([&](double time) { return time / microseconds; });
  }

  std::optional<double> RatioToParts(const BenchCase& bench, double microseconds) {
    if (bench.batch.parts.size() == 1) return std::nullopt;
    double sum = 0;
    for (const BatchPart& part : bench.batch.parts) {
      BenchCase alone = bench;
      alone.batch = {{part}};
      const std::optional<double> time = TimeOf(alone);
      if (!time.has_value()) return std::nullopt;
      sum += *time;
    }
    return microseconds / sum;
  }

 private:
  Rig& rig_;
  bool store_;
  double seconds_;
  std::map<std::string, absl::StatusOr<Measurement>> by_name_;
};

// Leaves out the columns that would say nothing about these cases.
class BenchTable {
 public:
  BenchTable(const std::vector<BenchCase>& cases, const BenchOptions& options)
      : options_(options), labels_(LabelsOf(cases.front(), options.store)) {
    std::vector<bool> varies(labels_.size());
    for (const BenchCase& bench : cases) {
      const std::vector<Field> labels = LabelsOf(bench, options.store);
      for (size_t i = 0; i < labels.size(); ++i) {
        labels_[i].width = std::max(labels_[i].width, static_cast<int>(TextOf(labels[i]).size()));
        if (labels[i].value != labels_[i].value) varies[i] = true;
      }
      has_parts_ |= bench.batch.parts.size() > 1;
      for (const BatchPart& part : bench.batch.parts) has_flops_ |= part.queries > 1;
    }
    has_flops_ &= !options.store;
    for (auto [label, differs] : std::views::zip(labels_, varies)) {
      if (differs || label.key == "size" || label.key == "format") continue;
      shared_.push_back(absl::StrCat(std::exchange(label.heading, ""), " ", TextOf(label)));
    }
  }

  std::string Title() const {
    std::vector<std::string> facts = shared_;
    if (options_.window.has_value()) facts.push_back(absl::StrCat("window ", *options_.window));
    if (options_.softcap.has_value()) facts.push_back(absl::StrCat("softcap ", *options_.softcap));
    if (options_.sinks) facts.emplace_back("sinks");
    if (options_.alibi) facts.emplace_back("ALiBi");
    if (options_.exact_tail) facts.emplace_back("exact tail");
    if (options_.exact_window.has_value()) {
      facts.push_back(absl::StrCat("exact window ", *options_.exact_window));
    }
    if (options_.key_balance) facts.emplace_back("key balance");
    facts.emplace_back(options_.store ? "the floor copies as many bytes"
                                      : "the floor only reads the cache");
    return absl::StrCat(options_.store ? "Store" : "Attend",
                        ", one layer: ", absl::StrJoin(facts, ", "));
  }

  std::vector<Field> Row(const BenchCase& bench, const Measurement& result,
                         std::optional<double> speed_up, std::optional<double> over_parts) const {
    std::vector<Field> row = LabelsOf(bench, options_.store);
    for (auto [field, label] : std::views::zip(row, labels_)) {
      field.heading = label.heading;
      field.width = label.width;
    }
    const double time = result.microseconds;
    const double share = result.floor_microseconds / time;
    const double teraflops = result.flops / time / 1e6;
    const auto heading_if = [](bool shown, const char* heading) { return shown ? heading : ""; };
    // clang-format off
    row.insert(row.end(), {
        {"shape", bench.kind.heads.Name()},
        {"time_us", time, "time us ", Fixed(time, time < 100 ? 2 : 1, result.rotation.cold ? " " : "*"), 9},
        {"floor_us", result.floor_microseconds, "floor us",
         Fixed(result.floor_microseconds, result.floor_microseconds < 100 ? 2 : 1)},
        {"share_of_floor", share, "share", Percent(share, 1), 6},
        {"speedup_over_bf16", OrNull(speed_up), heading_if(!options_.no_baseline, "vs bf16"),
         Fixed(speed_up, 2, "x")},
        {"tflops", options_.store ? Value() : teraflops, heading_if(has_flops_, "TFLOP/s"), Fixed(teraflops, teraflops < 10 ? 3 : 1)},
        {"time_over_parts", OrNull(over_parts), heading_if(has_parts_, "of parts"),
         Fixed(over_parts, 2, "x")},
        {"bytes", result.bytes},
        {"workspace_bytes", result.workspace_bytes},
        {"copies", int64_t{result.rotation.copies}},
        {"cold", result.rotation.cold},
        {"output_ok", result.check.ok()},
        {"kernel", result.kernel, heading_if(!options_.store, "kernel")},
    });
    // clang-format on
    return row;
  }

 private:
  const BenchOptions& options_;
  std::vector<Field> labels_;
  std::vector<std::string> shared_;
  bool has_flops_ = false;
  bool has_parts_ = false;
};

}  // namespace

absl::Status RunBench(const BenchOptions& options, Report& report) {
  KVFOLD_ASSIGN_OR_RETURN(const std::unique_ptr<Rig> rig, Rig::Open(options.device));
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<BenchCase> cases, ListCases(options, rig->device()));
  const double seconds =
      options.seconds.value_or(rig->device().is_cuda() ? kGpuSeconds : kCpuSeconds);
  if (!(seconds >= 0 && seconds <= 3600)) return Invalid("--seconds must be from 0 to 3600");
  Measurements measurements(*rig, options.store, seconds);
  const BenchTable table(cases, options);
  rig->Introduce(report);
  report.AddFact("op", options.store ? "store" : "attend");
  report.Say(table.Title());

  Progress progress(cases.size());
  bool any_warm = false;
  for (const BenchCase& bench : cases) {
    const std::string name = NameOf(bench, options.store);
    progress.Begin(name);
    const absl::StatusOr<Measurement>& result = measurements.Of(bench);
    if (!result.ok()) {
      report.AddError(Within(name, result.status()));
      continue;
    }
    const double time = result->microseconds;
    const auto speed_up = options.no_baseline ? std::nullopt : measurements.SpeedUp(bench, time);
    report.AddRow(table.Row(bench, *result, speed_up, measurements.RatioToParts(bench, time)));
    if (!result->check.ok()) report.AddError(Within(name, result->check));
    any_warm |= !result->rotation.cold;
  }
  if (any_warm) {
    report.Say(absl::StrCat("* Rotates through too little data (at most ", kMostCopies,
                            " copies) to be sure that the processor's caches are cold."));
  }
  return absl::OkStatus();
}

}  // namespace kvfold::cli
