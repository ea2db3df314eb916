// How a tile, 16 tokens of a few neighbouring heads, gets from the cache into a stage of shared
// memory. A crew has one warp for each of those heads. Larger crews make longer copies, which is
// what token-major caches need and what DRAM likes.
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
  kBulk,       // A tile is one aligned run of bytes per plane, moved by the copy engine.
  kBulkSpans,  // The part of it in each page is such a run.
  kBulkRows,   // Each token is such a run.
  kRun,        // As kBulk, but moved by the crew in 16-byte pieces.
  kRows,       // Each token is moved in pieces, and lands as far from a multiple of 16 as it was.
};

constexpr const char* NameOf(CopyKind copy) {
  constexpr std::array kNames = {"bulk", "bulk spans", "bulk rows", "runs", "rows"};
  return kNames[static_cast<int>(copy)];
}

inline constexpr int kInversePiecesShift = 24;

// Bytes that are copied together: whole slots, or else keys and then values.
struct Plane {
  int row_bytes;
  int bytes;           // Of the whole plane in a stage.
  int span_bytes;      // Of a span in the cache.
  int offset;          // Of the plane in a stage.
  int pitch;           // Between tokens in a stage.
  int head_pitch;      // Between heads in a stage.
  int inverse_pieces;  // 2^kInversePiecesShift over the 16-byte pieces in a pitch.
  // A whole piece from here on would reach past the cache.
  const uint8_t* last_piece;
  int64_t row_stride;  // Between tokens in the cache.
};

// With kRows, a stage starts with a header for each warp: one byte per plane and row, for how far
// into its pitch the row lies.
inline constexpr int kStageHeaderBytes = 2 * kTileTokens;

struct TileLayout {
  CopyKind copy;
  // Each 2^span_shift tokens of a tile, a span, lie in one page.
  int span_shift;
  int spans;            // Of a tile.
  bool spans_are_runs;  // Whether a bulk copy could move each.
  bool rows_wander;     // Whether a row's place in a stage can change from tile to tile.
  int crew;
  int duty_period;  // Its warps take turns to order bulk copies, but share the work of other ones.
  int idle_stages;  // Those of its ring that wait for its slowest warp.
  int plane_count;
  std::array<Plane, 2> planes;
  int value_offset;  // Within a head's bytes in the last plane.
  int bulk_bytes;    // What the copy engine brings to a stage.
  int stage_bytes;
  Divider by_page_size;
  ReaderParams key;
  ReaderParams value;
  int table_bytes;  // The pair tables, which start shared memory.

  constexpr bool IsBulk() const { return copy <= CopyKind::kBulkRows; }
};

// Whether the cache's heads follow each other directly, token by token.
bool IsTokenMajor(const Cache& cache);
// Whether they do so token by token or tile by tile. Otherwise a crew is one warp.
bool CanShareTiles(const Cache& cache);

// Readers take whole chunks and whole words, so they look this far past the end of a vector.
int Overreach(const Layout& layout, int dim);
// Between rows in shared memory that arrive in whole 16-byte pieces, from multiples of `alignment`.
int PitchOfPieces(int row_bytes, int alignment);

// `dim` is the vector size that the kernel was compiled for. `crew` divides the KV heads.
TileLayout PlanTiles(const Cache& cache, int dim, int crew, const Gpu& gpu);

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_TILE_LAYOUT_H_
