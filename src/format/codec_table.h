// The one list of codecs and presets. Parsing, dispatch, tests and the matrices all read it.
#ifndef SRC_FORMAT_CODEC_TABLE_H_
#define SRC_FORMAT_CODEC_TABLE_H_

#include <array>
#include <cstdint>
#include <string_view>

namespace kvfold {

// Codecs of one family and bit width share all their code, and differ only in their levels.
enum class Family : uint8_t {
  kF16,
  kBf16,
  kE4m3,
  kE5m2,
  kE4b15,
  kMse,       // Codebook codes of the rotated unit vector, then its norm.
  kMinmax,    // Uniform codes, then their step and minimum.
  kBlockInt,  // Per 32 values: a step, then signed uniform codes.
  kTurbo,     // Per 128 values: a gain, then codebook codes of the rotated unit vector.
};

enum class Sides : uint8_t { kKeys, kValues, kBoth };

struct CodecRow {
  std::string_view name;
  Family family;
  int bits;
  Sides sides = Sides::kBoth;
  // The positive half of a codebook. For kMse, at unit variance.
  std::array<double, 8> levels = {};
  // The positive decision thresholds, where they are not the levels' midpoints.
  std::array<double, 7> thresholds = {};
};

// oracle[mse-centroids]: centroids.py:31-79
// oracle[turbo-centroids]: ggml-turbo-quant.c:42-45
// oracle[turbo-thresholds]: ggml-turbo-quant.c:170-180
// clang-format off
inline constexpr auto kCodecTable = std::to_array<CodecRow>({
    {"f16", Family::kF16, 16},
    {"bf16", Family::kBf16, 16},
    {"fp8_e4m3", Family::kE4m3, 8},
    {"fp8_e5m2", Family::kE5m2, 8},
    {"fp8_e4b15", Family::kE4b15, 8, Sides::kKeys},
    {"mse3", Family::kMse, 3, Sides::kKeys,
     {0.24498359448, 0.755645504364, 1.3431800094, 2.15034954626}},
    {"mse4", Family::kMse, 4, Sides::kKeys,
     {0.128427660743, 0.388137790895, 0.65687991853, 0.942448243276,
      1.25625756967, 1.61788175958, 2.06844711868, 2.73092221877}},
    {"minmax3", Family::kMinmax, 3, Sides::kValues},
    {"minmax4", Family::kMinmax, 4, Sides::kValues},
    {"q8_0", Family::kBlockInt, 8},
    {"q4_0", Family::kBlockInt, 4},
    {"turbo2", Family::kTurbo, 2, Sides::kBoth, {0.039994, 0.133462}, {0.086728}},
    {"turbo3", Family::kTurbo, 3, Sides::kBoth,
     {0.021663, 0.066822, 0.118786, 0.190207}, {0.044243, 0.092804, 0.154496}},
    {"turbo4", Family::kTurbo, 4, Sides::kBoth,
     {0.011349, 0.034299, 0.058050, 0.083292, 0.111036, 0.143016, 0.182877, 0.241529},
     {0.022824, 0.046174, 0.070671, 0.097164, 0.127026, 0.162947, 0.212203}},
});
// clang-format on

struct PresetRow {
  std::string_view name;
  std::string_view key;
  std::string_view value;
};

// oracle[presets]: config.py:20-41
// k8v4 means e4m3 on every GPU, where upstream switches to e4b15 on Ampere.
// oracle[e4b15-select]: triton_turboquant_decode.py:25-35
inline constexpr auto kPresetTable = std::to_array<PresetRow>({
    {"fp8", "fp8_e4m3", "fp8_e4m3"},
    {"turboquant_k8v4", "fp8_e4m3", "minmax4"},
    {"turboquant_4bit_nc", "mse4", "minmax4"},
    {"turboquant_k3v4_nc", "mse3", "minmax4"},
    {"turboquant_3bit_nc", "mse3", "minmax3"},
});

constexpr bool IsFp8(Family family) {
  return family == Family::kE4m3 || family == Family::kE5m2 || family == Family::kE4b15;
}

// Whether each element is a float of its own, with no metadata beside it.
constexpr bool IsFloat(Family family) {
  return family == Family::kF16 || family == Family::kBf16 || IsFp8(family);
}

// Whether the codes index a codebook, in a rotated basis.
constexpr bool IsRotated(Family family) {
  return family == Family::kMse || family == Family::kTurbo;
}

}  // namespace kvfold

#endif  // SRC_FORMAT_CODEC_TABLE_H_
