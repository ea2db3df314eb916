// Finds the vectors of consecutive tokens, and fetches them ahead of their use.
#if defined(SRC_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_TILE_INL_H_
#undef SRC_CPU_TILE_INL_H_
#else
#define SRC_CPU_TILE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "src/cpu/sizes.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// The keys or the values of one KV head.
struct Stream {
  const uint8_t* data;
  int64_t page_stride;
  int64_t token_stride;
  int bytes;  // Of a vector.
  float scale;
};

// A sequence's tokens in the cache, or in its exact tail, which is like a single page.
struct Source {
  Stream keys;
  Stream values;
  const int32_t* pages;
  int page_size;
  int first_position;  // Of the first token of the first page.
  bool interleaved;    // Whether each value directly follows its key.
  bool balanced;       // Whether the keys are under the cache's balance.
};

inline constexpr int kAddressLanes = kLanes / 2;

// Writes `count` addresses that are `stride` apart, and more up to the end of a vector.
HWY_INLINE void WriteAddresses(const uint8_t* first, int64_t stride, int count,
                               const uint8_t** addresses) {
  constexpr hn::Repartition<int64_t, F32Tag> kI64;
  auto lanes = hn::Set(kI64, reinterpret_cast<intptr_t>(first));
  HWY_UNROLL(3)
  for (int bit = 1; bit < kAddressLanes; bit *= 2) {
    const auto has_bit = hn::TestBit(hn::Iota(kI64, 0), hn::Set(kI64, bit));
    lanes = hn::Add(lanes, hn::IfThenElseZero(has_bit, hn::Set(kI64, bit * stride)));
  }
  for (int i = 0; i < count; i += kAddressLanes) {
    StoreBytes(lanes, static_cast<void*>(addresses + i));
    lanes = hn::Add(lanes, hn::Set(kI64, kAddressLanes * stride));
  }
}

// Readers may look this far beyond a tile.
inline constexpr int kSpareTokens = 4;
using TileVectors = std::array<const uint8_t*, kTileTokens + std::max(kSpareTokens, kAddressLanes)>;

// Entries after `count` repeat the last token, so that kernels may read whole vectors of tokens.
struct Tile {
  int first_position;
  int count;
  TileVectors keys;
  TileVectors values;
};

// Fetches the next tile from inside the multiplications of this one. The lines come at an even
// pace, because a burst fills the core's miss buffers and stalls the arithmetic.
class Prefetcher {
 public:
  Prefetcher(const uint8_t* const* lines, int count, int ticks)
      : lines_(lines), pace_((size_t{1} * count << kFractionBits) / ticks) {}

  HWY_INLINE void Tick() {
    const uint8_t* const* next = lines_ + (progress_ >> kFractionBits);
    HWY_UNROLL(4)
    for (int i = 0; i < kLinesPerTick; ++i) hwy::Prefetch(next[i]);
    progress_ += pace_;
  }

  // Enough for the 16-bit codecs. Wider vectors finish a tile in fewer ticks.
  static constexpr int kLinesPerTick = kLanes / 4;

 private:
  static constexpr int kFractionBits = 16;

  const uint8_t* const* lines_;
  size_t pace_;
  size_t progress_ = 0;
};

// Walks over a range of a source's tokens, and knows the tile after the current one.
class TileWalker {
 public:
  // `lines` has room for the address of every cache line of a tile, and for kMaxLanes more.
  TileWalker(const Source& source, int begin, int end, const uint8_t** lines)
      : source_(source), end_(end), lines_(lines) {
    LocateNext(begin);
    for (int i = 0; i < line_count_; ++i) hwy::Prefetch(lines_[i]);
  }

  // Moves to the next tile, which is at first the first. Returns false after the last.
  bool Advance() {
    next_ ^= 1;
    if (tile().count == 0) return false;
    LocateNext(tile().first_position + kTileTokens);
    return true;
  }

  const Tile& tile() const { return tiles_[next_ ^ 1]; }
  // For a caller that will tick it no more than this often.
  Prefetcher PrefetcherOfNext(int ticks) const { return {lines_, line_count_, ticks}; }

 private:
  static constexpr int kMemoryPageBytes = 4096;

  // oracle[decode-paging]: triton_turboquant_decode.py:137-152
  HWY_NOINLINE void LocateNext(int begin) {
    Tile& tile = tiles_[next_];
    const int count = std::clamp(end_ - begin, 0, kTileTokens);
    tile.first_position = begin;
    tile.count = count;
    line_count_ = 0;
    memory_page_count_ = 0;
    if (count == 0) return;

    const Stream& keys = source_.keys;
    const Stream& values = source_.values;
    const int32_t* page = source_.pages + (begin - source_.first_position) / source_.page_size;
    int offset = (begin - source_.first_position) % source_.page_size;
    for (int i = 0; i < count; ++page, offset = 0) {
      const int run = std::min(count - i, source_.page_size - offset);
      const uint8_t* key = keys.data + *page * keys.page_stride + offset * keys.token_stride;
      const uint8_t* value =
          values.data + *page * values.page_stride + offset * values.token_stride;
      WriteAddresses(key, keys.token_stride, run, &tile.keys[i]);
      WriteAddresses(value, values.token_stride, run, &tile.values[i]);
      ListRun(key, keys.token_stride, run, keys.bytes + (source_.interleaved ? values.bytes : 0));
      if (!source_.interleaved) ListRun(value, values.token_stride, run, values.bytes);
      i += run;
    }
    std::fill_n(&tile.keys[count], kTileTokens + kSpareTokens - count, tile.keys[count - 1]);
    std::fill_n(&tile.values[count], kTileTokens + kSpareTokens - count, tile.values[count - 1]);
    std::fill_n(lines_ + line_count_, Prefetcher::kLinesPerTick, lines_[line_count_ - 1]);
    // A prefetch waits for its address to be translated. Side by side, the page walks overlap.
    for (int i = 0; i < memory_page_count_; ++i) hwy::Prefetch(memory_pages_[i]);
  }

  // Lists the cache lines of consecutive vectors.
  HWY_INLINE void ListRun(const uint8_t* first, int64_t stride, int count, int bytes) {
    const bool is_dense = 0 < stride && stride < bytes + kCacheLineBytes;
    if (is_dense) return ListLines(first, (count - 1) * static_cast<int>(stride) + bytes);
    for (int i = 0; i < count; ++i) ListLines(first + i * stride, bytes);
  }

  HWY_INLINE void ListLines(const uint8_t* first, int bytes) {
    const auto skipped = static_cast<int>(reinterpret_cast<uintptr_t>(first) % kCacheLineBytes);
    const int count = CeilDiv(skipped + bytes, kCacheLineBytes);
    WriteAddresses(first, kCacheLineBytes, count, lines_ + line_count_);
    line_count_ += count;
    for (int offset = 0; offset < bytes; offset += kMemoryPageBytes) NoteMemoryPage(first + offset);
    NoteMemoryPage(first + bytes - 1);
  }

  HWY_INLINE void NoteMemoryPage(const uint8_t* address) {
    const uintptr_t page = reinterpret_cast<uintptr_t>(address) / kMemoryPageBytes;
    memory_pages_[memory_page_count_] = address;
    memory_page_count_ += page == last_memory_page_ ? 0 : 1;
    last_memory_page_ = page;
  }

  const Source& source_;
  int end_;
  const uint8_t** lines_;  // Of the next tile.
  int line_count_ = 0;
  // An address in each page of memory that the next tile lies in. A vector lies in two at most.
  std::array<const uint8_t*, 4 * kTileTokens + 1> memory_pages_;
  int memory_page_count_ = 0;
  uintptr_t last_memory_page_ = 0;
  std::array<Tile, 2> tiles_;
  int next_ = 0;
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_TILE_INL_H_
