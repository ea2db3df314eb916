#include "src/format/layout.h"

#include <algorithm>
#include <cmath>

#include "src/format/codec_table.h"

namespace kvfold {
namespace {

Codebook MakeCodebook(const CodecRow& codec, int block_dim) {
  const int half = 1 << (codec.bits - 1);
  const double divisor = codec.family == Family::kMse ? std::sqrt(block_dim) : 1.0;
  Codebook book = {};
  std::fill(book.thresholds.begin() + 2 * half - 1, book.thresholds.end(), INFINITY);
  for (int i = 0; i < half; ++i) {
    book.levels[half + i] = static_cast<float>(codec.levels[i] / divisor);
    book.levels[half - 1 - i] = -book.levels[half + i];
  }
  for (int i = 0; i + 1 < half; ++i) {
    // oracle[mse-midpoints]: turboquant_attn.py:395-400
    const float midpoint = (book.levels[half + i] + book.levels[half + i + 1]) / 2;
    const auto listed = static_cast<float>(codec.thresholds[i]);
    book.thresholds[half + i] = listed > 0 ? listed : midpoint;
    book.thresholds[half - 2 - i] = -book.thresholds[half + i];
  }
  return book;
}

}  // namespace

Layout MakeLayout(const CodecRow& codec, int head_dim) {
  Layout layout = MakeGeometry(codec, head_dim);
  if (IsRotated(codec.family)) layout.codebook = MakeCodebook(codec, layout.block_dim);
  return layout;
}

}  // namespace kvfold
