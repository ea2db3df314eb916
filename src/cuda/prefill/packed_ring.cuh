// A producer warp's pipeline of packed tiles, from the cache into shared memory of its own.
// Decode's TileRing moves bytes faster, but a lone warp pays for every instruction and barrier of
// it.
#ifndef SRC_CUDA_PREFILL_PACKED_RING_CUH_
#define SRC_CUDA_PREFILL_PACKED_RING_CUH_

#include <cstdint>

#include "src/cuda/device/async.cuh"
#include "src/cuda/device/shared_memory.cuh"
#include "src/cuda/prefill/schedule.cuh"
#include "src/cuda/prefill/stages.cuh"

namespace kvfold::cuda {

// Rows outside the keys may hold anything, NaN too, so their nearest neighbour stands in.
KVFOLD_DEVICE int NearestKey(KeyRange keys, int token) {
  return min(max(token, keys.begin), keys.end - 1);
}

// Lanes 2r and 2r + 1 copy the pieces of row r in turn, and lane 8q + r reads rows r and r + 8. A
// row lands as far from a multiple of 16 as it was. It holds only the sides that its block expands.
template <PrefillShape kShape>
class PackedRing {
 public:
  // Starts to copy the tiles at tokens `first`, first + kStep, ... below `end`.
  KVFOLD_DEVICE PackedRing(const PrefillParams& params, const Columns& columns, KeyRange keys,
                           int first, int end, uint32_t buffers)
      : params_(params),
        table_(params.call.page_table + Uniform(columns.sequence) * params.call.page_table_stride),
        keys_(keys),
        end_(end),
        buffers_(buffers),
        next_(first) {
#pragma unroll
    for (int i = 0; i < kSides; ++i)
      heads_[i] = SideOf(i).data + Uniform(columns.kv_head) * SideOf(i).head_stride;
#pragma unroll 1
    for (int i = 0; i < params.packed_stages && first < end; ++i) {
      FindNext();
      Refill();
    }
  }

  // Looks up the page that Refill will need. Asked for early, it has arrived by then.
  // oracle[decode-paging]: triton_turboquant_decode.py:137-152
  KVFOLD_DEVICE void FindNext() {
    const int key = NearestKey(keys_, next_ + Lane() / 2);
    const uint32_t index = params_.tiles.by_page_size.Divide(key);
    page_ = table_[index];
    token_ = key - index * params_.call.cache.page_size;
  }

  // Waits for the oldest tile.
  KVFOLD_DEVICE void Acquire() const {
    static_assert(kMaxPackedStages == 2);
    if (params_.packed_stages == 1) [[unlikely]]
      AwaitPieces<0>();
    AwaitPieces<1>();
    __syncwarp();
  }

  // This lane's row of that tile, for the block's i-th side.
  KVFOLD_DEVICE Place Vector(int i, int half) const {
    const uint32_t lead = leads_ >> (8 * half + 4 * i) & 15;
    return {0, RowAddress(i, Lane() % 8 + 8 * half) + lead};
  }

  // Puts the next tile in the place of the oldest.
  KVFOLD_DEVICE void Refill() {
    __syncwarp();
    const bool bad = page_ >= static_cast<uint32_t>(params_.call.cache.num_pages);
    met_bad_page_ |= Any(bad);
    uint32_t leads = 0;
#pragma unroll
    for (int i = 0; i < kSides; ++i) leads |= CopyRow(i, bad ? 0 : page_) << 4 * i;
    EndPieces();
    const int row = Lane() % 8;
    leads = __shfl_sync(kAllLanes, leads, 2 * row) | __shfl_sync(kAllLanes, leads, 2 * row + 16)
                                                         << 8;
    leads_ = params_.packed_stages == 1 ? leads : __funnelshift_r(leads_, leads, 16);
    next_ += kStep;
    stage_ = (params_.packed_stages - 1) * params_.packed_bytes - stage_;
  }

  // Page 0 was read in its place.
  KVFOLD_DEVICE bool MetBadPage() const { return met_bad_page_ != 0; }

 private:
  static constexpr int kSides = 2 / kShape.Blocks();
  static constexpr int kStep = kProducerWarps * kTileTokens;

  KVFOLD_DEVICE const PackedSide& SideOf(int i) const {
    return params_.packed[i + RankOf<kShape>()];
  }

  KVFOLD_DEVICE uint32_t RowAddress(int i, int row) const {
    return buffers_ + stage_ + (i == 0 ? 0 : kTileTokens * SideOf(0).pitch) + row * SideOf(i).pitch;
  }

  // Gives the row's distance from a multiple of 16.
  KVFOLD_DEVICE uint32_t CopyRow(int i, uint32_t page) const {
    const PackedSide& side = SideOf(i);
    const uint8_t* row = heads_[i] + page * side.page_stride + token_ * side.token_stride;
    const auto lead = static_cast<int>(BitCast<uint64_t>(row) % 16);
    const int first = 16 * (Lane() % 2);
    const uint8_t* source = row - lead + first;
    const uint32_t destination = RowAddress(i, Lane() / 2) + first;
    const bool is_last = row >= side.last_rows;
    const int bytes = next_ < end_ && !is_last ? lead + side.bytes - first : 0;
    CopyAlternatePieces(destination, source, bytes);
    if (side.pitch > kAlternatePiecesBytes || Any(is_last)) [[unlikely]] {
#pragma unroll 1
      for (int done = kAlternatePiecesBytes; done < bytes; done += kAlternatePiecesBytes) {
        CopyAlternatePieces(destination + done, source + done, bytes - done);
      }
#pragma unroll 1
      for (int byte = Lane() % 2; is_last && next_ < end_ && byte < side.bytes; byte += 2) {
        Shared<uint8_t>(destination - first + lead + byte) = row[byte];
      }
    }
    return lead;
  }

  const PrefillParams& params_;
  const int32_t* table_;
  const uint8_t* heads_[kSides];
  KeyRange keys_;
  int end_;
  uint32_t buffers_;
  int next_;           // The first token of the tile that Refill will copy.
  uint32_t page_ = 0;  // Of this lane's row of it.
  uint32_t token_ = 0;
  uint32_t stage_ = 0;  // The oldest tile's offset.
  uint32_t leads_ =
      0;  // Four bits for each side and row that this lane reads; the oldest tile's first.
  int met_bad_page_ = 0;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_PACKED_RING_CUH_
