// Calls as the back ends receive them: plain data whose shapes have been checked. The contents of
// index and scale tensors have been checked for the CPU, but not for the GPU.
#ifndef SRC_CORE_CALLS_H_
#define SRC_CORE_CALLS_H_

#include <cstddef>
#include <cstdint>

#include "kvfold/health.h"
#include "kvfold/limits.h"
#include "src/core/rows.h"
#include "src/format/floats.h"
#include "src/format/layout.h"

namespace kvfold {

// The keys or the values of a cache.
struct Side {
  uint8_t* data;
  int64_t page_stride;
  int64_t head_stride;
  int64_t token_stride;
  const float* scales;  // Null means 1.
  int64_t scale_stride;
  Layout layout;
  int codec;  // Its row of kCodecTable.

  constexpr uint8_t* Vector(int64_t page, int head, int64_t token) const {
    return data + page * page_stride + head * head_stride + token * token_stride;
  }
  // Whether every vector lies at a multiple of this power of two.
  bool IsAlignedTo(int bytes) const {
    return (reinterpret_cast<uintptr_t>(data) | page_stride | head_stride | token_stride) % bytes ==
           0;
  }
  // oracle[fp8-scales]: cache_kernels.cu:381-386
  constexpr float Scale(int head) const {
    return scales == nullptr ? 1.0F : scales[head * scale_stride];
  }
};

constexpr bool IsValidScale(float scale) { return scale > 0 && scale <= kF32Max; }

constexpr bool IsValidOffset(float offset) { return -kF32Max <= offset && offset <= kF32Max; }

// A cache holds (key - offset) * gain. Both are [kv_heads][head_dim], or null.
struct Balance {
  const float* offsets;
  const float* gains;

  constexpr bool IsPresent() const { return gains != nullptr; }
};

struct Cache {
  Side key;
  Side value;
  Balance balance;
  int num_pages;
  int kv_heads;
  int page_size;
  int head_dim;
  int slot_bytes;  // 0 unless each value directly follows its key.

  constexpr int64_t NumSlots() const { return int64_t{num_pages} * page_size; }
  // Only if there is a balance.
  constexpr Balance BalanceOf(int head) const {
    return {balance.offsets + head * head_dim, balance.gains + head * head_dim};
  }
};

struct Slots {
  const void* data;
  bool is_64_bit;
  int count;

  constexpr int64_t operator[](int64_t token) const {
    return is_64_bit ? static_cast<const int64_t*>(data)[token]
                     : static_cast<const int32_t*>(data)[token];
  }
};

// What a call uses of its Context.
struct Execution {
  int device;
  void* stream;
  std::byte* workspace;
  Health* health;  // May be null.
  int threads;
  bool portable;
};

struct StoreCall {
  Cache cache;
  ConstRows keys;
  ConstRows values;  // The same dtype as keys.
  Slots slots;
};

struct LoadCall {
  Cache cache;
  Slots slots;
  Rows keys;
  Rows values;
};

// A sequence's rows in a tensor of tokens.
struct RowRange {
  int begin;
  int end;

  constexpr int size() const { return end - begin; }
  constexpr bool IsWithin(int rows) const { return 0 <= begin && begin <= end && end <= rows; }
};

// Null `starts` means one row per sequence.
constexpr RowRange RowsOf(const int32_t* starts, int sequence) {
  return starts == nullptr ? RowRange{sequence, sequence + 1}
                           : RowRange{starts[sequence], starts[sequence + 1]};
}

// A window so wide that it hides nothing, and that is safe to add to any position.
inline constexpr int kNoWindow = 2 * kMaxSequenceLength;

// Keys [begin, end) of a sequence.
struct KeyRange {
  int begin;
  int end;
};

struct AttendCall {
  Cache cache;
  ConstRows queries;
  Rows out;
  Rows lse;  // May be absent.
  const int32_t* page_table;
  int64_t page_table_stride;
  const int32_t* seq_lens;
  const int32_t* query_starts;  // For RowsOf.
  int batch;
  int tokens;
  int query_heads;
  int capacity;  // The most cached tokens that a row of the page table can hold.

  ConstRows tail_keys;  // May be absent.
  ConstRows tail_values;
  const int32_t* tail_starts;  // For RowsOf.
  int tail_starts_step;        // 2 if each sequence has a begin and an end of its own, or else 1.
  int tail_tokens;

  float scale;
  float softcap;  // 0 means none.
  int window;
  bool causal;
  const float* sinks;  // May be null.
  const float* alibi;  // May be null.

  constexpr int GroupSize() const { return query_heads / cache.kv_heads; }
  constexpr RowRange QueriesOf(int sequence) const { return RowsOf(query_starts, sequence); }
  constexpr RowRange TailOf(int sequence) const {
    return tail_keys.data == nullptr ? RowRange{0, 0}
                                     : RowsOf(tail_starts, sequence * tail_starts_step);
  }

  // Whether a sequence of this length, whose tail has that many tokens, can be attended to. The
  // tail may be longer than the sequence, whose tokens are then its last rows.
  constexpr bool IsValidLength(int length, int tail) const {
    return 0 <= length && length <= kMaxSequenceLength && length - tail <= capacity;
  }

  // The keys that any query at positions [first, last] sees. Empty if end <= begin.
  constexpr KeyRange VisibleKeys(int first, int last, int length) const {
    const int begin = first - window + 1;
    const int end = causal ? last + 1 : last + window;
    return {begin > 0 ? begin : 0, end < length ? end : length};
  }
};

struct MergeCall {
  ConstRows a;
  ConstRows a_lse;
  ConstRows b;
  ConstRows b_lse;
  Rows out;
  Rows lse;  // May be absent.
  int tokens;
  int heads;
  int head_dim;
};

}  // namespace kvfold

#endif  // SRC_CORE_CALLS_H_
