// What the prefill kernel is told. Producer warps decode tiles into stages of f16 keys and values,
// and consumer warps attend to those, 16 columns each. With wgmma the producers of one block could
// not keep up, so two blocks take a range together: one decodes the keys and the other the values,
// for both.
#ifndef SRC_CUDA_PREFILL_PARAMS_H_
#define SRC_CUDA_PREFILL_PARAMS_H_

#include <array>
#include <cstdint>

#include "src/cuda/codecs/reader_shape.h"
#include "src/cuda/runtime/kernel.h"
#include "src/cuda/softmax/params.h"

namespace kvfold::cuda {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kProducerWarps = kWarpgroupWarps;
inline constexpr int kConsumerColumns = 16;
inline constexpr int kMaxPrefillStages = 4;
inline constexpr int kMaxPackedStages = 2;

struct PrefillShape {
  int dim;          // The largest head size.
  bool warpgroups;  // wgmma, which only sm_90a has, or else mma.sync.

  constexpr int Blocks() const { return warpgroups ? 2 : 1; }
  constexpr int StageKeys() const { return warpgroups && dim <= 128 ? 64 : 32; }
  constexpr int MaxConsumerWarps() const {
    return dim > 128 ? (warpgroups ? 8 : 4) : (warpgroups ? 12 : 8);
  }

  // A stage holds f16 keys, f16 values, and for each the f32 exponent byte of its range factor.
  constexpr int MatrixBytes() const { return StageKeys() * dim * 2; }
  constexpr int StageBytes() const { return 2 * MatrixBytes() + 128; }
};

// How a wgmma block shares out its registers, per thread.
constexpr int ProducerRegisters(int dim) { return dim > 128 ? 104 : 80; }
constexpr int ConsumerRegisters(int dim) { return dim > 128 ? 200 : 144; }

inline constexpr auto kPrefillShapes = std::to_array<PrefillShape>(
    {{64, true}, {128, true}, {256, true}, {64, false}, {128, false}, {256, false}});

// The block's barriers and its notes of the schedule.
inline constexpr int kPrefillControlBytes = 384;

// The keys or the values, as producers copy them.
struct PackedSide {
  const uint8_t* data;
  uint64_t page_stride;
  uint64_t head_stride;
  uint64_t token_stride;
  const uint8_t*
      last_rows;  // Whole 16-byte pieces of a row from here on would reach past the cache.
  int bytes;
  int pitch;  // In a packed stage.
};

struct PrefillParams : AttendParams {
  int consumer_warps;  // In each block.
  int stages;
  int packed_stages;  // In each producer's ring.
  int packed_bytes;   // Of one of them.
  std::array<PackedSide, 2> packed;
  // Whether the tail is of 16-bit rows that fill whole 16-byte pieces.
  bool tail_aligned;
  bool out_aligned;  // The same of the output.

  // Shared memory holds the pair tables, and then these.
  int stages_offset;
  int queries_offset;
  int rings_offset;
  int control_offset;
  int shifts_offset;    // An f32 for each column.
  int balances_offset;  // Those of two segments.
};

// `shape` is an index into kPrefillShapes.
Kernel<PrefillParams> GetPrefillKernel(int shape);

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_PARAMS_H_
