// Reads a key balance, which nobody has checked yet.
#ifndef SRC_CUDA_DEVICE_BALANCE_CUH_
#define SRC_CUDA_DEVICE_BALANCE_CUH_

#include <cstddef>
#include <cstdint>

#include "src/core/calls.h"
#include "src/cuda/device/row_part.cuh"
#include "src/cuda/device/shared_memory.cuh"
#include "src/cuda/device/warp.cuh"

namespace kvfold::cuda {

KVFOLD_DEVICE bool IsValidBalance(float offset, float gain) {
  return !AnyOf(!IsValidScale(gain), !(fabsf(offset) <= kF32Max));
}

// Replaces each of this lane's elements, from `first` on, by change(element, offset, gain). Past
// the head's end those are 0 and 1. Gives whether all were valid. `usual` promises aligned tables,
// and elements within the head.
template <int kCount, typename Change>
KVFOLD_DEVICE bool MapWithBalance(Balance balance, int first, int head_dim, bool usual,
                                  float (&x)[kCount], Change change) {
  bool valid = true;
#pragma unroll
  for (int done = 0; done < kCount; done += 4) {
    const int dim = first + done;
    const int end = usual ? dim + 4 : head_dim;
    const auto load = [&](const float* table) {
      return RowPart<4, 4>(reinterpret_cast<const std::byte*>(table), DType::kF32, dim, end,
                           usual || BitCast<uint64_t>(table) % 16 == 0);
    };
    const auto loaded_offsets = load(balance.offsets);
    const auto loaded_gains = load(balance.gains);
    float offsets[4];
    float gains[4];
    loaded_offsets.Convert(DType::kF32, offsets);
    loaded_gains.Convert(DType::kF32, gains);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float gain = dim + i < end ? gains[i] : 1.0F;
      valid &= IsValidBalance(offsets[i], gain);
      x[done + i] = change(x[done + i], offsets[i], gain);
    }
  }
  return valid;
}

// A head's balance in shared memory, for kernels that read it again and again. Its offsets are
// zeros past the head's end, and is read in quads from multiples of 4.
template <int kDim>
class StagedBalance {
 public:
  // A warp's loads. Nothing waits for them until Write.
  struct Loads {
    float offsets[kDim / kLanes];
    float gains[kDim / kLanes];
  };

  explicit KVFOLD_DEVICE StagedBalance(uint32_t address) : address_(address) {}

  static KVFOLD_DEVICE Loads Load(const Cache& cache, int head) {
    const Balance balance = cache.BalanceOf(head);
    const int lane = FreshLane();
    Loads loads;
#pragma unroll
    for (int i = 0; i < kDim / kLanes; ++i) {
      const bool inside = i * kLanes + lane < cache.head_dim;
      loads.offsets[i] = inside ? (balance.offsets + lane)[i * kLanes] : 0.0F;
      loads.gains[i] = inside ? (balance.gains + lane)[i * kLanes] : 1.0F;
    }
    return loads;
  }

  // Gives whether the balance is valid.
  KVFOLD_DEVICE bool Write(const Loads& loads) const {
    const StagedBalance own = From(FreshLane());
    bool valid = true;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kDim / kLanes; ++i) {
      valid &= IsValidBalance(loads.offsets[i], loads.gains[i]);
      Shared<float>(own.AddressOf(0, i * kLanes)) = loads.offsets[i];
      Shared<float>(own.AddressOf(1, i * kLanes)) =
          fminf(__fdividef(1.0F, loads.gains[i]), kF32Max);
    }
    __syncwarp();
    return !Any(!valid);
  }

  // Counts from this element, which must have no bit in common with those that are then asked for.
  KVFOLD_DEVICE StagedBalance From(int dim) const { return StagedBalance(AddressOf(0, dim)); }

  KVFOLD_DEVICE float Offset(int dim) const { return Shared<float>(AddressOf(0, dim)); }
  KVFOLD_DEVICE float4 Offsets(int dim) const { return Quad(AddressOf(0, dim)); }
  KVFOLD_DEVICE float4 InverseGains(int dim) const { return Quad(AddressOf(1, dim)); }

 private:
  // Lanes that each read a part of kPartDim elements find their quads side by side.
  KVFOLD_DEVICE uint32_t AddressOf(int table, uint32_t dim) const {
    const uint32_t quad = dim % kPartDim / 4 * (kDim / kPartDim) + dim / kPartDim;
    return address_ + 4 * (table * kDim + 4 * quad + dim % 4);
  }

  // Volatile, or one reading would be kept in registers for all of its users.
  static KVFOLD_DEVICE float4 Quad(uint32_t address) {
    float4 x;
    asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
                 : "r"(address)
                 : "memory");
    return x;
  }

  uint32_t address_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_BALANCE_CUH_
