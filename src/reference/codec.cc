#include "src/reference/codec.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "src/format/codec_table.h"
#include "src/format/elements.h"
#include "src/format/floats.h"
#include "src/format/layout.h"
#include "src/format/quantize.h"
#include "src/reference/rotation.h"

namespace kvfold::reference {
namespace {

// Into zeroed bytes. Bits that fall beyond them are dropped.
void WriteField(std::span<uint8_t> bytes, BitField field, uint32_t value) {
  uint32_t bits = (value & ((1U << field.width) - 1)) << (field.offset % 8);
  for (int i = field.offset / 8; bits != 0 && i < std::ssize(bytes); ++i, bits >>= 8) {
    bytes[i] |= bits & 0xFF;
  }
}

void WriteHalf(uint8_t* bytes, float x) { WriteField({bytes, 2}, {0, 16}, FloatToHalf(x)); }

void WriteCode(const Layout& layout, uint8_t* block, int index, uint32_t code) {
  const std::span<uint8_t> codes(block + layout.codes_offset,
                                 (layout.block_dim * layout.bits + 7) / 8);
  const CodePlace place = PlaceOfCode(layout.family, layout.bits, index);
  WriteField(codes, place.low, code);
  WriteField(codes, place.high, code >> place.low.width);
}

uint32_t FloatCode(Family family, float x) {
  if (family == Family::kF16) return FloatToHalf(x);
  return family == Family::kBf16 ? FloatToBf16(x) : FloatToFp8(family, x);
}

// These three write a block's codes and return its scale.

float EncodeMinmax(const Layout& layout, std::span<const float> x, uint8_t* block) {
  const auto [minimum, maximum] = std::ranges::minmax(x);
  const float step = MinmaxStep(minimum, maximum, layout.bits);
  const auto top = static_cast<float>((1 << layout.bits) - 1);
  // The loop runs past the vector to fill the last byte's spare bits.
  for (int i = 0; i * layout.bits < 8 * layout.scale_offset; ++i) {
    const float position = MinmaxPosition(i < std::ssize(x) ? x[i] : 0.0F, minimum, step);
    WriteCode(layout, block, i, static_cast<uint32_t>(std::clamp(position, 0.0F, top)));
  }
  WriteHalf(block + layout.scale_offset + 2, minimum);
  return step;
}

float EncodeBlockInt(const Layout& layout, std::span<const float> x, uint8_t* block) {
  float peak = 0;
  for (const float element : x) {
    if (std::fabs(element) > std::fabs(peak)) peak = element;
  }
  const float step = BlockIntStep(peak, layout.bits);
  for (int i = 0; i < layout.block_dim; ++i) {
    WriteCode(layout, block, i, BlockIntCode(x[i] * BlockIntInverse(step), layout.bits));
  }
  return step;
}

float EncodeRotated(const Layout& layout, std::span<float> x, uint8_t* block) {
  float squares = 0;
  for (const float element : x) squares += element * element;
  const float norm = std::sqrt(squares);
  for (float& element : x) element *= UnitGain(layout.family, norm);
  Rotate(layout.family, x);

  float level_squares = 0;
  for (int i = 0; i < layout.block_dim; ++i) {
    const uint32_t code = CodebookCode(layout, x[i]);
    WriteCode(layout, block, i, code);
    level_squares += layout.codebook.levels[code] * layout.codebook.levels[code];
  }
  return layout.family == Family::kMse ? norm : norm / std::sqrt(level_squares);
}

// Returns whether the block holds something that saturating its elements did not make fit.
bool EncodeBlock(const Layout& layout, std::span<float> x, uint8_t* block) {
  const bool has_nan = std::ranges::any_of(x, [](float element) { return std::isnan(element); });
  if (IsFloat(layout.family)) {
    for (int i = 0; i < layout.block_dim; ++i) {
      WriteCode(layout, block, i, FloatCode(layout.family, x[i]));
    }
    return has_nan && layout.family == Family::kE4b15;
  }
  const float scale = has_nan                            ? NAN
                      : IsRotated(layout.family)         ? EncodeRotated(layout, x, block)
                      : layout.family == Family::kMinmax ? EncodeMinmax(layout, x, block)
                                                         : EncodeBlockInt(layout, x, block);
  WriteHalf(block + layout.scale_offset, scale);
  return std::fabs(scale) > kF16Max;
}

void DecodeBlock(const Layout& layout, const uint8_t* block, std::span<double> x) {
  double level_squares = 0;
  for (int i = 0; i < layout.block_dim; ++i) {
    x[i] = LevelAt(layout, block, i);
    level_squares += x[i] * x[i];
  }
  // The norm correction is left out of ScaleOf's f32, to be done here in f64.
  const BlockScale scale = ScaleOf(layout, block, /*level_squares=*/1);
  const double correction = layout.family == Family::kMse ? 1 / std::sqrt(level_squares) : 1;
  for (double& element : x) element = element * correction * scale.gain + scale.bias;
  if (IsRotated(layout.family)) RotateBack(layout.family, x);
}

}  // namespace

// oracle[mse-bucketize]: triton_turboquant_store.py:281-293
uint32_t CodebookCode(const Layout& layout, double x) {
  uint32_t code = 0;
  for (int i = 0; i + 1 < 1 << layout.bits; ++i) code += layout.codebook.thresholds[i] <= x ? 1 : 0;
  return code;
}

bool Encode(const Layout& layout, std::span<const float> vector, float scale, uint8_t* bytes) {
  const float limit = ElementLimit(layout.family, layout.bits);
  bool saturated = false;
  std::vector<float> padded(layout.coded_dim);
  for (int i = 0; i < std::ssize(vector); ++i) {
    const float element = vector[i] / scale;
    saturated |= std::fabs(element) > limit;
    padded[i] = Saturate(element, limit);
  }
  std::fill_n(bytes, layout.bytes, 0);
  for (int block = 0; block < layout.blocks; ++block) {
    saturated |=
        EncodeBlock(layout, std::span(padded).subspan(block * layout.block_dim, layout.block_dim),
                    bytes + block * layout.block_bytes);
  }
  return saturated;
}

void Decode(const Layout& layout, const uint8_t* bytes, float scale, std::span<double> vector) {
  std::vector<double> padded(layout.coded_dim);
  for (int block = 0; block < layout.blocks; ++block) {
    DecodeBlock(layout, bytes + block * layout.block_bytes,
                std::span(padded).subspan(block * layout.block_dim, layout.block_dim));
  }
  for (int i = 0; i < std::ssize(vector); ++i) vector[i] = padded[i] * scale;
}

}  // namespace kvfold::reference
