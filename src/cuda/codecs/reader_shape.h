// What host and device must agree on about the readers that feed tensor cores.
#ifndef SRC_CUDA_CODECS_READER_SHAPE_H_
#define SRC_CUDA_CODECS_READER_SHAPE_H_

#include "src/format/codec_table.h"
#include "src/format/layout.h"

namespace kvfold::cuda {

// The tokens that a warp reads at once: the M of an MMA.
inline constexpr int kTileTokens = 16;

// A kernel for vectors of up to `dim` elements reads them in chunks of this many, each under one
// scale.
constexpr int ChunkDim(Family family, int dim) {
  if (family == Family::kBlockInt) return kIntBlockDim;
  return dim < kTurboBlockDim ? dim : kTurboBlockDim;
}

// A codebook's table has every pair of levels, once per lane so that lookups never conflict.
inline constexpr int kPairTableRowBytes = 128;

constexpr int PairTableBytes(Family family, int bits) {
  return IsRotated(family) ? kPairTableRowBytes << 2 * bits : 0;
}

// In place of a row of kCodecTable: the kernel finds out at run time.
inline constexpr int kAnyCodec = -1;

// What the reader of one side is told at run time.
struct ReaderParams {
  int index;         // Its row of kCodecTable.
  int table_offset;  // Of its pair table, in shared memory.
  bool aligned;      // Whether every vector lies at a multiple of 16 in shared memory.
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_READER_SHAPE_H_
