// What the prefill kernel is told. Producer warps decode strips of tokens into stages of f16 keys
// and values, and consumer warps attend to those, 16 columns each. With wgmma the producers of one
// block could not keep up, so two blocks take a range together: one decodes the keys and the other
// the values, for both.
#ifndef SRC_CUDA_PREFILL_PARAMS_H_
#define SRC_CUDA_PREFILL_PARAMS_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "src/cuda/codecs/reader_shape.h"
#include "src/cuda/runtime/kernel.h"
#include "src/cuda/softmax/params.h"

namespace kvfold::cuda {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kMaxProducerWarps = 3 * kWarpgroupWarps;
inline constexpr int kConsumerColumns = 16;
inline constexpr int kMaxPrefillStages = 4;
inline constexpr int kPackedStrips = 2;  // In each producer's ring.

// f16 matrices are kept in blocks of 8 rows by 8 elements, an octet, which wgmma and ldmatrix both
// read without a bank conflict.
inline constexpr int kOctetStride = 128;

struct PrefillShape {
  int dim;          // The largest head size.
  bool warpgroups;  // wgmma, which only sm_90a has, or else mma.sync.

  constexpr int Blocks() const { return warpgroups ? 2 : 1; }

  // A warpgroup's producers for one side, which take strips in turn. A lane expands one part of one
  // row.
  constexpr int Crew() const { return Blocks() * kWarpgroupWarps / 2; }
  constexpr int LaneDim() const { return std::max(dim / 4, 64); }
  constexpr int RowLanes() const { return dim / LaneDim(); }
  constexpr int StripRows() const { return 32 / RowLanes(); }
  constexpr int SpanRows() const { return std::min(StripRows(), kTileTokens); }
  constexpr int StageKeys() const { return std::min(Crew() * 2048 / dim, 64); }
  constexpr int StageStrips() const { return StageKeys() / StripRows(); }

  // A consumer has registers for this much of its columns' sums. So many take the same columns.
  constexpr int SumDim() const { return std::min(dim, 256); }
  constexpr int Shares() const { return dim / SumDim(); }
  constexpr int MaxConsumerWarps() const {
    return dim > 128 ? (warpgroups ? 8 : 4) : (warpgroups ? 12 : 8);
  }
  constexpr int ConsumerStep() const { return Shares() * kWarpgroupWarps; }
  constexpr int ItemColumns(int consumer_warps) const {
    return Blocks() * consumer_warps / Shares() * kConsumerColumns;
  }
  constexpr int Warps() const { return MaxConsumerWarps() + kWarpgroupWarps; }

  // A stage holds f16 keys, f16 values, and for each the f32 exponent byte of its range factor. A
  // strip has room for enough of those to make a bulk copy.
  constexpr int MatrixBytes() const { return StageKeys() * dim * 2; }
  constexpr int StripExponents() const { return std::max(StripRows(), 16); }
  constexpr int StageBytes() const { return 2 * MatrixBytes() + kOctetStride; }
};

// How a wgmma block shares out its registers, per thread.
constexpr int ProducerRegisters(int dim) { return dim > 256 ? 152 : dim > 128 ? 88 : 80; }
constexpr int ConsumerRegisters(int dim) { return dim > 256 ? 176 : dim > 128 ? 208 : 144; }

inline constexpr auto kPrefillShapes = std::to_array<PrefillShape>(
    {{64, true}, {128, true}, {256, true}, {512, true}, {64, false}, {128, false}, {256, false}});

// The block's barriers and its notes of the schedule.
inline constexpr int kPrefillControlBytes = 640;

// The keys or the values, as producers copy them.
struct PackedSide {
  const uint8_t* data;
  uint64_t page_stride;
  uint64_t head_stride;
  uint64_t token_stride;
  // A span is the rows that are copied as one run: one, or with the copy engine SpanRows().
  uint32_t span_mask;  // Their number less 1.
  int bytes;           // Of a span.
  // Whether spans are single rows of whole aligned pieces, evenly and closely spaced within a tile.
  bool in_lines;
  // Whole 16-byte pieces of a row from here on would reach past the cache.
  const uint8_t* last_rows;
  // In shared memory:
  int pitch;
  int strip_bytes;
  int rings_offset;
};

struct PrefillParams : AttendParams {
  // In each block.
  int consumer_warps;
  int producer_warps;
  int stages;
  int period;  // A producer has a strip in one of so many stages, at most `stages`.
  // In stages: what it takes to read an item's queries and write its output, and the least that
  // is worth a segment.
  int item_cost;
  int least_stages;
  std::array<PackedSide, 2> packed;
  // Whether the tail is of 16-bit rows that fill whole 16-byte pieces.
  bool tail_aligned;
  bool out_aligned;  // The same of the output.

  // Shared memory holds the pair tables, the producers' rings, and then these.
  int stages_offset;
  int queries_offset;
  int control_offset;
  int terms_offset;     // Each column's factor and shift, as f32.
  int balances_offset;  // Those of two segments.
};

// `shape` is an index into kPrefillShapes.
Kernel<PrefillParams> GetPrefillKernel(int shape);

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_PARAMS_H_
