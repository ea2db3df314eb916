// Encodes keys and values into their slots in one pass. A group of lanes takes one token and head,
// builds its bytes in shared memory, and writes them out in aligned words.
#include <bit>
#include <cstdint>
#include <initializer_list>

#include "src/cuda/device/async.cuh"
#include "src/cuda/device/balance.cuh"
#include "src/cuda/device/health.cuh"
#include "src/cuda/device/row_part.cuh"
#include "src/cuda/store/encoder.cuh"
#include "src/cuda/store/params.h"
#include "src/cuda/store/slot.cuh"

namespace kvfold::cuda {
namespace {

// 16 bits an element, and a margin: CopyOut reads past the end, and groups should start in
// different banks.
constexpr int StagingBytes(int lanes) { return lanes * 2 * kStoreLaneDim + 32; }

KVFOLD_DEVICE void CopyOut(uint8_t* destination, uint32_t staging, int bytes, int member,
                           int lanes) {
  const int head = static_cast<int>(-reinterpret_cast<uintptr_t>(destination) % 4);
  const int tail = (bytes - head) & 3;
  auto* word = reinterpret_cast<uint32_t*>(destination + head) + member;
#pragma unroll 1
  for (uint32_t from = staging + 4 * member; from < staging + bytes - head - tail;
       from += 4 * lanes, word += lanes) {
    *word = __funnelshift_r(Shared<uint32_t>(from), Shared<uint32_t>(from + 4), 8 * head);
  }
  for (int round = 0; round * lanes < 6; ++round) {
    const int edge = round * lanes + member;
    const int i = edge < head ? edge : bytes - tail - head + edge;
    if (i < bytes) destination[i] = Shared<uint8_t>(staging + i);
  }
}

// On a multiprocessor: as many as leave each thread the registers that it needs.
constexpr int LeastBlocks(bool may_balance, std::initializer_list<Family> families) {
  if (may_balance) return 7;
  return *families.begin() == Family::kBlockInt ? 9 : 10;
}

// kSize is the most bytes of an input element. kDim is as for Encoder, and also promises aligned
// rows and balance. kFamilies is empty, or the key's and the value's: without the other encoders, a
// kernel fits the instruction cache.
template <int kSize, int kDim, bool kMayBalance, Family... kFamilies>
__global__ __launch_bounds__(
    kStoreThreads,
    (LeastBlocks(kMayBalance,
                 {kFamilies...}))) void StoreKernel(const __grid_constant__ StoreParams params) {
  __shared__ uint4 staging_area[kStoreThreads / 2 * StagingBytes(2) / 16];
  static_assert(kStoreLaneDim == kPartDim);
  const StoreCall& call = params.call;
  const Cache& cache = call.cache;
  constexpr int kUsualShift = std::countr_zero(unsigned{kDim / kStoreLaneDim});
  const int group_shift = kDim > 0 ? kUsualShift : params.group_shift;
  const int lanes = 1 << group_shift;
  const int member = Lane() & (lanes - 1);
  const auto local_group = static_cast<int>(threadIdx.x >> group_shift);
  const uint32_t staging = SharedAddress(staging_area) + local_group * StagingBytes(lanes);
  // A group past the end repeats the last token, as shuffles need every lane, and writes nothing.
  const int group = static_cast<int>(blockIdx.x) * (kStoreThreads >> group_shift) + local_group;
  const int bundle = params.by_kv_heads.Divide(group >> params.bundle_shift);
  const int head = (group >> params.bundle_shift) - bundle * cache.kv_heads;
  const int own_token =
      (bundle << params.bundle_shift) + (group & ((1 << params.bundle_shift) - 1));
  const int token = min(own_token, call.slots.count - 1);
  const int head_dim = kDim > 0 ? kDim : cache.head_dim;
  const auto read = [&](const ConstRows& rows) {
    return RowPart<kSize>(rows.Row(token, head), rows.dtype, member * kStoreLaneDim, head_dim,
                          kDim > 0 || params.aligned);
  };

  AwaitPreviousKernel();
  const int64_t slot = call.slots[token];
  const RowPart<kSize> key = read(call.keys);
  const RowPart<kSize> value = read(call.values);
  uint32_t faults = SlotFaults(cache, slot, head);
  const auto page =
      static_cast<uint32_t>(slot >> 31 <= 0 ? params.by_page_size.Divide(static_cast<int>(slot))
                                            : slot / cache.page_size);
  const uint32_t offset = static_cast<uint32_t>(slot) - page * cache.page_size;

  float x[kStoreLaneDim];
  key.Convert(call.keys.dtype, x);
  if (kMayBalance && cache.balance.IsPresent()) {
    const bool valid = MapWithBalance(
        cache.BalanceOf(head), member * kStoreLaneDim, head_dim, kDim > 0, x,
        [](float element, float centre, float gain) { return __fmul_rn(element - centre, gain); });
    if (AnyInGroup(!valid, lanes) && slot >= 0) faults |= Health::kBadScale;
  }
  ReportFaults(params.health, faults);
  const bool writes = token == own_token && slot >= 0 && faults == 0;

  const auto store = [&](const Side& side, Family family, const CellGrid& cells) {
    __syncwarp();
    const float scale = IsFp8(family) ? side.Scale(head) : 1.0F;
    const bool saturated = AnyInGroup(
        Encoder<kDim>(side.layout, family, lanes, staging).Encode(x, scale, cells), lanes);
    __syncwarp();
    if (!writes) return;
    if (saturated && member == 0) CountSaturatedVector(params.health);
    CopyOut(side.Vector(page, head, offset), staging, side.layout.bytes, member, lanes);
  };
  const Family families[] = {kFamilies..., cache.key.layout.family, cache.value.layout.family};
  // A small call is quicker with a block for each side.
  if (blockIdx.y == 0) store(cache.key, families[0], params.key_cells);
  if (blockIdx.y < gridDim.y - 1) return;
  value.Convert(call.keys.dtype, x);
  store(cache.value, families[1], params.value_cells);
}

constexpr int kUsualDim = 128;

template <Family kKey, Family kValue>
Kernel<StoreParams> UsualKernel(const Cache& cache) {
  return cache.balance.IsPresent()
             ? KernelOf<StoreParams, StoreKernel<2, kUsualDim, true, kKey, kValue>>()
             : KernelOf<StoreParams, StoreKernel<2, kUsualDim, false, kKey, kValue>>();
}

}  // namespace

Kernel<StoreParams> GetStoreKernel(const StoreParams& params) {
  const Cache& cache = params.call.cache;
  if (params.call.keys.dtype == DType::kF32)
    return KernelOf<StoreParams, StoreKernel<4, 0, true>>();
  if (params.aligned && cache.head_dim == kUsualDim) {
    const auto is = [&](Family key, Family value) {
      return cache.key.layout.family == key && cache.value.layout.family == value;
    };
    using enum Family;
    if (is(kE4m3, kMinmax)) return UsualKernel<kE4m3, kMinmax>(cache);
    if (is(kMse, kMinmax)) return UsualKernel<kMse, kMinmax>(cache);
    if (is(kTurbo, kTurbo)) return UsualKernel<kTurbo, kTurbo>(cache);
    if (is(kBlockInt, kBlockInt)) return UsualKernel<kBlockInt, kBlockInt>(cache);
  }
  return KernelOf<StoreParams, StoreKernel<2, 0, true>>();
}

}  // namespace kvfold::cuda
