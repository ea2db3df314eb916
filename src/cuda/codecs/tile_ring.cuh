// A warp's own pipeline of tiles, from the cache through a ring of stages in shared memory.
#ifndef SRC_CUDA_CODECS_TILE_RING_CUH_
#define SRC_CUDA_CODECS_TILE_RING_CUH_

#include <cstdint>

#include "src/core/calls.h"
#include "src/cuda/codecs/tile_layout.h"
#include "src/cuda/device/async.cuh"
#include "src/cuda/device/shared_memory.cuh"
#include "src/cuda/device/warp.cuh"

namespace kvfold::cuda {

// The tiles that start at tokens first, first + step, ... below `end`, of one head.
struct TileWalk {
  const int32_t* pages;  // The sequence's row of the page table.
  int head;
  KeyRange keys;  // No page that holds none of these is touched.
  int first;
  int step;
  int end;
};

// Where the vectors that this lane reads lie in a stage. Lane 4g + t reads the keys and the scales
// of rows g and g + 8, and the values of rows 2t, 2t + 1, 2t + 8 and 2t + 9.
struct TileRows {
  uint32_t keys[2];
  uint32_t scales[2];
  uint32_t values[4];
};

class TileRing {
 public:
  KVFOLD_DEVICE TileRing(const Cache& cache, const TileLayout& tiles, int stages, uint32_t buffers,
                         uint32_t barriers)
      : cache_(cache), tiles_(tiles), stages_(stages), buffers_(buffers), barriers_(barriers) {
    if (Lane() < stages) BarrierOf(Lane()).Init(tiles.copy == CopyKind::kBulk ? 1 : kLanes);
    FenceAsync();
    __syncwarp();
  }

  // Fills the ring. The previous walk must have ended.
  KVFOLD_DEVICE void Start(const TileWalk& walk) {
    next_ = walk.first;
    holder_ = kLanes;
    bad_page_ = 0;
    int stage = stage_;
#pragma unroll 1
    for (int i = 0; i < stages_ && next_ < walk.end; ++i) {
      CopyNext(walk, stage);
      if (++stage == stages_) stage = 0;
    }
  }

  // Waits for the next tile, and gives the address of its stage.
  KVFOLD_DEVICE uint32_t Acquire() const {
    BarrierOf(stage_).Wait(parity_);
    return BufferOf(stage_);
  }

  KVFOLD_DEVICE void Release(const TileWalk& walk) {
    __syncwarp();
    if (next_ < walk.end) CopyNext(walk, stage_);
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  // Rows outside [first, last] may hold anything, NaN too, so their nearest neighbour stands in.
  KVFOLD_DEVICE TileRows Locate(uint32_t stage, int first, int last) const {
    const auto locate = [&](int plane, int row) -> uint32_t {
      row = min(max(row, first), last);
      const Plane& rows = plane == 0 ? tiles_.planes[0] : tiles_.planes[1];
      const bool shifted = tiles_.copy == CopyKind::kRows;
      return rows.offset + row * rows.pitch +
             (shifted ? Shared<uint8_t>(stage + plane * kTileTokens + row) : 0);
    };
    const auto value = [&](int row) {
      return locate(tiles_.plane_count - 1, row) + tiles_.value_offset;
    };
    const int g = LaneRow();
    const int t = LaneInRow();
    __syncwarp();  // Other lanes wrote the header.
    return {{locate(0, g), locate(0, g + 8)},
            {value(g), value(g + 8)},
            {value(2 * t), value(2 * t + 1), value(2 * t + 8), value(2 * t + 9)}};
  }

  // Whether the walk met a page outside the cache. Page 0 was read in its place.
  KVFOLD_DEVICE bool MetBadPage() const { return __any_sync(kAllLanes, bad_page_) != 0; }

 private:
  KVFOLD_DEVICE Barrier BarrierOf(int stage) const { return {barriers_ + stage * Barrier::kBytes}; }
  KVFOLD_DEVICE uint32_t BufferOf(int stage) const { return buffers_ + stage * tiles_.stage_bytes; }

  // Each lane finds one of the next 32 tiles or, if tiles can straddle pages, of the next 32 rows.
  KVFOLD_DEVICE void LookAhead(const TileWalk& walk) {
    int token = next_ + Lane() * walk.step;
    if (!tiles_.within_pages) token = next_ + Lane() / kTileTokens * walk.step + Lane() % kTileTokens;
    token = min(max(token, walk.keys.begin), walk.keys.end - 1);
    if (tiles_.within_pages) token &= -kTileTokens;
    const int index = tiles_.by_page_size.Divide(token);
    auto page = static_cast<uint32_t>(walk.pages[index]);
    if (page >= static_cast<uint32_t>(cache_.num_pages)) {
      bad_page_ = 1;
      page = 0;
    }
    found_[0] = cache_.key.Vector(page, walk.head, token - index * cache_.page_size);
    found_[1] = cache_.value.Vector(page, walk.head, token - index * cache_.page_size);
    holder_ = 0;
  }

  KVFOLD_DEVICE void CopyNext(const TileWalk& walk, int stage) {
    if (holder_ == kLanes) [[unlikely]] LookAhead(walk);
    const uint32_t buffer = BufferOf(stage);
    const Barrier barrier = BarrierOf(stage);
    if (tiles_.copy == CopyKind::kBulk) [[likely]] {
      if (Lane() == holder_) {
        const Plane& values = tiles_.planes[1];
        barrier.ArriveExpecting(tiles_.tile_bytes);
        CopyBulk(buffer, found_[0], values.offset, barrier);
        if (tiles_.plane_count > 1) {
          CopyBulk(buffer + values.offset, found_[1], kTileTokens * values.pitch, barrier);
        }
      }
      ++holder_;
    } else {
      const int row = Lane() % kTileTokens;
#pragma unroll 1
      for (int i = 0; i < tiles_.plane_count; ++i) {
        const Plane& plane = tiles_.planes[i];
        const uint8_t* source = Shuffle(i == 0 ? found_[0] : found_[1], holder_ + (tiles_.within_pages ? 0 : row));
        if (tiles_.copy == CopyKind::kRun) {
          CopyRun(buffer + plane.offset, source, kTileTokens * plane.pitch);
        } else {
          CopyRows(buffer, i, plane, source + row * plane.row_stride);
        }
      }
      barrier.ArriveAfterPieces();
      holder_ += tiles_.within_pages ? 1 : kTileTokens;
    }
    next_ += walk.step;
  }

  static KVFOLD_DEVICE const uint8_t* Shuffle(const uint8_t* pointer, int lane) {
    return BitCast<const uint8_t*>(__shfl_sync(kAllLanes, BitCast<uint64_t>(pointer), lane));
  }

  static KVFOLD_DEVICE void CopyRun(uint32_t destination, const uint8_t* source, int bytes) {
#pragma unroll 1
    for (int i = 16 * Lane(); i < bytes; i += 16 * kLanes) CopyPiece(destination + i, source + i);
  }

  // Lane r has the address of row r. Neighbouring lanes copy neighbouring pieces.
  static KVFOLD_DEVICE void CopyRows(uint32_t buffer, int index, const Plane& plane,
                                     const uint8_t* row_of_lane) {
    const auto misalignment = [](const uint8_t* row) { return static_cast<int>(BitCast<uint64_t>(row) % 16); };
    if (Lane() < kTileTokens) Shared<uint8_t>(buffer + index * kTileTokens + Lane()) = misalignment(row_of_lane);
#pragma unroll 1
    for (int first = 0; first < plane.pitch; first += kLanes) {  // A tile has `pitch` pieces.
      const int piece = first + Lane();
      const int row = piece * plane.inverse_pieces >> kInversePiecesShift;
      const uint8_t* start = Shuffle(row_of_lane, row);
      const int skip = 16 * piece - row * plane.pitch - misalignment(start);
      if (row < kTileTokens && skip < plane.row_bytes) {
        CopyPiece(buffer + plane.offset + 16 * piece, start + skip, min(plane.row_bytes - skip, 16));
      }
    }
  }

  const Cache& cache_;
  const TileLayout& tiles_;
  int stages_;
  uint32_t buffers_;
  uint32_t barriers_;
  int stage_ = 0;  // The one that Acquire gives.
  uint32_t parity_ = 0;
  int next_ = 0;  // The first token of the next tile to copy.
  const uint8_t* found_[2] = {};  // What LookAhead found, for each plane.
  int holder_ = 0;                // The lane that found the next tile.
  int bad_page_ = 0;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_TILE_RING_CUH_
