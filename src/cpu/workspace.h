// How attend divides its workspace. Sizes depend on shapes and threads, never on lengths.
#ifndef SRC_CPU_WORKSPACE_H_
#define SRC_CPU_WORKSPACE_H_

#include <cstddef>
#include <cstdint>

#include "src/core/calls.h"
#include "src/cpu/sizes.h"

namespace kvfold::cpu {

// A softmax's denominator, sum * exp(peak). The sum is 0 until a key is seen.
struct Mass {
  float peak = 0;
  float sum = 0;
};

// The result of a block of rows over some of their keys.
struct PartialBlock {
  Mass* masses;  // [rows]
  float* means;  // [rows][columns]
  // In the first part of a block that is split: how many parts are done.
  int* finished_parts;
};

struct RowState {
  float logit_scale;  // Turns the row's scores into logits.
  float logit_shift;  // Added to them, for the offset that balanced keys lack.
  float slope;
  int position;
  float peak;          // The largest logit so far.
  float weight_unit;   // Of the row's integer weights.
  int32_t middle_sum;  // What they make of a tile of minmax's middle code.
};

// One worker's memory. Arrays start on cache lines.
struct Scratch {
  int columns;               // Covers a vector in any basis, and is a multiple of kChunkDim.
  RowState* rows;            // [rows]
  float* queries;            // [rows][kQueryStride]
  int16_t* integer_queries;  // [rows][kQueryStride]
  float* scores;             // [rows][kTileTokens]; the softmax turns them into weights.
  int16_t* integer_weights;  // [rows][kTileTokens]
  float* sums;               // [rows][SumsStride()]
  int16_t* key_words;        // Transposed.
  int16_t* ring;             // For an Fp8Reader.
  float* panel;              // Decoded keys or values.
  uint8_t* nibbles;          // For a CodeLocator.
  const uint8_t** lines;     // For a TileWalker.
  PartialBlock result;

  // A row of `sums` has the weighted values, then a vector each of weights and weighted offsets.
  int SumsStride() const { return columns + 2 * kMaxLanes; }
};

// Where a sequence's tasks and partial blocks start.
struct SequenceStart {
  int64_t task;
  int partial;
};

class Workspace {
 public:
  // For at most this many threads. `memory` may be null, if only sizes are wanted.
  Workspace(const AttendCall& call, int threads, std::byte* memory);

  int64_t bytes() const;
  int threads() const { return threads_; }
  int partial_blocks() const { return partial_blocks_; }

  SequenceStart* sequence_starts() const;  // [batch + 1]
  Scratch ScratchOf(int worker) const;
  PartialBlock PartialAt(int index) const;

 private:
  class Carver;

  Scratch CarveScratch(Carver& carver) const;
  PartialBlock CarvePartial(Carver& carver) const;

  std::byte* base_;
  int rows_;
  int columns_;
  int64_t table_bytes_;
  int64_t scratch_bytes_;
  int64_t partial_bytes_;
  int threads_;
  int partial_blocks_;
};

}  // namespace kvfold::cpu

#endif  // SRC_CPU_WORKSPACE_H_
