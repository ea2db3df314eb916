// Reads single elements of an encoded vector: the plain statement of every byte format.
#ifndef SRC_FORMAT_ELEMENTS_H_
#define SRC_FORMAT_ELEMENTS_H_

#include <cstdint>

#include "src/format/codec_table.h"
#include "src/format/floats.h"
#include "src/format/host_device.h"
#include "src/format/layout.h"

namespace kvfold {

// Part of a code: `width` bits from bit `offset` of a block's codes, counted LSB first.
struct BitField {
  int offset;
  int width;
};

// A code is `low`, with `high` above it. Only 3-bit turbo codes have a high part.
struct CodePlace {
  BitField low;
  BitField high;
};

// oracle[mse-pack]: triton_turboquant_store.py:296-325
// oracle[q4-0-read]: ggml-quants.c:459-477
// oracle[turbo2-write]: ggml-turbo-quant.c:372-427
// oracle[turbo3-write]: ggml-turbo-quant.c:276-337
// oracle[turbo4-write]: ggml-turbo-quant.c:459-567
constexpr CodePlace PlaceOfCode(Family family, int bits, int index) {
  if (family == Family::kTurbo && bits == 3) {
    return {{2 * index, 2}, {8 * kTurboLowPlaneBytes + index, 1}};
  }
  if (family == Family::kBlockInt && bits == 4) return {{index % 16 * 8 + index / 16 * 4, 4}, {}};
  return {{bits * index, bits}, {}};
}

KVFOLD_HOST_DEVICE uint32_t ReadField(const uint8_t* bytes, BitField field) {
  const uint8_t* first = bytes + field.offset / 8;
  const int shift = field.offset % 8;
  const uint32_t window = first[0] | (shift + field.width > 8 ? first[1] << 8 : 0);
  return (window >> shift) & ((1U << field.width) - 1);
}

KVFOLD_HOST_DEVICE float ReadHalf(const uint8_t* bytes) {
  return HalfToFloat(ReadField(bytes, {0, 16}));
}

KVFOLD_HOST_DEVICE uint32_t CodeAt(const Layout& layout, const uint8_t* block, int index) {
  const uint8_t* codes = block + layout.codes_offset;
  const CodePlace place = PlaceOfCode(layout.family, layout.bits, index);
  return ReadField(codes, place.low) | ReadField(codes, place.high) << place.low.width;
}

// Element `index` of a block, in the codec's own basis and before the block's scale.
KVFOLD_HOST_DEVICE float LevelAt(const Layout& layout, const uint8_t* block, int index) {
  const uint32_t code = CodeAt(layout, block, index);
  switch (layout.family) {
    case Family::kF16:
      return HalfToFloat(code);
    case Family::kBf16:
      return Bf16ToFloat(code);
    case Family::kMse:
    case Family::kTurbo:
      return layout.codebook.levels[code];
    case Family::kMinmax:
      return static_cast<float>(code);
    case Family::kBlockInt:
      return layout.bits == 8 ? static_cast<float>(static_cast<int8_t>(code))
                              : static_cast<float>(code) - 8.0F;
    default:
      return Fp8ToFloat(layout.family, code);
  }
}

// An element, in the codec's own basis, is level * gain + bias.
struct BlockScale {
  float gain;
  float bias;
};

// `level_squares` is the sum of the block's squared levels, which only kMse needs.
// oracle[mse-read]: triton_turboquant_decode.py:178-223
// oracle[minmax-read]: triton_turboquant_decode.py:236-299
KVFOLD_HOST_DEVICE BlockScale ScaleOf(const Layout& layout, const uint8_t* block,
                                      float level_squares) {
  if (IsFloat(layout.family)) return {1.0F, 0.0F};
  const float scale = ReadHalf(block + layout.scale_offset);
  if (layout.family == Family::kMse) return {scale / sqrtf(level_squares), 0.0F};
  if (layout.family == Family::kMinmax) return {scale, ReadHalf(block + layout.scale_offset + 2)};
  return {scale, 0.0F};
}

}  // namespace kvfold

#endif  // SRC_FORMAT_ELEMENTS_H_
