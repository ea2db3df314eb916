// A crew's pipeline of tiles, from the cache through a ring of stages in shared memory. Every warp
// of the crew makes the same calls.
#ifndef SRC_CUDA_CODECS_TILE_RING_CUH_
#define SRC_CUDA_CODECS_TILE_RING_CUH_

#include <cstdint>

#include "src/core/calls.h"
#include "src/cuda/codecs/tile_layout.h"
#include "src/cuda/device/async.cuh"
#include "src/cuda/device/shared_memory.cuh"
#include "src/cuda/device/warp.cuh"

namespace kvfold::cuda {

// The tiles that start at tokens first, first + step, ... below `end`.
struct TileWalk {
  const int32_t* pages;  // The sequence's row of the page table.
  int first_head;        // Of the crew.
  KeyRange keys;         // No page that holds none of these is touched.
  int first;
  int step;
  int end;
};

// What a lane found in the page table, if it looked.
struct PageEntry {
  const int32_t* place;
  int32_t page;
};

class TileRing {
 public:
  // `seat` is this warp's place in its crew. The block must synchronise before the ring is used.
  KVFOLD_DEVICE TileRing(const Cache& cache, const TileLayout& tiles, int stages, uint32_t buffers,
                         uint32_t barriers, int seat)
      : cache_(cache),
        tiles_(tiles),
        stages_(stages),
        buffers_(Uniform(buffers)),
        barriers_(Uniform(barriers)),
        seat_(seat) {
    if (seat == 0 && Lane() < stages) {
      Full(Lane()).Init(tiles.IsBulk() ? 1 : tiles.crew * kLanes);
      Empty(Lane()).Init(tiles.crew);
    }
    FenceAsync();
  }

  // Begins a walk. The whole crew must have ended its previous one.
  KVFOLD_DEVICE void Aim(const TileWalk& walk) {
    holder_ = kLanes;
    bad_page_ = false;
    SetNext(walk, walk.first + FirstDuty() * walk.step);
  }

  // Finds the first pages ahead of Start, and asks L2 for its tiles if their spans are runs of
  // bytes.
  KVFOLD_DEVICE PageEntry Prefetch(const TileWalk& walk) {
    if (next_ >= walk.end) return {};
    const PageEntry entry = LookAhead(walk);
    const int tile = FirstDuty() + (Lane() << tiles_.span_shift) / kTileTokens * tiles_.duty_period;
    if (tiles_.spans_are_runs && tile < stages_ && walk.first + tile * walk.step < walk.end) {
      PrefetchBulk(found_[0], tiles_.planes[0].span_bytes);
      if (tiles_.plane_count > 1) PrefetchBulk(found_[1], tiles_.planes[1].span_bytes);
    }
    return entry;
  }

  // Fills the ring.
  KVFOLD_DEVICE void Start(const TileWalk& walk) {
#pragma unroll 1
    for (int i = FirstDuty(); i < stages_ && next_ < walk.end; i += tiles_.duty_period) {
      CopyNext(walk, stage_ + i - (stage_ + i < stages_ ? 0 : stages_));
    }
  }

  // Ends a walk right after Start.
  KVFOLD_DEVICE void Abandon(const TileWalk& walk) {
#pragma unroll 1
    for (int i = 0; i < stages_ && walk.first + i * walk.step < walk.end; ++i) {
      Acquire();
      Leave();
      Advance();
    }
  }

  // Waits for the next tile, and gives the address of its stage.
  KVFOLD_DEVICE uint32_t Acquire() const {
    Full(stage_).Wait(parity_);
    return BufferOf(stage_);
  }

  // A crew refills the stage of the tile before, so that nobody waits for its slowest warp.
  KVFOLD_DEVICE void Release(const TileWalk& walk, int token) {
    Leave();
    if (token == due_) {
      const bool wraps = stage_ < tiles_.idle_stages;
      const int stage = wraps ? stages_ - 1 : stage_ - tiles_.idle_stages;
      if (tiles_.crew > 1) Empty(stage).Wait(wraps ? parity_ ^ 1 : parity_);
      CopyNext(walk, stage);
    }
    Advance();
  }

  // Where this warp's key (side 0) or value (side 1) of a row lies in the stage of the next tile.
  KVFOLD_DEVICE uint32_t Offset(int side, int row) const {
    const int plane = side * (tiles_.plane_count - 1);
    const Plane& rows = tiles_.planes[plane];
    return rows.offset + seat_ * rows.head_pitch + row * rows.pitch + side * tiles_.value_offset +
           (tiles_.copy == CopyKind::kRows ? Header(BufferOf(stage_), plane, row) : 0);
  }

  // Whether this lane met a page outside the cache. Page 0 was read in its place.
  KVFOLD_DEVICE bool MetBadPage() const { return bad_page_; }

 private:
  KVFOLD_DEVICE Barrier Full(int stage) const { return {barriers_ + 2 * stage * Barrier::kBytes}; }
  KVFOLD_DEVICE Barrier Empty(int stage) const { return {Full(stage).address + Barrier::kBytes}; }
  KVFOLD_DEVICE uint32_t BufferOf(int stage) const { return buffers_ + stage * tiles_.stage_bytes; }
  KVFOLD_DEVICE uint8_t& Header(uint32_t stage, int plane, int row) const {
    return Shared<uint8_t>(stage + seat_ * kStageHeaderBytes + plane * kTileTokens + row);
  }

  // The first of a walk's tiles that this warp copies.
  KVFOLD_DEVICE int FirstDuty() const { return tiles_.IsBulk() ? seat_ : 0; }

  KVFOLD_DEVICE void Leave() const {
    __syncwarp();
    if (Lane() == 0 && tiles_.crew > 1) Empty(stage_).Arrive();
  }

  KVFOLD_DEVICE void Advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  // Each lane finds one of the next 32 spans.
  // oracle[decode-paging]: triton_turboquant_decode.py:137-152
  KVFOLD_DEVICE PageEntry LookAhead(const TileWalk& walk) {
    const int step = walk.step * tiles_.duty_period;
    const uint32_t ahead = FreshLane() << tiles_.span_shift;
    int token = next_ + static_cast<int>(ahead / kTileTokens * step + ahead % kTileTokens);
    token = min(max(token, walk.keys.begin), walk.keys.end - 1) & -(1 << tiles_.span_shift);
    const int index = tiles_.by_page_size.Divide(token);
    const PageEntry entry = {walk.pages + index, walk.pages[index]};
    auto page = static_cast<uint32_t>(entry.page);
    if (page >= static_cast<uint32_t>(cache_.num_pages)) {
      bad_page_ = true;
      page = 0;
    }
    const auto offset = static_cast<uint32_t>(token - index * cache_.page_size);
    found_[0] = cache_.key.Vector(page, walk.first_head, offset);
    found_[1] = cache_.value.Vector(page, walk.first_head, offset);
    holder_ = 0;
    return entry;
  }

  KVFOLD_DEVICE void SetNext(const TileWalk& walk, int token) {
    next_ = token;
    due_ = token < walk.end ? token - (stages_ - tiles_.idle_stages) * walk.step : -1;
  }

  KVFOLD_DEVICE void CopyNext(const TileWalk& walk, int stage) {
    if (holder_ == kLanes) [[unlikely]]
      LookAhead(walk);
    if (tiles_.copy == CopyKind::kBulk) [[likely]] {
      if (Lane() == holder_) CopyWholeTile(BufferOf(stage), Full(stage));
    } else {
      CopyInParts(BufferOf(stage), Full(stage));
    }
    holder_ += tiles_.spans;
    SetNext(walk, next_ + walk.step * tiles_.duty_period);
  }

  KVFOLD_DEVICE void CopyWholeTile(uint32_t buffer, Barrier full) const {
    full.ArriveExpecting(tiles_.bulk_bytes);
    CopyBulk(buffer, found_[0], tiles_.planes[0].bytes, full);
    if (tiles_.plane_count > 1) {
      CopyBulk(buffer + tiles_.planes[1].offset, found_[1], tiles_.planes[1].bytes, full);
    }
  }

  KVFOLD_DEVICE void CopyInParts(uint32_t buffer, Barrier full) const {
    const int row = FreshLane() & (kTileTokens - 1);
    const int row_in_span = row & ((1 << tiles_.span_shift) - 1);
    const int bulk_rows = tiles_.copy == CopyKind::kBulkSpans ? 1 << tiles_.span_shift : 1;
    if (tiles_.IsBulk() && Lane() == 0) full.ArriveExpecting(tiles_.bulk_bytes);
#pragma unroll 1
    for (int i = 0; i < tiles_.plane_count; ++i) {
      const Plane& plane = tiles_.planes[i];
      const uint32_t destination = buffer + plane.offset;
      const uint8_t* found =
          Shuffle(i == 0 ? found_[0] : found_[1], holder_ + (row >> tiles_.span_shift));
      if (tiles_.copy == CopyKind::kRun) {
        CopyRun(destination, found, plane.bytes);
        continue;
      }
      const uint8_t* source = found + row_in_span * plane.row_stride;
      if (tiles_.copy == CopyKind::kRows) {
        if (Lane() < kTileTokens) Header(buffer, i, row) = Misalignment(source);
        CopyRows(destination, source, plane);
      } else if (Lane() < kTileTokens && (row & (bulk_rows - 1)) == 0) {
        CopyBulk(destination + row * plane.pitch, source, bulk_rows * plane.row_bytes, full);
      }
    }
    if (!tiles_.IsBulk()) full.ArriveAfterPieces();
    __syncwarp();  // Every lane reads the header.
  }

  KVFOLD_DEVICE void CopyRun(uint32_t destination, const uint8_t* source, int bytes) const {
#pragma unroll 1
    for (int i = 16 * (seat_ * kLanes + Lane()); i < bytes; i += 16 * kLanes * tiles_.crew) {
      CopyPiece(destination + i, source + i);
    }
  }

  // Lane r has the address of row r. Neighbouring lanes copy neighbouring pieces, of which a tile
  // has `pitch`.
  KVFOLD_DEVICE void CopyRows(uint32_t destination, const uint8_t* row_of_lane,
                              const Plane& plane) const {
#pragma unroll 1
    for (int first = seat_ * kLanes; first < plane.pitch; first += kLanes * tiles_.crew) {
      const int piece = first + Lane();
      const int row = piece * plane.inverse_pieces >> kInversePiecesShift;
      const uint8_t* start = Shuffle(row_of_lane, row);
      const int skip = 16 * piece - row * plane.pitch - Misalignment(start);
      if (row >= kTileTokens || skip >= plane.row_bytes) continue;
      const uint8_t* source = start + skip;
      if (source < plane.last_piece) [[likely]] {
        CopyPiece(destination + 16 * piece, source);
      } else {
#pragma unroll 1
        for (int i = max(-skip, 0); i < min(plane.row_bytes - skip, 16); ++i) {
          Shared<uint8_t>(destination + 16 * piece + i) = source[i];
        }
      }
    }
  }

  static KVFOLD_DEVICE const uint8_t* Shuffle(const uint8_t* pointer, int lane) {
    return BitCast<const uint8_t*>(__shfl_sync(kAllLanes, BitCast<uint64_t>(pointer), lane));
  }

  static KVFOLD_DEVICE int Misalignment(const uint8_t* pointer) {
    return static_cast<int>(BitCast<uint64_t>(pointer) % 16);
  }

  const Cache& cache_;
  const TileLayout& tiles_;
  int stages_;
  uint32_t buffers_;
  uint32_t barriers_;
  int seat_;
  int stage_ = 0;  // The one that Acquire gives.
  uint32_t parity_ = 0;
  int next_ = 0;                  // The first token of the next tile that this warp copies.
  int due_ = 0;                   // That of the tile after which it does so.
  const uint8_t* found_[2] = {};  // What LookAhead found, for each plane.
  int holder_ = 0;                // The lane that found the next tile.
  bool bad_page_ = false;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_TILE_RING_CUH_
