// Work that the lanes of a warp share. Every lane must make each call.
#ifndef SRC_CUDA_DEVICE_WARP_CUH_
#define SRC_CUDA_DEVICE_WARP_CUH_

#include <cstdint>
#include <type_traits>
#include <utility>

#include "src/cuda/device/math.cuh"

namespace kvfold::cuda {

inline constexpr int kLanes = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

KVFOLD_DEVICE int Lane() { return static_cast<int>(threadIdx.x % kLanes); }

// Lane, for rare code inside a loop: what is made from it cannot be hoisted and fill the registers.
KVFOLD_DEVICE int FreshLane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Tells the compiler that x is the same in every lane. That also stops it from computing x again
// inside a loop to save a register.
template <typename T>
KVFOLD_DEVICE T Uniform(T x) {
  return __shfl_sync(kAllLanes, x, 0);
}

KVFOLD_DEVICE int Warp() { return Uniform(static_cast<int>(threadIdx.x / kLanes)); }

KVFOLD_DEVICE bool Any(bool condition) { return __any_sync(kAllLanes, condition ? 1 : 0) != 0; }

// Any among this lane's group of `lanes` neighbours, a power of two.
KVFOLD_DEVICE bool AnyInGroup(bool condition, int lanes) {
  return __ballot_sync(kAllLanes, condition ? 1 : 0) >> (Lane() & -lanes) << (kLanes - lanes) != 0;
}

// a || b || ..., without the branches.
template <typename... Bools>
KVFOLD_DEVICE bool AnyOf(Bools... conditions) {
  return (static_cast<int>(conditions) | ...) != 0;
}

// The g and t of a lane in an MMA.
KVFOLD_DEVICE int LaneRow() { return Lane() / 4; }
KVFOLD_DEVICE int LaneInRow() { return Lane() % 4; }

// Combines x over the lanes that differ only in the bits from `first` up to, but without, `end`.
template <typename T, typename Combine>
KVFOLD_DEVICE T Reduce(T x, int first, int end, Combine combine) {
  for (int bit = first; bit < end; bit *= 2) x = combine(x, __shfl_xor_sync(kAllLanes, x, bit));
  return x;
}

KVFOLD_DEVICE float Sum(float x, int first, int end) {
  return Reduce(x, first, end, [](float a, float b) { return a + b; });
}

KVFOLD_DEVICE float Max(float x, int first, int end) {
  return Reduce(x, first, end, [](float a, float b) { return fmaxf(a, b); });
}

// Each lane has the cost of one of 32 consecutive things, the first of which has that index and
// start. Moves both past those that end at or before `position`, and tells whether all of them did.
template <typename Cost>
KVFOLD_DEVICE bool SkipFinished(Cost cost, Cost position, Cost& start, int& index) {
  for (int step = 1; step < kLanes; step *= 2) {
    const Cost earlier = __shfl_up_sync(kAllLanes, cost, step);
    if (Lane() >= step) cost += earlier;
  }
  const int finished = __popc(__ballot_sync(kAllLanes, start + cost <= position));
  if (finished > 0) start += __shfl_sync(kAllLanes, cost, finished - 1);
  index += finished;
  return finished == kLanes;
}

// Calls body(i) for each i below kCount, with an i that is a constant expression.
template <int kCount, typename Body>
KVFOLD_DEVICE void Unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(std::integral_constant<int, kIndex>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_WARP_CUH_
