#include "src/cuda/codecs/tile_layout.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "src/core/arithmetic.h"

namespace kvfold::cuda {
namespace {

constexpr int kPieceBytes = 16;
// Below this a bulk copy costs more instructions than the pieces that it replaces.
constexpr int kSmallestBulkRow = 256;

// One plane of a cache, as a crew sees it.
struct PlaneView {
  const Side& side;
  int vector_bytes;
  int crew;
  int kv_heads;

  bool HeadsAdjoin() const { return side.head_stride == vector_bytes; }
  int RowBytes() const { return HeadsAdjoin() ? crew * vector_bytes : vector_bytes; }
  // Every bit that can be set in the address of a page's part for one crew.
  uint64_t StartBits() const {
    return reinterpret_cast<uintptr_t>(side.data) | side.page_stride |
           (crew < kv_heads ? crew * side.head_stride : 0);
  }
  int RowAlignment() const {
    return 1 << std::countr_zero(StartBits() | side.token_stride | kPieceBytes);
  }
  bool TilesAreRuns() const {
    return side.token_stride == RowBytes() && StartBits() % kPieceBytes == 0;
  }
  // Whether rows laid end to end would put a reader's single words in the same few banks.
  bool RowsShareBanks() const { return RowBytes() % 64 == 0 && !side.IsAlignedTo(kPieceBytes); }
  bool RowsAreRuns() const {
    return RowAlignment() == kPieceBytes && RowBytes() % kPieceBytes == 0;
  }
};

int PlaneCount(const Cache& cache) { return cache.slot_bytes > 0 ? 1 : 2; }

PlaneView ViewOf(const Cache& cache, int plane, int crew) {
  const Side& side = plane == 0 ? cache.key : cache.value;
  return {side, cache.slot_bytes > 0 ? cache.slot_bytes : side.layout.bytes, crew, cache.kv_heads};
}

template <typename Test>
bool EveryPlane(const Cache& cache, int crew, Test test) {
  return test(ViewOf(cache, 0, crew)) && test(ViewOf(cache, PlaneCount(cache) - 1, crew));
}

int SpanShift(const Cache& cache) {
  return std::countr_zero(static_cast<uint32_t>(cache.page_size | kTileTokens));
}

bool SpansAreRuns(const Cache& cache, int crew) {
  return EveryPlane(cache, crew, [&](const PlaneView& plane) {
    return plane.TilesAreRuns() && (plane.RowBytes() << SpanShift(cache)) % kPieceBytes == 0;
  });
}

CopyKind ChooseCopy(const Cache& cache, int crew, const Gpu& gpu) {
  const bool spans_are_runs = SpansAreRuns(cache, crew);
  const bool runs = spans_are_runs && cache.page_size % kTileTokens == 0;
  if (!gpu.HasSm90Features()) return runs ? CopyKind::kRun : CopyKind::kRows;
  const bool bulk_rows = crew > 1 && EveryPlane(cache, crew, [](const PlaneView& plane) {
                           return plane.RowsAreRuns() && plane.RowBytes() >= kSmallestBulkRow;
                         });
  const bool conflicts =
      EveryPlane(cache, crew, [](const PlaneView& plane) { return plane.RowsShareBanks(); });
  if (runs && !(bulk_rows && conflicts)) return CopyKind::kBulk;
  if (bulk_rows) return CopyKind::kBulkRows;
  const bool long_spans = EveryPlane(cache, crew, [&](const PlaneView& plane) {
    return plane.RowBytes() << SpanShift(cache) >= kSmallestBulkRow;
  });
  return spans_are_runs && long_spans ? CopyKind::kBulkSpans : CopyKind::kRows;
}

Plane PlanPlane(const Cache& cache, const PlaneView& view, const TileLayout& tiles, int offset) {
  Plane plane = {};
  plane.row_bytes = view.RowBytes();
  plane.last_piece =
      view.side.Vector(cache.num_pages - 1, cache.kv_heads - 1, cache.page_size - 1) +
      view.vector_bytes - (kPieceBytes - 1);
  plane.offset = offset;
  plane.span_bytes = view.crew * view.vector_bytes << tiles.span_shift;
  plane.head_pitch = view.crew > 1 ? static_cast<int>(view.side.head_stride) : 0;
  plane.row_stride = view.side.token_stride;
  if (tiles.copy != CopyKind::kBulkRows && tiles.copy != CopyKind::kRows) {
    plane.pitch = plane.row_bytes;
    plane.bytes = kTileTokens * view.crew * view.vector_bytes;
  } else {
    plane.pitch = PitchOfPieces(plane.row_bytes, view.RowAlignment());
    plane.bytes = kTileTokens * plane.pitch;
    plane.inverse_pieces = CeilDiv(1 << kInversePiecesShift, plane.pitch / kPieceBytes);
  }
  return plane;
}

}  // namespace

int Overreach(const Layout& layout, int dim) {
  const int chunk = ChunkDim(layout.family, dim);
  return (RoundUp(layout.coded_dim, chunk) - layout.coded_dim) * layout.bits / 8 + 8;
}

// An odd number of pieces spreads a tile's rows over the banks.
int PitchOfPieces(int row_bytes, int alignment) {
  return (CeilDiv(row_bytes + kPieceBytes - alignment, kPieceBytes) | 1) * kPieceBytes;
}

bool IsTokenMajor(const Cache& cache) {
  return EveryPlane(cache, 1, [](const PlaneView& plane) { return plane.HeadsAdjoin(); });
}

bool CanShareTiles(const Cache& cache) {
  return IsTokenMajor(cache) ||
         (cache.page_size == kTileTokens && EveryPlane(cache, 1, [](const PlaneView& plane) {
            return plane.TilesAreRuns() &&
                   plane.side.head_stride == kTileTokens * plane.vector_bytes;
          }));
}

TileLayout PlanTiles(const Cache& cache, int dim, int crew, const Gpu& gpu) {
  TileLayout tiles = {};
  tiles.copy = ChooseCopy(cache, crew, gpu);
  tiles.span_shift = SpanShift(cache);
  tiles.spans = kTileTokens >> tiles.span_shift;
  tiles.spans_are_runs = tiles.IsBulk() && SpansAreRuns(cache, crew);
  tiles.rows_wander =
      tiles.copy == CopyKind::kRows && !EveryPlane(cache, crew, [&](const PlaneView& plane) {
        return (plane.side.page_stride | plane.side.token_stride << tiles.span_shift) %
                   kPieceBytes ==
               0;
      });
  tiles.crew = crew;
  tiles.duty_period = tiles.IsBulk() ? crew : 1;
  tiles.idle_stages = crew > 1 ? 1 : 0;
  tiles.plane_count = PlaneCount(cache);
  tiles.value_offset = cache.slot_bytes > 0 ? cache.key.layout.bytes : 0;
  tiles.by_page_size = Divider(cache.page_size);

  int offset = tiles.copy == CopyKind::kRows ? crew * kStageHeaderBytes : 0;
  for (int i = 0; i < tiles.plane_count; ++i) {
    const PlaneView view = ViewOf(cache, i, crew);
    tiles.planes[i] = PlanPlane(cache, view, tiles, offset);
    offset += tiles.planes[i].bytes;
    tiles.bulk_bytes += kTileTokens * crew * view.vector_bytes;
  }
  const Layout& key = cache.key.layout;
  const Layout& value = cache.value.layout;
  tiles.stage_bytes =
      RoundUp(offset + std::max(Overreach(key, dim), Overreach(value, dim)), kPieceBytes);

  const bool share_table = cache.key.codec == cache.value.codec;
  tiles.key = {cache.key.codec, 0, cache.key.IsAlignedTo(kPieceBytes)};
  tiles.value = {cache.value.codec, share_table ? 0 : PairTableBytes(key.family, key.bits),
                 cache.value.IsAlignedTo(kPieceBytes)};
  tiles.table_bytes = tiles.value.table_offset + PairTableBytes(value.family, value.bits);
  return tiles;
}

}  // namespace kvfold::cuda
