// Encodes keys and values into their slots in one pass. A group of lanes takes one token and head,
// builds its bytes in shared memory, and writes them out in aligned words.
#include <cstdint>

#include "src/cuda/device/async.cuh"
#include "src/cuda/device/health.cuh"
#include "src/cuda/store/encoder.cuh"
#include "src/cuda/store/params.h"
#include "src/cuda/store/slot.cuh"

namespace kvfold::cuda {
namespace {

constexpr int kStagingBytesPerLane = 2 * kStoreLaneDim;

// A lane's share of an input row, not yet converted, so that loads can be in flight side by side.
template <DType kType>
class Input {
 public:
  KVFOLD_DEVICE Input(const std::byte* row, int first, int head_dim, bool aligned) {
    if (aligned && first + kStoreLaneDim <= head_dim) [[likely]] {
#pragma unroll
      for (int i = 0; i < kWords / 4; ++i) {
        const uint4 piece = reinterpret_cast<const uint4*>(row + first * kSize)[i];
        memcpy(words_ + 4 * i, &piece, sizeof(piece));
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kStoreLaneDim; ++i) {
      uint32_t bits = 0;
      if (first + i < head_dim) {
        bits = kSize == 4 ? reinterpret_cast<const uint32_t*>(row)[first + i]
                          : reinterpret_cast<const uint16_t*>(row)[first + i];
      }
      uint32_t& word = words_[i * kSize / 4];
      word = i * kSize % 4 == 0 ? bits : word | bits << 16;
    }
  }

  KVFOLD_DEVICE void Convert(Encoder::Elements& x) const {
#pragma unroll
    for (int i = 0; i < kStoreLaneDim; ++i) {
      const uint32_t word = words_[i * kSize / 4];
      if constexpr (kType == DType::kF16) {
        x[i] = HalfToFloat(word >> i % 2 * 16);
      } else if constexpr (kType == DType::kBf16) {
        x[i] = __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xFFFF0000U);
      } else {
        x[i] = __uint_as_float(word);
      }
    }
  }

 private:
  static constexpr int kSize = kType == DType::kF32 ? 4 : 2;
  static constexpr int kWords = kStoreLaneDim * kSize / 4;

  uint32_t words_[kWords];
};

KVFOLD_DEVICE void CopyOut(uint8_t* destination, uint32_t staging, int bytes, int member, int lanes) {
  const int head = static_cast<int>(-reinterpret_cast<uintptr_t>(destination) % 4);
  const int tail = (bytes - head) & 3;
#pragma unroll 1
  for (int i = head + 4 * member; i < bytes - tail; i += 4 * lanes) {
    *reinterpret_cast<uint32_t*>(destination + i) = LoadRun<4>(staging + i).words[0];
  }
#pragma unroll 1
  for (int edge = member; edge < head + tail; edge += lanes) {
    const int i = edge < head ? edge : bytes - tail - head + edge;
    destination[i] = Shared<uint8_t>(staging + i);
  }
}

template <DType kType>
__global__ __launch_bounds__(kStoreThreads) void StoreKernel(const __grid_constant__ StoreParams params) {
  // One more piece, for the word that LoadRun reads past the end.
  __shared__ uint4 staging_area[kStoreThreads / kLanes][kLanes * kStagingBytesPerLane / 16 + 1];
  const StoreCall& call = params.call;
  const Cache& cache = call.cache;
  const int lanes = 1 << params.group_shift;
  const int member = Lane() & (lanes - 1);
  const uint32_t staging =
      SharedAddress(staging_area[threadIdx.x / kLanes]) + (Lane() - member) * kStagingBytesPerLane;
  // A group past the end repeats the last vector, as shuffles need every lane, and writes nothing.
  const auto group = static_cast<int>(blockIdx.x * (kStoreThreads >> params.group_shift) +
                                      (threadIdx.x >> params.group_shift));
  const int vector = min(group, call.slots.count * cache.kv_heads - 1);
  const int token = params.by_kv_heads.Divide(vector);
  const int head = vector - token * cache.kv_heads;

  AwaitPreviousKernel();
  const int64_t slot = call.slots[token];
  const int first = member * kStoreLaneDim;
  const Input<kType> key(call.keys.Row(token, head), first, cache.head_dim, params.aligned);
  const Input<kType> value(call.values.Row(token, head), first, cache.head_dim, params.aligned);
  const uint32_t faults = SlotFaults(cache, slot, head);
  ReportFaults(params.health, faults);
  const bool writes = group == vector && slot >= 0 && faults == 0;
  const int64_t page = slot >> 31 <= 0 ? params.by_page_size.Divide(static_cast<int>(slot)) : slot / cache.page_size;

  const auto store = [&](const Input<kType>& input, const Side& side, const CellGrid& cells) {
    Encoder::Elements x;
    input.Convert(x);
    __syncwarp();
    const bool saturated = Encoder(side.layout, lanes, staging).Encode(x, side.Scale(head), cells);
    const uint32_t in_group = __ballot_sync(kAllLanes, saturated) >> (Lane() - member) << (kLanes - lanes);
    __syncwarp();
    if (!writes) return;
    if (in_group != 0 && member == 0) CountSaturatedVector(params.health);
    CopyOut(side.Vector(page, head, slot - page * cache.page_size), staging, side.layout.bytes, member, lanes);
  };
  store(key, cache.key, params.key_cells);
  store(value, cache.value, params.value_cells);
}

}  // namespace

Kernel<StoreParams> GetStoreKernel(DType input) {
  if (input == DType::kF16) return KernelOf<StoreParams, StoreKernel<DType::kF16>>();
  if (input == DType::kBf16) return KernelOf<StoreParams, StoreKernel<DType::kBf16>>();
  return KernelOf<StoreParams, StoreKernel<DType::kF32>>();
}

}  // namespace kvfold::cuda
