// Where a codec puts its bytes at one head size.
#ifndef SRC_FORMAT_LAYOUT_H_
#define SRC_FORMAT_LAYOUT_H_

#include <array>
#include <bit>

#include "src/format/codec_table.h"

namespace kvfold {

inline constexpr int kIntBlockDim = 32;
inline constexpr int kTurboBlockDim = 128;
// ggml blocks start with their f16 scale.
inline constexpr int kBlockHeaderBytes = 2;
// 3-bit turbo codes keep their top bits apart, after this many bytes of low bit pairs.
inline constexpr int kTurboLowPlaneBytes = kTurboBlockDim * 2 / 8;

struct Codebook {
  std::array<float, 16> levels;  // Ascending; 2^bits are used.
  // A code is the number of these that are <= the element. Those past the last are infinite.
  std::array<float, 16> thresholds;
};

// A vector is `blocks` blocks, each with its own f16 scale (none for float families). vLLM's codecs
// have one block. Elements from head_dim up to coded_dim are zeros.
struct Layout {
  Family family;
  int bits;
  int coded_dim;
  int blocks;
  int block_dim;  // Also the width of the rotation.
  int block_bytes;
  int codes_offset;  // Within a block.
  int scale_offset;  // Within a block. For kMinmax the f16 minimum follows.
  int bytes;
  Codebook codebook;
};

constexpr int BlockDim(Family family, int head_dim) {
  switch (family) {
    case Family::kMse:
      return static_cast<int>(std::bit_ceil(static_cast<unsigned>(head_dim)));
    case Family::kBlockInt:
      return kIntBlockDim;
    case Family::kTurbo:
      return kTurboBlockDim;  // oracle[turbo-padding]: fattn.cu:575-582
    default:
      return head_dim;
  }
}

// MakeLayout without the codebook, for compile time.
// oracle[slot-layout]: config.py:158-174
constexpr Layout MakeGeometry(const CodecRow& codec, int head_dim) {
  Layout layout = {};
  layout.family = codec.family;
  layout.bits = codec.bits;
  layout.block_dim = BlockDim(codec.family, head_dim);
  layout.blocks = (head_dim + layout.block_dim - 1) / layout.block_dim;
  layout.coded_dim = layout.blocks * layout.block_dim;

  const int code_bytes = (layout.block_dim * codec.bits + 7) / 8;
  layout.block_bytes = code_bytes;
  if (codec.family == Family::kBlockInt || codec.family == Family::kTurbo) {
    layout.codes_offset = kBlockHeaderBytes;
    layout.block_bytes += kBlockHeaderBytes;
  } else if (!IsFloat(codec.family)) {
    layout.scale_offset = code_bytes;
    layout.block_bytes += codec.family == Family::kMinmax ? 4 : 2;
  }
  layout.bytes = layout.blocks * layout.block_bytes;
  return layout;
}

// The layout of a row of kCodecTable, for a head_dim within the limits.
Layout MakeLayout(const CodecRow& codec, int head_dim);

}  // namespace kvfold

#endif  // SRC_FORMAT_LAYOUT_H_
