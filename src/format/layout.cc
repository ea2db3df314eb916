#include "src/format/layout.h"

#include <bit>
#include <cmath>

#include "src/format/codec_table.h"

namespace kvfold {
namespace {

int BlockDim(Family family, int head_dim) {
  switch (family) {
    case Family::kMse:
      return static_cast<int>(std::bit_ceil(static_cast<unsigned>(head_dim)));
    case Family::kBlockInt:
      return kIntBlockDim;
    case Family::kTurbo:
      return kTurboBlockDim;  // oracle[turbo-padding]
    default:
      return head_dim;
  }
}

Codebook MakeCodebook(const CodecRow& codec, int block_dim) {
  const int half = 1 << (codec.bits - 1);
  const double divisor = codec.family == Family::kMse ? std::sqrt(block_dim) : 1.0;
  Codebook book = {};
  for (int i = 0; i < half; ++i) {
    book.levels[half + i] = static_cast<float>(codec.levels[i] / divisor);
    book.levels[half - 1 - i] = -book.levels[half + i];
  }
  for (int i = 0; i + 1 < half; ++i) {
    // oracle[mse-midpoints]
    const float midpoint = (book.levels[half + i] + book.levels[half + i + 1]) / 2;
    const auto listed = static_cast<float>(codec.thresholds[i]);
    book.thresholds[half + i] = listed > 0 ? listed : midpoint;
    book.thresholds[half - 2 - i] = -book.thresholds[half + i];
  }
  return book;
}

}  // namespace

// oracle[slot-layout]
Layout MakeLayout(const CodecRow& codec, int head_dim) {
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
  if (IsRotated(codec.family)) layout.codebook = MakeCodebook(codec, layout.block_dim);
  return layout;
}

}  // namespace kvfold
