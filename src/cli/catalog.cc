#include "src/cli/catalog.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kvfold/limits.h"
#include "src/cli/units.h"
#include "src/core/messages.h"
#include "src/core/status_macros.h"

namespace kvfold::cli {
namespace {

std::vector<LayerKind> KnownKinds() {
  return {
      {"llama3-8b", {32, 8, 128}, 32},
      {"llama3-70b", {64, 8, 128}, 80},
      {"llama3-70b-tp8", {8, 1, 128}, 80},  // One of eight GPUs.
      {"qwen3-30b-a3b", {32, 4, 128}, 48},
      {"qwen2.5-7b", {28, 4, 128}, 28},
      // A hybrid: engines size its pages to match the state of its other 48 layers.
      {.name = "qwen3.6-27b", .heads = {24, 4, 256}, .layers = 16, .page_size = 784},
      {.name = "gemma2-27b:local",
       .heads = {32, 16, 128},
       .layers = 23,
       .window = 4096,
       .softcap = 50},
      {.name = "gemma2-27b:global", .heads = {32, 16, 128}, .layers = 23, .softcap = 50},
      {.name = "gemma4-31b:local", .heads = {32, 16, 256}, .layers = 50, .window = 1024},
      {"gemma4-31b:global", {32, 4, 512}, 10},
      {.name = "gpt-oss-20b:local",
       .heads = {64, 8, 64},
       .layers = 12,
       .window = 128,
       .sinks = true},
      {.name = "gpt-oss-20b:global", .heads = {64, 8, 64}, .layers = 12, .sinks = true},
      {"phi-2", {32, 32, 80}, 32},
      {"phi-3-mini", {32, 32, 96}, 32},
      {"glm-4.5", {96, 8, 128}, 92},
  };
}

std::string ModelOf(const LayerKind& kind) { return kind.name.substr(0, kind.name.find(':')); }

// "meta-llama/Llama-3-8B" is llama3-8b.
std::string Simplified(std::string_view name) {
  std::string simple = absl::AsciiStrToLower(name.substr(name.rfind('/') + 1));
  std::erase_if(simple, [](char c) { return c == '-' || c == '_' || c == ' '; });
  return simple;
}

absl::StatusOr<Model> FindModel(std::string_view name) {
  Model model;
  for (const LayerKind& kind : KnownKinds()) {
    if (Simplified(kind.name) == Simplified(name)) return Model{kind.name, {kind}};
    if (Simplified(ModelOf(kind)) != Simplified(name)) continue;
    model.name = ModelOf(kind);
    model.kinds.push_back(kind);
  }
  if (!model.kinds.empty()) return model;
  return Invalid("--model: unknown name \"", name, "\". Give --shape QUERY_HEADS/KV_HEADS/HEAD_DIM",
                 ", or one of ", absl::StrJoin(ModelNames(), ", "));
}

absl::StatusOr<Heads> ParseHeads(std::string_view text) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, '/');
  if (parts.size() != 3) return Invalid("must be QUERY_HEADS/KV_HEADS/HEAD_DIM, such as 32/8/128");
  Heads heads = {};
  KVFOLD_ASSIGN_OR_RETURN(heads.query_heads, ParseCount("QUERY_HEADS", parts[0], kMaxHeads));
  KVFOLD_ASSIGN_OR_RETURN(heads.kv_heads, ParseCount("KV_HEADS", parts[1], kMaxHeads));
  KVFOLD_ASSIGN_OR_RETURN(heads.head_dim, ParseCount("HEAD_DIM", parts[2], kMaxHeadDim));
  KVFOLD_RETURN_IF_ERROR(heads.Check());
  return heads;
}

std::vector<std::string> ExpandGroup(const std::vector<std::string>& names, std::string_view group,
                                     const std::vector<std::string>& members) {
  std::vector<std::string> expanded;
  for (const std::string& name : names) {
    if (name == group) {
      expanded.append_range(members);
    } else {
      expanded.push_back(name);
    }
  }
  return expanded;
}

std::vector<std::string> NamesOf(const std::vector<Format>& formats) {
  return {std::from_range, formats | std::views::transform(&Format::Name)};
}

}  // namespace

std::string Heads::Name() const { return absl::StrCat(query_heads, "/", kv_heads, "/", head_dim); }

absl::Status Heads::Check() const {
  if (head_dim < kMinHeadDim || head_dim > kMaxHeadDim) {
    return Invalid("the head size is ", head_dim, ", but must be from ", kMinHeadDim, " to ",
                   kMaxHeadDim);
  }
  if (query_heads > kMaxHeads) {
    return Invalid(query_heads, " query heads are beyond the limit of ", kMaxHeads);
  }
  if (query_heads % kv_heads != 0) {
    return Invalid(query_heads, " query heads are no multiple of ", kv_heads, " KV heads");
  }
  return absl::OkStatus();
}

std::vector<std::string> ModelNames() {
  std::vector<std::string> names;
  for (const LayerKind& kind : KnownKinds()) {
    if (names.empty() || names.back() != ModelOf(kind)) names.push_back(ModelOf(kind));
  }
  return names;
}

absl::StatusOr<std::vector<Model>> ChooseModels(const std::vector<std::string>& names,
                                                const std::vector<std::string>& shapes) {
  if (names.empty() && shapes.empty()) return ChooseModels({std::string(kDefaultModel)}, {});
  std::vector<Model> models;
  for (const std::string& name : ExpandGroup(names, "all", ModelNames())) {
    KVFOLD_ASSIGN_OR_RETURN(models.emplace_back(), FindModel(name));
  }
  for (const std::string& shape : shapes) {
    const absl::StatusOr<Heads> heads = ParseHeads(shape);
    if (!heads.ok()) return Within(absl::StrCat("--shape ", shape), heads.status());
    models.push_back({heads->Name(), {{heads->Name(), *heads}}});
  }
  return models;
}

absl::StatusOr<std::vector<Format>> ChooseFormats(const std::vector<std::string>& names) {
  if (names.empty()) {
    return ChooseFormats({"bf16", "f16", "presets", "q8_0", "q4_0", "f16/turbo3", "q8_0/turbo3",
                          "turbo4", "turbo3", "turbo2"});
  }
  std::vector<Format> formats;
  for (const std::string& name : ExpandGroup(ExpandGroup(names, "all", NamesOf(Format::All())),
                                             "presets", NamesOf(Format::Presets()))) {
    KVFOLD_ASSIGN_OR_RETURN(const Format format, Format::Parse(name));
    formats.push_back(format);
  }
  return formats;
}

Format BaselineFormat() { return Format::Parse("bf16").value(); }

int WidestName(const std::vector<Format>& formats) {
  size_t widest = 0;
  for (const Format format : formats) widest = std::max(widest, format.Name().size());
  return static_cast<int>(widest);
}

}  // namespace kvfold::cli
