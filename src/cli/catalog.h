// The models and formats that a command line can name.
#ifndef SRC_CLI_CATALOG_H_
#define SRC_CLI_CATALOG_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/format.h"

namespace kvfold::cli {

struct Heads {
  int query_heads;
  int kv_heads;
  int head_dim;

  // "32/8/128", as --shape takes it.
  std::string Name() const;
  // Whether the library serves this shape.
  absl::Status Check() const;
  int64_t BytesPerToken(Format format) const {
    return int64_t{kv_heads} * format.SlotBytes(head_dim);
  }
};

// A model's attention layers of one kind.
struct LayerKind {
  std::string name;  // "llama3-8b", or "gemma2-27b:local" in a model with several kinds.
  Heads heads;
  int layers = 1;
  std::optional<int> window = {};
  std::optional<float> softcap = {};
  bool sinks = false;
  int page_size = 16;
};

struct Model {
  std::string name;
  std::vector<LayerKind> kinds;
};

inline constexpr std::string_view kDefaultModel = "llama3-8b";

std::vector<std::string> ModelNames();

// The named models ("all" is every one), then a model for each shape. With neither, the default.
absl::StatusOr<std::vector<Model>> ChooseModels(const std::vector<std::string>& names,
                                                const std::vector<std::string>& shapes);

// Takes what Format::Parse does, "presets" and "all". With no names: the plain formats, the
// presets and ggml's usual pairs.
absl::StatusOr<std::vector<Format>> ChooseFormats(const std::vector<std::string>& names);

// What compression and speed are compared with.
Format BaselineFormat();

int WidestName(const std::vector<Format>& formats);

}  // namespace kvfold::cli

#endif  // SRC_CLI_CATALOG_H_
