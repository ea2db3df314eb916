// The balance of a head of the usual size, whose keys a whole warp encodes. Each lane reads and
// checks only four of its elements.
#ifndef SRC_CUDA_STORE_WARP_BALANCE_CUH_
#define SRC_CUDA_STORE_WARP_BALANCE_CUH_

#include <cstdint>

#include "src/cuda/device/balance.cuh"
#include "src/cuda/store/params.h"

namespace kvfold::cuda {

class WarpBalance {
 public:
  WarpBalance() = default;

  // Nothing waits for the loads until Map.
  explicit KVFOLD_DEVICE WarpBalance(Balance balance)
      : offsets_(reinterpret_cast<const float4*>(balance.offsets)[Lane()]),
        gains_(reinterpret_cast<const float4*>(balance.gains)[Lane()]) {}

  // As MapWithBalance, for groups of lanes that each hold a key. The tables pass through `scratch`.
  template <int kCount, typename Change>
  KVFOLD_DEVICE bool Map(uint32_t scratch, float (&x)[kCount], Change change) const {
    static_assert(kUsualStoreDim == 4 * kLanes);
    constexpr int kQuads = kCount / 4;
    constexpr int kGroupLanes = kLanes / kQuads;
    // A group's lanes find their quads side by side.
    const auto quad = [&](int table, int member, int i) -> float4& {
      return Shared<float4>(scratch + 16 * (table * kLanes + i * kGroupLanes + member));
    };
    quad(0, Lane() / kQuads, Lane() % kQuads) = offsets_;
    quad(1, Lane() / kQuads, Lane() % kQuads) = gains_;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 offsets = quad(0, Lane() % kGroupLanes, i);
      const float4 gains = quad(1, Lane() % kGroupLanes, i);
      x[4 * i] = change(x[4 * i], offsets.x, gains.x);
      x[4 * i + 1] = change(x[4 * i + 1], offsets.y, gains.y);
      x[4 * i + 2] = change(x[4 * i + 2], offsets.z, gains.z);
      x[4 * i + 3] = change(x[4 * i + 3], offsets.w, gains.w);
    }
    return !Any(AnyOf(!IsValidBalance(offsets_.x, gains_.x), !IsValidBalance(offsets_.y, gains_.y),
                      !IsValidBalance(offsets_.z, gains_.z),
                      !IsValidBalance(offsets_.w, gains_.w)));
  }

 private:
  float4 offsets_ = {};
  float4 gains_ = {};
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_STORE_WARP_BALANCE_CUH_
