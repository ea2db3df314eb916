// A producer warp's pipeline of packed strips, from the cache into shared memory of its own.
// Decode's TileRing moves bytes faster, but a lone warp pays for every branch and barrier of it.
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

// A lane's place in a strip. Each codec's loop makes its own, which the compiler cannot see
// through, or the invariants of all loops would be hoisted together and fill the registers.
template <PrefillShape kShape>
struct Seat {
  uint32_t lane = Kept(Lane()) & (kLanes - 1);

  // What it expands.
  KVFOLD_DEVICE int Row() const { return static_cast<int>(lane % kShape.StripRows()); }
  KVFOLD_DEVICE int Part() const { return static_cast<int>(lane / kShape.StripRows()); }
  // What it copies.
  KVFOLD_DEVICE int CopiedRow() const { return static_cast<int>(lane / kShape.RowLanes()); }
  KVFOLD_DEVICE int FirstPiece() const { return static_cast<int>(lane % kShape.RowLanes()); }
};

// What a producer's rings of successive phases share.
struct PackedPlace {
  uint32_t buffers;
  uint32_t barriers;  // One for each buffer, for the copy engine.
  uint32_t strips;    // How many have been read.
};

// A span lands as far from a multiple of 16 as it was. The copy engine moves spans of many rows,
// which spares the tensor cores most of the traffic in shared memory that cp.async causes.
template <PrefillShape kShape>
class PackedRing {
 public:
  // Starts to copy the strips at tokens `first`, first + Step(), ... below `end`.
  KVFOLD_DEVICE PackedRing(const PrefillParams& params, const PackedSide& side,
                           const Columns& columns, KeyRange keys, int first, int end,
                           PackedPlace& place, Seat<kShape> seat)
      : params_(params),
        side_(side),
        table_(params.call.page_table + Uniform(columns.sequence) * params.call.page_table_stride),
        head_(side.data + Uniform(columns.kv_head) * side.head_stride),
        keys_(keys),
        end_(end),
        place_(place),
        next_(first),
        coming_(Find(first, seat)) {
#pragma unroll 1
    for (int i = 0; i < kPackedStrips; ++i) Refill<2 * kShape.dim, false>(seat);
    place_.strips -= kPackedStrips;
  }

  // Waits for the oldest strip, and gives the row of it that this lane expands.
  KVFOLD_DEVICE Place Acquire() const {
    if (IsBulk()) {
      Landed().Wait(place_.strips / kPackedStrips % 2);
    } else {
      AwaitPieces<kPackedStrips - 1>();
      __syncwarp();
    }
    return {Buffer(), oldest_ % kBadPage};
  }

  // Whether the page of that row, or of an earlier one, was out of range. Page 0 stood in.
  KVFOLD_DEVICE bool MetBadPage() const { return oldest_ >= kBadPage; }

  // Puts the next strip in the place of the oldest. No row has more than kRowBytes.
  template <int kRowBytes, bool kMayHaveLines>
  KVFOLD_DEVICE void Refill(Seat<kShape> seat) {
    // The page of the strip after this one has long arrived by the next call.
    const Slot found = coming_;
    coming_ = Find(next_ + Step(), seat);
    const bool bad = found.page >= static_cast<uint32_t>(params_.call.cache.num_pages);
    const uint32_t mask = kShape.warpgroups ? side_.span_mask : 0;
    const uint8_t* span = head_ + (bad ? 0 : found.page) * side_.page_stride +
                          (found.token & ~mask) * side_.token_stride;
    const auto lead = static_cast<int>(BitCast<uint64_t>(span) % kPieceBytes);
    const uint32_t offset = (seat.CopiedRow() & ~mask) * side_.pitch;
    oldest_ = newest_ | (oldest_ & kBadPage);
    newest_ = offset + lead + (found.token & mask) * static_cast<uint32_t>(side_.token_stride) +
              (bad ? kBadPage : 0);
    if constexpr (kRowLanes > 1) newest_ = __shfl_sync(kAllLanes, newest_, kRowLanes * seat.Row());
    __syncwarp();
    if (kMayHaveLines && side_.in_lines && next_ >= keys_.begin &&
        next_ + kShape.StripRows() <= min(keys_.end, end_)) {
      CopyLines<kRowBytes>(seat, span);
    } else if (!IsBulk()) {
      CopyRow<kRowBytes>(seat, Buffer() + offset, span, lead);
    } else if (next_ < end_) {
      CopySpans(seat, Buffer() + offset, span - lead);
    }
    next_ += Step();
    ++place_.strips;
  }

 private:
  static_assert(kPackedStrips == 2);
  static constexpr int kPieceBytes = 16;
  static constexpr uint32_t kBadPage = 1U << 31;
  static constexpr int kRowLanes = kShape.RowLanes();

  struct Slot {
    uint32_t page;
    uint32_t token;
  };

  KVFOLD_DEVICE int Step() const { return params_.period * kShape.StageKeys(); }
  KVFOLD_DEVICE bool IsBulk() const { return kShape.warpgroups && side_.span_mask != 0; }
  // Those of the oldest strip.
  KVFOLD_DEVICE uint32_t Buffer() const {
    return place_.buffers + place_.strips % kPackedStrips * side_.strip_bytes;
  }
  KVFOLD_DEVICE Barrier Landed() const {
    return {place_.barriers + place_.strips % kPackedStrips * Barrier::kBytes};
  }

  // Of the row that this lane copies, in the strip from that token on.
  // oracle[decode-paging]: triton_turboquant_decode.py:137-152
  KVFOLD_DEVICE Slot Find(int first, Seat<kShape> seat) const {
    const int key = NearestKey(keys_, first + seat.CopiedRow());
    const uint32_t index = params_.tiles.by_page_size.Divide(key);
    return {static_cast<uint32_t>(table_[index]), key - index * params_.call.cache.page_size};
  }

  KVFOLD_DEVICE void CopySpans(Seat<kShape> seat, uint32_t destination,
                               const uint8_t* source) const {
    if constexpr (kShape.warpgroups) {
      constexpr int kSpans = kShape.StripRows() / kShape.SpanRows();
      if (kSpans == 1 ? IsElected() : seat.lane % (kLanes / kSpans) == 0) {
        Landed().ArriveExpecting(side_.bytes);
        CopyBulk<kReadAgain>(destination, source, side_.bytes, Landed());
      }
    }
  }

  // Eight neighbouring lanes copy 128 bytes, which shared memory takes in one step. `row` is the
  // one that this lane would give CopyRow.
  template <int kRowBytes>
  KVFOLD_DEVICE void CopyLines(Seat<kShape> seat, const uint8_t* row) const {
    constexpr int kSpanRows = kShape.SpanRows();
    constexpr int kRowsAtOnce = kSpanRows * kRowLanes / 8;
    const int first_row = (seat.CopiedRow() & -kSpanRows) + seat.lane / 8 % kRowsAtOnce;
    const int first_byte = seat.lane % 8 * kPieceBytes;
    const auto stride = static_cast<int>(side_.token_stride);
    const uint8_t* source = row + ((first_row - seat.CopiedRow()) * stride + first_byte);
    uint32_t destination = Buffer() + first_row * side_.pitch + first_byte;
#pragma unroll
    for (int i = 0; i < kSpanRows; i += kRowsAtOnce) {
#pragma unroll
      for (int done = 0; done < kRowBytes; done += 8 * kPieceBytes)
        CopyPieceIf(first_byte + done < side_.bytes, destination + done, source + done);
      source += kRowsAtOnce * stride;
      destination += kRowsAtOnce * side_.pitch;
    }
    EndPieces();
  }

  // Neighbouring lanes copy its pieces in turn, from the end.
  template <int kRowBytes>
  KVFOLD_DEVICE void CopyRow(Seat<kShape> seat, uint32_t destination, const uint8_t* row,
                             int lead) const {
    constexpr int kStride = kRowLanes * kPieceBytes;
    const int bytes = next_ < end_ ? lead + side_.bytes : 0;
    const int last = ((bytes - 1) & -kPieceBytes) - seat.FirstPiece() * kPieceBytes;
    const uint8_t* source = row + (last - lead);
    destination += last;
    const bool ends_cache = row >= side_.last_rows;
    CopyPartOfPieceIf(ends_cache && last >= 0, destination, source, min(bytes - last, kPieceBytes));
#pragma unroll
    for (int back = 0; back < kRowBytes + kPieceBytes - 1; back += kStride)
      CopyPieceIf(last >= back && (back > 0 || !ends_cache), destination - back, source - back);
    EndPieces();
  }

  const PrefillParams& params_;
  const PackedSide& side_;
  const int32_t* table_;
  const uint8_t* head_;
  KeyRange keys_;
  int end_;
  PackedPlace& place_;
  int next_;  // The first token of the strip that Refill will copy.
  Slot coming_;
  // The offset of the row that this lane reads in each strip, and kBadPage.
  uint32_t oldest_ = 0;
  uint32_t newest_ = 0;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_PACKED_RING_CUH_
