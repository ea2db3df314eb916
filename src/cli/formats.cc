#include "src/cli/formats.h"

#include <cstdint>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kvfold/limits.h"
#include "src/cli/catalog.h"
#include "src/cli/units.h"
#include "src/core/messages.h"
#include "src/core/status_macros.h"

namespace kvfold::cli {
namespace {

absl::StatusOr<Model> ChooseModel(const FormatsOptions& options) {
  const auto as_list = [](const std::optional<std::string>& word) {
    return word.has_value() ? std::vector{*word} : std::vector<std::string>{};
  };
  KVFOLD_ASSIGN_OR_RETURN(std::vector<Model> models,
                          ChooseModels(as_list(options.model), as_list(options.shape)));
  if (models.size() != 1) return Invalid("formats takes one model at a time");
  if (options.layers.has_value()) models.front().kinds.front().layers = *options.layers;
  return models.front();
}

int64_t BytesPerToken(const Model& model, Format format) {
  int64_t bytes = 0;
  for (const LayerKind& kind : model.kinds) {
    bytes += kind.layers * kind.heads.BytesPerToken(format);
  }
  return bytes;
}

void Introduce(const Model& model, Report& report) {
  const auto append_kind = [](std::string* out, const LayerKind& kind) {
    absl::StrAppend(out, kind.layers, kind.layers == 1 ? " layer of " : " layers of ",
                    kind.heads.kv_heads, " KV heads of size ", kind.heads.head_dim);
  };
  report.AddFact("model", model.name);
  report.Say(absl::StrCat(model.name, ": ", absl::StrJoin(model.kinds, " and ", append_kind)));
  for (const LayerKind& kind : model.kinds) {
    if (!kind.window.has_value()) continue;
    report.Say(absl::StrCat("Sizes count every token in every layer, although ", kind.name,
                            " needs only the last ", *kind.window, "."));
  }
}

std::string ListCodecs(bool (Codec::*fits)() const) {
  std::string names;
  for (const Codec codec : Codec::All()) {
    if ((codec.*fits)()) absl::StrAppend(&names, " ", codec.name());
  }
  return names;
}

}  // namespace

absl::Status RunFormats(const FormatsOptions& options, Report& report) {
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<Format> formats, ChooseFormats(options.formats));
  KVFOLD_ASSIGN_OR_RETURN(const Model model, ChooseModel(options));
  KVFOLD_ASSIGN_OR_RETURN(const int context,
                          ParseCount("--context", options.context, kMaxSequenceLength));
  KVFOLD_ASSIGN_OR_RETURN(const int64_t memory, ParseBytes("--memory", options.memory));
  Introduce(model, report);
  report.AddFact("context", int64_t{context});
  report.AddFact("memory_bytes", memory);

  const auto baseline = static_cast<double>(BytesPerToken(model, BaselineFormat()));
  for (const Format format : formats) {
    const int64_t bytes = BytesPerToken(model, format);
    const double compression = baseline / static_cast<double>(bytes);
    report.AddRow({
        {"format", format.Name(), "format", "", WidestName(formats)},
        {"key_codec", std::string(format.key().name()), "keys", "", 9},
        {"value_codec", std::string(format.value().name()), "values", "", 8},
        {"bytes_per_token", bytes, "bytes/token"},
        {"compression", compression, "compression", Fixed(compression, 2, "x")},
        {"context_bytes", bytes * context, absl::StrCat(FormatCount(context), " tokens"),
         FormatBytes(static_cast<double>(bytes * context)), 10},
        {"tokens_in_memory", memory / bytes,
         absl::StrCat("tokens in ", FormatBytes(static_cast<double>(memory)))},
    });
  }
  report.Say("");
  report.Say("Any key codec pairs with any value codec, as --format KEYS/VALUES.");
  report.Say(absl::StrCat("  keys:  ", ListCodecs(&Codec::encodes_keys)));
  report.Say(absl::StrCat("  values:", ListCodecs(&Codec::encodes_values)));
  return absl::OkStatus();
}

}  // namespace kvfold::cli
