// What the store and load kernels are told.
#ifndef SRC_CUDA_STORE_PARAMS_H_
#define SRC_CUDA_STORE_PARAMS_H_

#include <array>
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

// These have kernels of their own, for aligned 16-bit rows of the usual head size: without the
// other encoders, a kernel fits the instruction cache.
struct UsualStore {
  Family key;
  Family value;
};

inline constexpr int kUsualStoreDim = 128;
inline constexpr auto kUsualStores =
    std::to_array<UsualStore>({{Family::kE4m3, Family::kMinmax},
                               {Family::kMse, Family::kMinmax},
                               {Family::kTurbo, Family::kTurbo},
                               {Family::kBlockInt, Family::kBlockInt}});
inline constexpr int kAnyStore = -1;

// Cuts a codebook's range into even cells, so that cell i, from 1 on, holds the threshold between
// codes i - 1 and i. A code then takes one comparison.
struct CellGrid {
  float gain;
  float last_cell_less_1;  // In steps of the smallest f32, whose multiples have an integer's bits.

  // It never falls as y rises, and is the same on host and device.
  KVFOLD_HOST_DEVICE int CellOf(float y) const {
#ifdef __CUDA_ARCH__
    const float fraction = __saturatef(fmaf(y, gain, 0.5F));
#else
    const float fraction = std::fmin(std::fmax(std::fma(y, gain, 0.5F), 0.0F), 1.0F);
#endif
    return BitCast<int>(fmaf(fraction, last_cell_less_1, 0x1p-149F));
  }
};

struct StoreParams {
  StoreCall call;
  Health* health;
  int usual;        // An index into kUsualStores, or kAnyStore.
  int group_shift;  // A group has 2^group_shift lanes.
  // 2^bundle_shift neighbouring groups take one head of as many tokens, and so share its balance.
  // In a usual kernel they are a warp.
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
