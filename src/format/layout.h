// Where a codec puts its bytes at one head size.
#ifndef SRC_FORMAT_LAYOUT_H_
#define SRC_FORMAT_LAYOUT_H_

#include <array>

#include "src/format/codec_table.h"

namespace kvfold {

inline constexpr int kIntBlockDim = 32;
inline constexpr int kTurboBlockDim = 128;
// ggml blocks start with their f16 scale.
inline constexpr int kBlockHeaderBytes = 2;
// 3-bit turbo codes keep their top bits apart, after this many bytes of low bit pairs.
inline constexpr int kTurboLowPlaneBytes = kTurboBlockDim * 2 / 8;

struct Codebook {
  std::array<float, 16> levels;      // Ascending; 2^bits are used.
  std::array<float, 15> thresholds;  // A code is the number of these that are <= the element.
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

// The layout of a row of kCodecTable, for a head_dim within the limits.
Layout MakeLayout(const CodecRow& codec, int head_dim);

}  // namespace kvfold

#endif  // SRC_FORMAT_LAYOUT_H_
