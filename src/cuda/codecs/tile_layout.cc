#include "src/cuda/codecs/tile_layout.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "src/core/arithmetic.h"

namespace kvfold::cuda {
namespace {

constexpr int kPieceBytes = 16;

// The largest power of two, up to a piece, that divides the address of every vector.
int Alignment(const Side& side) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(side.data) | side.page_stride |
                        side.head_stride | side.token_stride | kPieceBytes;
  return 1 << std::countr_zero(bits);
}

bool TilesAreRuns(const Side& side, int row_bytes) {
  return side.token_stride == row_bytes &&
         (reinterpret_cast<uintptr_t>(side.data) | side.page_stride | side.head_stride) %
                 kPieceBytes ==
             0;
}

bool RowsWander(const Side& side, int page_size) {
  return side.page_stride % kPieceBytes != 0 ||
         (page_size % kTileTokens != 0 && side.token_stride % kPieceBytes != 0);
}

// Readers take whole chunks and whole words, so they look past the end of a vector.
int Overreach(const Layout& layout, int dim) {
  const int chunk = ChunkDim(layout.family, dim);
  return (RoundUp(layout.coded_dim, chunk) - layout.coded_dim) * layout.bits / 8 + 8;
}

}  // namespace

TileLayout PlanTiles(const Cache& cache, int dim, const Gpu& gpu) {
  const bool interleaved = cache.slot_bytes > 0;
  const std::array sides = {&cache.key, &cache.value};
  TileLayout tiles = {};
  tiles.plane_count = interleaved ? 1 : 2;
  tiles.value_offset = interleaved ? cache.key.layout.bytes : 0;
  tiles.by_page_size = Divider(cache.page_size);

  tiles.within_pages = cache.page_size % kTileTokens == 0;

  bool runs = tiles.within_pages;
  for (int i = 0; i < tiles.plane_count; ++i) {
    tiles.planes[i].row_bytes = interleaved ? cache.slot_bytes : sides[i]->layout.bytes;
    runs = runs && TilesAreRuns(*sides[i], tiles.planes[i].row_bytes);
    tiles.rows_wander = tiles.rows_wander || RowsWander(*sides[i], cache.page_size);
  }
  tiles.copy = !runs ? CopyKind::kRows : gpu.HasSm90Features() ? CopyKind::kBulk : CopyKind::kRun;

  int offset = runs ? 0 : kStageHeaderBytes;
  for (int i = 0; i < tiles.plane_count; ++i) {
    Plane& plane = tiles.planes[i];
    // An odd number of pieces spreads a tile's rows over the banks.
    const int pieces = CeilDiv(plane.row_bytes + kPieceBytes - Alignment(*sides[i]), kPieceBytes) | 1;
    plane.offset = offset;
    plane.pitch = runs ? plane.row_bytes : pieces * kPieceBytes;
    plane.inverse_pieces = CeilDiv(1 << kInversePiecesShift, pieces);
    plane.row_stride = tiles.within_pages ? sides[i]->token_stride : 0;
    offset += kTileTokens * plane.pitch;
  }
  if (interleaved) tiles.planes[1].offset = offset;
  tiles.tile_bytes = offset;
  const Layout& key = cache.key.layout;
  const Layout& value = cache.value.layout;
  tiles.stage_bytes = RoundUp(offset + std::max(Overreach(key, dim), Overreach(value, dim)), kPieceBytes);

  const int key_table = PairTableBytes(key.family, key.bits);
  const bool share_table = cache.key.codec == cache.value.codec;
  tiles.key = {cache.key.codec, 0, Alignment(cache.key) == kPieceBytes};
  tiles.value = {cache.value.codec, share_table ? 0 : key_table,
                 Alignment(cache.value) == kPieceBytes};
  tiles.table_bytes = tiles.value.table_offset + PairTableBytes(value.family, value.bits);
  return tiles;
}

}  // namespace kvfold::cuda
