// The units in which the CPU kernels work. They are the same on every Highway target.
#ifndef SRC_CPU_SIZES_H_
#define SRC_CPU_SIZES_H_

#include "kvfold/limits.h"
#include "src/core/arithmetic.h"

namespace kvfold::cpu {

inline constexpr int kCacheLineBytes = 64;
inline constexpr int kMaxLanes = 16;  // Of f32, in the widest vector.

// Vectors are read this many elements at a time.
inline constexpr int kChunkDim = 32;
inline constexpr int kMaxChunks = kMaxHeadDim / kChunkDim;

// The softmax advances by this many keys.
inline constexpr int kTileTokens = 64;

// Multiplications take this many steps between requests for the next tile's memory.
inline constexpr int kStepsPerTick = 4;

// The most rows, each one query of one head, that share a pass over the keys.
inline constexpr int kBlockRows = 128;

// A constant, so that kernels reach every row from one pointer. It is an odd number of chunks, so
// that rows fall in different cache sets.
inline constexpr int kQueryStride = kMaxHeadDim + kChunkDim;

}  // namespace kvfold::cpu

#endif  // SRC_CPU_SIZES_H_
