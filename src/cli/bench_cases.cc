#include "src/cli/bench_cases.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kvfold/limits.h"
#include "src/cli/units.h"
#include "src/core/messages.h"

namespace kvfold::cli {
namespace {

using Words = std::vector<std::string>;

Words OrDefault(const Words& given, const Words& fallback) {
  return given.empty() ? fallback : given;
}

absl::StatusOr<std::vector<LayerKind>> ListKinds(const BenchOptions& options) {
  if (options.softcap.has_value() && !(std::isnormal(*options.softcap) && *options.softcap > 0)) {
    return Invalid("--softcap is ", *options.softcap, ", but must be positive and finite");
  }
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<Model> models,
                          ChooseModels(options.models, options.shapes));
  std::vector<LayerKind> kinds;
  for (const Model& model : models) {
    for (LayerKind kind : model.kinds) {
      if (options.window.has_value()) {
        KVFOLD_ASSIGN_OR_RETURN(kind.window,
                                ParseCount("--window", *options.window, kMaxSequenceLength));
      }
      if (options.softcap.has_value()) kind.softcap = options.softcap;
      kind.sinks |= options.sinks;
      kinds.push_back(kind);
    }
  }
  return kinds;
}

absl::StatusOr<std::vector<Batch>> ListStoreBatches(const BenchOptions& options) {
  if (!options.sizes.empty() || !options.batches.empty() || !options.contexts.empty() ||
      !options.queries.empty() || options.window.has_value() || options.softcap.has_value() ||
      options.sinks || options.alibi || options.exact_tail || options.exact_window.has_value()) {
    return Invalid("--op store takes its sizes from --tokens, and no options of attention");
  }
  std::vector<Batch> batches;
  for (const std::string& text : OrDefault(options.tokens, {"64", "8k"})) {
    KVFOLD_ASSIGN_OR_RETURN(const int tokens, ParseCount("--tokens", text, kMaxTokensPerCall));
    batches.push_back({{{1, tokens, tokens, tokens}}});
  }
  return batches;
}

Words ListSizes(const BenchOptions& options, Device device) {
  Words sizes = options.sizes;
  if (options.batches.empty() && options.contexts.empty()) {
    return OrDefault(sizes, device.is_cuda() ? Words{"1x8k", "1x32k", "32x8k"} : Words{"1x8k"});
  }
  for (const std::string& batch : OrDefault(options.batches, {"1"})) {
    for (const std::string& context : OrDefault(options.contexts, {"8k"})) {
      sizes.push_back(absl::StrCat(batch, "x", context));
    }
  }
  return sizes;
}

absl::StatusOr<std::vector<Batch>> ListAttendBatches(const BenchOptions& options, Device device) {
  if (!options.tokens.empty()) return Invalid("--tokens is for --op store; attend takes --size");
  std::vector<Batch> batches;
  for (const std::string& size : ListSizes(options, device)) {
    for (const std::string& text : OrDefault(options.queries, {"1"})) {
      KVFOLD_ASSIGN_OR_RETURN(const int queries, ParseCount("--queries", text, kMaxTokensPerCall));
      const absl::StatusOr<Batch> batch = Batch::Parse(size, queries);
      if (!batch.ok()) return Within(absl::StrCat("size ", size), batch.status());
      // A size that gives its own queries is the same for each of --queries.
      if (batches.empty() || batches.back().Name() != batch->Name()) batches.push_back(*batch);
    }
  }
  return batches;
}

struct Paging {
  std::optional<int> page_size;
  PageLayout layout;
};

absl::StatusOr<std::vector<Paging>> ListPagings(const BenchOptions& options,
                                                const LayerKind& kind) {
  std::vector<Paging> pagings;
  for (const std::string& size : OrDefault(options.page_sizes, {absl::StrCat(kind.page_size)})) {
    std::optional<int> page_size;
    if (size != "unpaged") {
      KVFOLD_ASSIGN_OR_RETURN(page_size, ParseCount("--page-size", size, kMaxSequenceLength));
    }
    for (const std::string& name : OrDefault(options.layouts, {std::string(kPageLayoutNames[0])})) {
      const auto* layout = std::ranges::find(kPageLayoutNames, name);
      if (layout == kPageLayoutNames.end()) {
        return Invalid("--layout is \"", name, "\", but must be one of ",
                       absl::StrJoin(kPageLayoutNames, ", "));
      }
      pagings.push_back({page_size, static_cast<PageLayout>(layout - kPageLayoutNames.begin())});
    }
  }
  return pagings;
}

}  // namespace

absl::StatusOr<std::vector<BenchCase>> ListCases(const BenchOptions& options, Device device) {
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<LayerKind> kinds, ListKinds(options));
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<Format> formats, ChooseFormats(options.formats));
  KVFOLD_ASSIGN_OR_RETURN(
      const std::vector<Batch> batches,
      options.store ? ListStoreBatches(options) : ListAttendBatches(options, device));
  int exact_window = 0;
  if (options.exact_window.has_value()) {
    KVFOLD_ASSIGN_OR_RETURN(
        exact_window, ParseCount("--exact-window", *options.exact_window, kMaxSequenceLength));
  }
  std::vector<BenchCase> cases;
  for (const LayerKind& kind : kinds) {
    KVFOLD_ASSIGN_OR_RETURN(const std::vector<Paging> pagings, ListPagings(options, kind));
    for (const Batch& batch : batches) {
      for (const auto& [page_size, layout] : pagings) {
        for (const Format format : formats) {
          cases.push_back({kind, format, layout, page_size, batch, options.alibi,
                           options.exact_tail, exact_window, options.key_balance});
        }
      }
    }
  }
  return cases;
}

}  // namespace kvfold::cli
