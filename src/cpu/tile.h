// Finds the vectors of consecutive tokens, and fetches them ahead of their use.
#ifndef SRC_CPU_TILE_H_
#define SRC_CPU_TILE_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "hwy/cache_control.h"
#include "src/cpu/sizes.h"

namespace kvfold::cpu {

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
};

using TileVectors = std::array<const uint8_t*, kTileTokens>;

// Entries after `count` repeat the last token, so that kernels may read whole vectors of tokens.
struct Tile {
  int first_position;
  int count;
  TileVectors keys;
  TileVectors values;
};

// The tile from `begin`, with no token at or after `end`.
// oracle[decode-paging]: triton_turboquant_decode.py:137-152
inline void Locate(const Source& source, int begin, int end, Tile& tile) {
  const int count = std::clamp(end - begin, 0, kTileTokens);
  tile.first_position = begin;
  tile.count = count;
  if (count == 0) return;
  const int32_t* page = source.pages + (begin - source.first_position) / source.page_size;
  int offset = (begin - source.first_position) % source.page_size;
  const Stream keys = source.keys;
  const Stream values = source.values;
  for (int i = 0; i < count; ++page, offset = 0) {
    int64_t key = *page * keys.page_stride + offset * keys.token_stride;
    int64_t value = *page * values.page_stride + offset * values.token_stride;
    for (const int stop = i + std::min(count - i, source.page_size - offset); i < stop; ++i) {
      tile.keys[i] = keys.data + key;
      tile.values[i] = values.data + value;
      key += keys.token_stride;
      value += values.token_stride;
    }
  }
  std::fill(tile.keys.begin() + count, tile.keys.end(), tile.keys[count - 1]);
  std::fill(tile.values.begin() + count, tile.values.end(), tile.values[count - 1]);
}

// Fetches the next tile a few tokens at a time, since a burst would stall the arithmetic.
class Prefetcher {
 public:
  Prefetcher(const Source& source, const Tile& tile) : source_(source), tile_(tile) {}

  void Advance(int tokens) {
    const int end = std::min(next_ + tokens, tile_.count);
    if (source_.interleaved) {
      Fetch(tile_.keys, source_.keys.bytes + source_.values.bytes, end);
    } else {
      Fetch(tile_.keys, source_.keys.bytes, end);
      Fetch(tile_.values, source_.values.bytes, end);
    }
    next_ = end;
  }

 private:
  void Fetch(const TileVectors& vectors, int bytes, int end) const {
    for (int i = next_; i < end; ++i) {
      for (int offset = 0; offset < bytes; offset += kCacheLineBytes) {
        hwy::Prefetch(vectors[i] + offset);
      }
      hwy::Prefetch(vectors[i] + bytes - 1);
    }
  }

  const Source& source_;
  const Tile& tile_;
  int next_ = 0;
};

}  // namespace kvfold::cpu

#endif  // SRC_CPU_TILE_H_
