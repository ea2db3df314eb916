// What the store and load kernels are told.
#ifndef SRC_CUDA_STORE_PARAMS_H_
#define SRC_CUDA_STORE_PARAMS_H_

#include <cmath>
#include <cstdint>

#include "kvfold/health.h"
#include "kvfold/tensor.h"
#include "src/core/arithmetic.h"
#include "src/core/calls.h"
#include "src/cuda/device/divider.h"
#include "src/cuda/runtime/kernel.h"

namespace kvfold::cuda {

inline constexpr int kStoreWarps = 4;
inline constexpr int kStoreThreads = 32 * kStoreWarps;
// A group of lanes encodes one slot, this many elements to a lane.
inline constexpr int kStoreLaneDim = 16;

// Cuts a codebook's range into 32 even cells, one per lane, none with two thresholds. A code is
// then the thresholds below its cell, plus one comparison.
struct CellGrid {
  float gain;
  uint32_t cells_with_threshold;
};

// The cell of y, in the low five bits. It never falls as y rises, and is the same on host and
// device.
KVFOLD_HOST_DEVICE uint32_t CellOf(float y, float gain) {
#ifdef __CUDA_ARCH__
  const float fraction = __saturatef(fmaf(y, gain, 0.5F));
#else
  const float fraction = std::fmin(std::fmax(std::fma(y, gain, 0.5F), 0.0F), 1.0F);
#endif
  return BitCast<uint32_t>(fmaf(fraction, 31.0F, 0x1p23F));
}

struct StoreParams {
  StoreCall call;
  Health* health;
  int group_shift;  // A group has 2^group_shift lanes.
  // 2^bundle_shift neighbouring groups take one head of as many tokens, and so share its balance.
  int bundle_shift;
  bool aligned;  // Whether every input row, and the balance, lies at a multiple of 16.
  Divider by_kv_heads;
  Divider by_page_size;
  CellGrid key_cells;
  CellGrid value_cells;

  int Groups() const { return RoundUp(call.slots.count, 1 << bundle_shift) * call.cache.kv_heads; }
};

StoreParams PlanStore(const StoreCall& call, Health* health);
Kernel<StoreParams> GetStoreKernel(const StoreParams& params);

inline constexpr int kLoadWarps = 4;  // Each decodes one slot.

struct LoadParams {
  LoadCall call;
  Health* health;
};

Kernel<LoadParams> GetLoadKernel();

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_STORE_PARAMS_H_
