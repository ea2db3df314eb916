#include "src/cli/eval.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "src/cli/exact_attention.h"
#include "src/cli/progress.h"
#include "src/cli/sample/sample.h"
#include "src/cli/trial.h"
#include "src/core/messages.h"
#include "src/format/layout.h"

namespace kvfold::cli {
namespace {

int64_t CountQueries(std::optional<int> asked, const Activations& layer) {
  // Float64 attention does about this many products in a few seconds.
  constexpr int64_t kProducts = int64_t{1} << 30;
  constexpr int64_t kUsuallyEnough = 256;
  const int64_t per_query = layer.keys.tokens * layer.queries.heads * layer.queries.head_dim;
  const int64_t affordable = std::clamp<int64_t>(kProducts / per_query, 1, kUsuallyEnough);
  return std::min(asked.has_value() ? *asked : affordable, layer.queries.tokens);
}

void IntroduceSource(std::string_view source, const io::Safetensors& file, Report& report) {
  std::string line = absl::StrCat("Data:   ", source);
  report.AddFact("source", std::string(source));
  for (const char* name : {"model", "layer", "text"}) {
    const auto entry = file.metadata().find(name);
    if (entry == file.metadata().end()) continue;
    absl::StrAppend(&line, ", ", name, " ", entry->second);
    report.AddFact(name, entry->second);
  }
  report.Say(line);
}

void IntroduceLayer(const Activations& layer, int64_t queries, Report& report) {
  const Heads heads = layer.heads();
  report.AddFact("tokens", layer.keys.tokens);
  report.AddFact("queries", queries);
  report.AddFact("shape", heads.Name());
  std::string line = absl::StrFormat(
      "Layer:  %d query heads, %d KV heads of size %d; the last %d queries over %d tokens",
      heads.query_heads, heads.kv_heads, heads.head_dim, queries, layer.keys.tokens);
  if (layer.scale.has_value()) absl::StrAppend(&line, ", scale ", *layer.scale);
  if (layer.window.has_value()) absl::StrAppend(&line, ", window ", *layer.window);
  if (layer.softcap.has_value()) absl::StrAppend(&line, ", softcap ", *layer.softcap);
  if (!layer.sinks.empty()) absl::StrAppend(&line, ", sinks");
  report.Say(line);
  report.Say("");
}

std::vector<Field> Row(const Heads& heads, Format format, int name_width, const TrialResult& result,
                       const RelativeError& error) {
  const int64_t bytes = heads.BytesPerToken(format);
  const double compression =
      static_cast<double>(heads.BytesPerToken(BaselineFormat())) / static_cast<double>(bytes);
  const double store_nanoseconds = result.store_microseconds_per_token * 1e3;
  return {
      {"format", format.Name(), "format", "", name_width},
      {"bytes_per_token", bytes, "bytes/token"},
      {"compression", compression, "compression", Fixed(compression, 2, "x")},
      {"error", error.overall, "error", Percent(error.overall, 2), 7},
      {"worst_head_error", error.worst_head, "worst head", Percent(error.worst_head, 2)},
      {"saturated_vectors", result.saturated_vectors, "saturated"},
      {"store_ns_per_token", store_nanoseconds, "store ns/token", Fixed(store_nanoseconds, 1)},
      {"decode_us", result.decode_microseconds, "decode us", Fixed(result.decode_microseconds, 1)},
  };
}

void Explain(const Heads& heads, const std::vector<Format>& formats, Report& report) {
  report.Say("");
  report.Say("Error is |output - exact| / |exact|, against float64 attention without compression.");
  report.Say("Times are with warm caches. `kvfold bench` times real sizes, cold.");
  std::vector<std::string_view> padded;
  for (const Format format : formats) {
    for (const Codec codec : {format.key(), format.value()}) {
      const bool pads =
          MakeGeometry(kCodecTable[codec.index()], heads.head_dim).coded_dim > heads.head_dim;
      if (pads && !std::ranges::contains(padded, codec.name())) padded.push_back(codec.name());
    }
  }
  if (padded.empty()) return;
  report.Say(absl::StrCat("Heads of size ", heads.head_dim,
                          " are padded, and so compress less, in ", absl::StrJoin(padded, ", "),
                          "."));
}

absl::Status Evaluate(const EvalOptions& options, const std::vector<Format>& formats, Rig& rig,
                      std::string_view source, const io::Safetensors& file, Report& report) {
  KVFOLD_ASSIGN_OR_RETURN(const Activations layer, FindActivations(file, options.hints));
  const int64_t queries = CountQueries(options.queries, layer);
  Progress progress(formats.size() + 2);
  progress.Begin("reading the tensors");
  Trial trial(rig, layer, queries);
  KVFOLD_RETURN_IF_ERROR(trial.Upload());
  progress.Begin("exact attention");
  KVFOLD_ASSIGN_OR_RETURN(const ExactAttention exact, ExactAttention::Compute(layer, queries));

  rig.Introduce(report);
  IntroduceSource(source, file, report);
  IntroduceLayer(layer, queries, report);
  for (const Format format : formats) {
    progress.Begin(format.Name());
    const absl::StatusOr<TrialResult> result = trial.Run(format);
    if (!result.ok()) {
      report.AddError(Within(format.Name(), result.status()));
      continue;
    }
    const RelativeError error = exact.Compare(result->output);
    if (std::isfinite(error.overall)) {
      report.AddRow(Row(layer.heads(), format, WidestName(formats), *result, error));
    } else {
      report.AddError(Within(format.Name(), absl::DataLossError("the output is not finite")));
    }
  }
  Explain(layer.heads(), formats, report);
  return absl::OkStatus();
}

}  // namespace

absl::Status RunEval(const EvalOptions& options, Report& report) {
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<Format> formats, ChooseFormats(options.formats));
  KVFOLD_ASSIGN_OR_RETURN(const io::Safetensors file,
                          options.file.has_value() ? io::Safetensors::Open(*options.file)
                                                   : io::Safetensors::Parse(BuiltInSample()));
  KVFOLD_ASSIGN_OR_RETURN(const std::unique_ptr<Rig> rig, Rig::Open(options.device));
  const std::string source = options.file.value_or("the built-in sample");
  const absl::Status status = Evaluate(options, formats, *rig, source, file, report);
  return status.ok() ? status : Within(source, status);
}

}  // namespace kvfold::cli
