// The ring of decoded stages between a block's producers and its consumers.
#ifndef SRC_CUDA_PREFILL_STAGES_CUH_
#define SRC_CUDA_PREFILL_STAGES_CUH_

#include <cstdint>

#include "src/cuda/device/async.cuh"
#include "src/cuda/device/cluster.cuh"
#include "src/cuda/device/warp.cuh"
#include "src/cuda/prefill/params.h"

namespace kvfold::cuda {

// f16 matrices are kept in blocks of 8 rows by 8 elements, an octet, which wgmma and ldmatrix both
// read without a bank conflict.
inline constexpr int kOctetStride = 128;

template <int kDim>
constexpr int RowOffset(int row) {
  return (row >> 3) * kDim * 16 + (row & 7) * 16;
}

// Of this block among those that share its range.
template <PrefillShape kShape>
KVFOLD_DEVICE int RankOf() {
  return static_cast<int>(blockIdx.x % kShape.Blocks());
}

template <PrefillShape kShape>
KVFOLD_DEVICE int RangeOf() {
  return static_cast<int>(blockIdx.x / kShape.Blocks());
}

// One warp's view of the ring.
template <PrefillShape kShape>
class StageRing {
 public:
  static constexpr int kTiles = kShape.StageKeys() / kTileTokens;
  static constexpr int kBarrierBytes = 2 * kMaxPrefillStages * Barrier::kBytes;

  KVFOLD_DEVICE StageRing(const PrefillParams& params, uint32_t shared)
      : params_(params), shared_(shared) {}

  KVFOLD_DEVICE void InitBarriers() {
    for (int i = 0; i < params_.stages; ++i, Advance()) {
      Full().Init(kArrivals * kTiles);
      Empty().Init(kArrivals * params_.consumer_warps);
    }
  }

  // Side 0 is the keys, and side 1 the values.
  KVFOLD_DEVICE uint32_t Matrix(int side) const { return Address() + side * kShape.MatrixBytes(); }
  KVFOLD_DEVICE uint32_t Exponents(int side) const { return Matrix(2) + side * kShape.StageKeys(); }

  KVFOLD_DEVICE void AwaitFull() const { Full().Wait(parity_); }
  // In the first round this waits for the phase before the first, which counts as complete.
  KVFOLD_DEVICE void AwaitEmpty() const { Empty().Wait(parity_ ^ 1); }

  // A producer has written its sides of a tile.
  KVFOLD_DEVICE void Publish(int tile) const {
    if constexpr (kShape.warpgroups) FenceAsync();
    Full().Arrive();
    if constexpr (kShape.Blocks() > 1) {
      __syncwarp();
      if (Lane() != 0) return;
      constexpr int kTileBytes = kShape.MatrixBytes() / kTiles;
      const int side = RankOf<kShape>();
      ArriveInBlockExpecting(Full(), 1 - side, kTileBytes + kTileTokens);
      CopyToBlock(Matrix(side) + tile * kTileBytes, kTileBytes, Full(), 1 - side);
      CopyToBlock(Exponents(side) + tile * kTileTokens, kTileTokens, Full(), 1 - side);
    }
  }

  // A consumer is done with the stage.
  KVFOLD_DEVICE void Release() const {
    Empty().Arrive();
    if constexpr (kShape.Blocks() > 1) {
      __syncwarp();
      if (Lane() == 0) ArriveInBlock(Empty(), 1 - RankOf<kShape>());
    }
  }

  KVFOLD_DEVICE void Advance() {
    if (++stage_ == params_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  // For each warp: every lane here, which racecheck can follow, and one of the other block.
  static constexpr int kArrivals = kLanes + kShape.Blocks() - 1;

  KVFOLD_DEVICE uint32_t Address() const {
    return shared_ + params_.stages_offset + stage_ * kShape.StageBytes();
  }
  KVFOLD_DEVICE Barrier Full() const {
    return {shared_ + params_.control_offset + 2 * stage_ * Barrier::kBytes};
  }
  KVFOLD_DEVICE Barrier Empty() const { return {Full().address + Barrier::kBytes}; }

  const PrefillParams& params_;
  uint32_t shared_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_STAGES_CUH_
