// How a tile, 16 tokens of one head, gets from the cache into a stage of shared memory.
#ifndef SRC_CUDA_CODECS_TILE_LAYOUT_H_
#define SRC_CUDA_CODECS_TILE_LAYOUT_H_

#include <array>
#include <cstdint>

#include "src/core/calls.h"
#include "src/cuda/codecs/reader_shape.h"
#include "src/cuda/device/divider.h"
#include "src/cuda/runtime/gpu.h"

namespace kvfold::cuda {

enum class CopyKind : uint8_t {
  kBulk,  // A tile is one aligned run of bytes per plane, moved by the copy engine.
  kRun,   // The same, moved in 16-byte pieces.
  kRows,  // Each token is found on its own, and lands as far from a multiple of 16 as it was.
};

inline constexpr int kInversePiecesShift = 20;

// Bytes that are copied together: whole slots, or else keys and then values.
struct Plane {
  int row_bytes;
  int offset;  // Of its first row in a stage.
  int pitch;   // Between its rows in a stage.
  int inverse_pieces;  // 2^kInversePiecesShift over the 16-byte pieces in a pitch.
  int64_t row_stride;  // In the cache, or 0 if rows are found one by one.
};

// With kRows, a stage starts with one byte per plane and row: how far into its pitch the row lies.
inline constexpr int kStageHeaderBytes = 2 * kTileTokens;

struct TileLayout {
  CopyKind copy;
  bool within_pages;  // Whether every tile lies in one page.
  bool rows_wander;  // Whether a row's place in a stage can change from tile to tile.
  int plane_count;
  std::array<Plane, 2> planes;
  int value_offset;  // Within a row of the last plane.
  int tile_bytes;
  int stage_bytes;
  Divider by_page_size;
  ReaderParams key;
  ReaderParams value;
  int table_bytes;  // The pair tables, which start shared memory.
};

// `dim` is the vector size that the kernel was compiled for.
TileLayout PlanTiles(const Cache& cache, int dim, const Gpu& gpu);

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_TILE_LAYOUT_H_
