#include "src/cli/activations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kvfold/limits.h"
#include "src/cli/units.h"
#include "src/core/messages.h"
#include "src/core/status_macros.h"

namespace kvfold::cli {
namespace {

using Spellings = std::array<std::string_view, 3>;
constexpr Spellings kQueryNames = {"q", "query", "queries"};
constexpr Spellings kKeyNames = {"k", "key", "keys"};
constexpr Spellings kValueNames = {"v", "value", "values"};

// Whether "layers.3.query_states" or the like ends in one of the spellings.
bool IsSpelled(std::string_view name, const Spellings& spellings) {
  const std::string lower = absl::AsciiStrToLower(name);
  const std::string_view stem = absl::StripSuffix(lower, "_states");
  return std::ranges::contains(spellings, stem.substr(stem.find_last_of("./:_") + 1));
}

bool HoldsWeights(const io::Safetensors& file) {
  return std::ranges::any_of(file.tensors(),
                             [](const auto& entry) { return entry.first.ends_with(".weight"); });
}

// So that the prefix "layers.1" does not take in "layers.10.q".
bool HasPrefix(std::string_view name, std::string_view prefix) {
  return absl::ConsumePrefix(&name, prefix) &&
         (prefix.empty() || name.empty() || !absl::ascii_isdigit(name.front()) ||
          !absl::ascii_isdigit(prefix.back()));
}

absl::StatusOr<std::string> FindName(const io::Safetensors& file, std::string_view prefix,
                                     const Spellings& spellings) {
  std::vector<std::string> matches;
  for (const auto& [name, tensor] : file.tensors()) {
    if (HasPrefix(name, prefix) && IsSpelled(name, spellings)) matches.push_back(name);
  }
  if (matches.size() == 1) return matches.front();
  if (matches.size() > 1) {
    return Invalid("has ", matches.size(), " tensors of ", spellings[2], ", such as \"", matches[0],
                   "\" and \"", matches[1], "\". Choose one layer with --prefix");
  }
  if (HoldsWeights(file)) {
    return Invalid("holds a model's weights, but eval needs its activations q, k and v. ",
                   "tools/capture_sample/capture_sample.py saves those");
  }
  return Invalid("has no tensor named ", spellings[0], ", ", spellings[1], " or ", spellings[2],
                 prefix.empty() ? "" : " after the prefix ", prefix, ". It holds ",
                 file.ListNames());
}

std::string Describe(const Vectors& vectors) {
  return absl::StrCat(vectors.name, " is ", vectors.tensor.Describe());
}

// Takes the axes in their conventional order: transformers' if there is a batch axis.
absl::StatusOr<Vectors> FindVectors(const io::Safetensors& file, std::string_view prefix,
                                    const Spellings& spellings) {
  Vectors vectors = {};
  KVFOLD_ASSIGN_OR_RETURN(vectors.name, FindName(file, prefix, spellings));
  KVFOLD_ASSIGN_OR_RETURN(vectors.tensor, file.Get(vectors.name));
  const std::vector<int64_t>& shape = vectors.tensor.shape;
  constexpr auto kFloatTypes = std::to_array<std::string_view>({"F16", "BF16", "F32", "F64"});
  if (!std::ranges::contains(kFloatTypes, vectors.tensor.dtype)) {
    return Invalid(Describe(vectors), ", but must be uncompressed: F16, BF16, F32 or F64");
  }
  if (shape.size() != 3 && shape.size() != 4) {
    return Invalid(Describe(vectors),
                   ", but must be [tokens, heads, head_dim] or [1, heads, tokens, head_dim]");
  }
  if (vectors.tensor.num_elements() == 0) return Invalid(Describe(vectors), ", which is empty");
  if (shape.size() == 4 && shape[0] != 1) {
    return Invalid(Describe(vectors), ", a batch of ", shape[0], ". Save one sequence, unpadded");
  }
  vectors.head_major = shape.size() == 4;
  vectors.heads = shape[1];
  vectors.tokens = shape[vectors.head_major ? 2 : 0];
  vectors.head_dim = shape.back();
  return vectors;
}

Activations WithOrder(Activations layer, bool head_major) {
  for (Vectors* vectors : {&layer.queries, &layer.keys, &layer.values}) {
    if (vectors->head_major != head_major) std::swap(vectors->tokens, vectors->heads);
    vectors->head_major = head_major;
  }
  return layer;
}

absl::Status CheckShapes(const Activations& layer) {
  const Vectors& q = layer.queries;
  const Vectors& k = layer.keys;
  const Vectors& v = layer.values;
  if (k.tokens != v.tokens || k.heads != v.heads || k.head_dim != v.head_dim) {
    return Invalid("keys and values must have the same shape");
  }
  if (q.head_dim != k.head_dim) return Invalid("queries and keys must have the same head size");
  if (q.tokens > k.tokens)
    return Invalid(q.tokens, " queries are more than the ", k.tokens, " keys");
  if (std::max({k.tokens, k.heads, q.heads, k.head_dim}) > kMaxSequenceLength) {
    return Invalid("no axis may be longer than ", kMaxSequenceLength);
  }
  return layer.heads().Check();
}

absl::Status ExplainShapes(const Activations& layer, const absl::Status& fault) {
  return Within(absl::StrCat(Describe(layer.queries), ", ", Describe(layer.keys), " and ",
                             Describe(layer.values)),
                fault);
}

// Swapping tokens and heads by mistake would give plausible numbers, so doubt is an error.
absl::StatusOr<Activations> ChooseOrder(const Activations& usual) {
  constexpr int kMostHeadsOfRealModels = 128;
  Activations swapped = WithOrder(usual, !usual.keys.head_major);
  const auto is_long = [](const Activations& layer) {
    return layer.keys.tokens > layer.queries.heads;
  };
  const absl::Status usual_fault = CheckShapes(usual);
  if (!CheckShapes(swapped).ok()) {
    if (usual_fault.ok()) return usual;
    return ExplainShapes(usual, usual_fault);
  }
  if (usual_fault.ok() && is_long(usual)) return usual;
  if (is_long(swapped) && (!usual_fault.ok() || usual.queries.heads > kMostHeadsOfRealModels)) {
    return swapped;
  }
  if (!usual_fault.ok()) return ExplainShapes(usual, usual_fault);
  return ExplainShapes(usual, Invalid("either axis could be the heads. Give --layout token-major ",
                                      "if tokens come first, or --layout head-major"));
}

absl::StatusOr<Activations> ApplyLayout(const Activations& usual, std::string_view layout) {
  if (layout != "token-major" && layout != "head-major") {
    return Invalid("the layout is \"", layout, "\", but must be token-major or head-major");
  }
  Activations layer = WithOrder(usual, layout == "head-major");
  const absl::Status fault = CheckShapes(layer);
  if (!fault.ok()) return ExplainShapes(layer, Within(absl::StrCat("read as ", layout), fault));
  return layer;
}

std::optional<std::string> FindMetadata(const io::Safetensors& file, std::string_view name) {
  const auto entry = file.metadata().find(name);
  if (entry == file.metadata().end() || entry->second == "None") return std::nullopt;
  return entry->second;
}

absl::StatusOr<std::optional<float>> ReadFactor(const io::Safetensors& file,
                                                std::string_view name) {
  const std::optional<std::string> text = FindMetadata(file, name);
  if (!text.has_value()) return std::nullopt;
  float factor = 0;
  if (absl::SimpleAtof(*text, &factor) && std::isnormal(factor) && factor > 0) return factor;
  return Invalid("the metadata's ", name, " is \"", *text, "\", but must be a positive number");
}

bool IsFinite(float x) { return std::isfinite(x); }

absl::Status ReadOptions(const io::Safetensors& file, Activations& layer) {
  KVFOLD_ASSIGN_OR_RETURN(layer.scale, ReadFactor(file, "scale"));
  KVFOLD_ASSIGN_OR_RETURN(layer.softcap, ReadFactor(file, "softcap"));
  if (const auto window = FindMetadata(file, "window"); window.has_value()) {
    KVFOLD_ASSIGN_OR_RETURN(layer.window,
                            ParseCount("the metadata's window", *window, kMaxSequenceLength));
  }
  const std::string& name = layer.queries.name;
  const std::string sinks_name = name.substr(0, name.find_last_of("./:") + 1) + "sinks";
  const absl::StatusOr<io::StoredTensor> sinks = file.Get(sinks_name);
  if (!sinks.ok()) return absl::OkStatus();
  if (sinks->num_elements() != layer.queries.heads) {
    return Invalid(sinks_name, " is ", sinks->Describe(), ", but there are ", layer.queries.heads,
                   " query heads");
  }
  KVFOLD_ASSIGN_OR_RETURN(layer.sinks, sinks->Floats());
  return std::ranges::all_of(layer.sinks, IsFinite) ? absl::OkStatus()
                                                    : Invalid(sinks_name, " is not finite");
}

}  // namespace

absl::Status Vectors::Read(int64_t token, int64_t head, absl::Span<float> vector) const {
  const int64_t row = head_major ? head * tokens + token : token * heads + head;
  KVFOLD_RETURN_IF_ERROR(tensor.ReadFloats(row * head_dim, vector));
  const auto* bad = std::ranges::find_if_not(vector, IsFinite);
  if (bad == vector.end()) return absl::OkStatus();
  return Invalid(name, " holds ", std::isnan(*bad) ? "NaN" : "an infinity", " at token ", token,
                 ", head ", head, ", element ", bad - vector.begin());
}

absl::StatusOr<std::vector<float>> Vectors::ReadTokens(int64_t first, int64_t count) const {
  std::vector<float> elements(count * heads * head_dim);
  for (int64_t row = 0; row < count * heads; ++row) {
    KVFOLD_RETURN_IF_ERROR(Read(first + row / heads, row % heads,
                                absl::MakeSpan(elements).subspan(row * head_dim, head_dim)));
  }
  return elements;
}

Heads Activations::heads() const {
  return {static_cast<int>(queries.heads), static_cast<int>(keys.heads),
          static_cast<int>(keys.head_dim)};
}

absl::StatusOr<Activations> FindActivations(const io::Safetensors& file,
                                            const ReadingHints& hints) {
  Activations usual = {};
  KVFOLD_ASSIGN_OR_RETURN(usual.queries, FindVectors(file, hints.prefix, kQueryNames));
  KVFOLD_ASSIGN_OR_RETURN(usual.keys, FindVectors(file, hints.prefix, kKeyNames));
  KVFOLD_ASSIGN_OR_RETURN(usual.values, FindVectors(file, hints.prefix, kValueNames));
  const auto layout = hints.layout.or_else([&] { return FindMetadata(file, "layout"); });
  KVFOLD_ASSIGN_OR_RETURN(Activations layer,
                          layout.has_value() ? ApplyLayout(usual, *layout) : ChooseOrder(usual));
  KVFOLD_RETURN_IF_ERROR(ReadOptions(file, layer));
  return layer;
}

}  // namespace kvfold::cli
