// Encodes keys and values into their slots in one pass. A group of lanes takes one token and head,
// builds its bytes in shared memory, and writes them out in aligned words.
#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "src/cuda/device/async.cuh"
#include "src/cuda/device/balance.cuh"
#include "src/cuda/device/health.cuh"
#include "src/cuda/device/row_part.cuh"
#include "src/cuda/store/encoder.cuh"
#include "src/cuda/store/params.h"
#include "src/cuda/store/slot.cuh"
#include "src/cuda/store/warp_balance.cuh"

namespace kvfold::cuda {
namespace {

// 16 bits an element, and a margin: CopyOut reads past the end, and groups should start in
// different banks.
constexpr int StagingBytes(int dim) { return 2 * dim + 32; }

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
constexpr int LeastBlocks(int usual, bool balance) {
  if (usual == kAnyStore) return 7;
  if (balance) return 8;
  return kUsualStores[usual].key == Family::kBlockInt ? 9 : 10;
}

// kSize is the most bytes of an input element. kUsual is that of the StoreParams.
template <int kSize, int kUsual, bool kMayBalance>
__global__ __launch_bounds__(kStoreThreads, LeastBlocks(kUsual, kMayBalance)) void StoreKernel(
    const __grid_constant__ StoreParams params) {
  constexpr bool kIsUsual = kUsual != kAnyStore;
  constexpr UsualStore kPair = kUsualStores[kIsUsual ? kUsual : 0];
  constexpr int kDim = kIsUsual ? kUsualStoreDim : 0;
  constexpr int kCount = kStoreLaneDim;
  constexpr int kLeastLanes = kIsUsual ? kDim / kCount : 2;
  __shared__ uint4
      staging_area[kStoreThreads / kLeastLanes * StagingBytes(kLeastLanes * kCount) / 16];
  const StoreCall& call = params.call;
  const Cache& cache = call.cache;
  constexpr int kUsualShift = std::countr_zero(unsigned{kLeastLanes});
  const int group_shift = kIsUsual ? kUsualShift : params.group_shift;
  const int bundle_shift = kMayBalance ? params.bundle_shift : 0;
  const int lanes = 1 << group_shift;
  const int member = Lane() & (lanes - 1);
  const auto local_group = static_cast<int>(threadIdx.x >> group_shift);
  const uint32_t staging = SharedAddress(staging_area) + local_group * StagingBytes(lanes * kCount);
  // A group past the end repeats the last token, as shuffles need every lane, and writes nothing.
  const int group = static_cast<int>(blockIdx.x) * (kStoreThreads >> group_shift) + local_group;
  const int bundle = params.by_kv_heads.Divide(group >> bundle_shift);
  const int head = (group >> bundle_shift) - bundle * cache.kv_heads;
  const int own_token = (bundle << bundle_shift) + (group & ((1 << bundle_shift) - 1));
  const int token = min(own_token, call.slots.count - 1);
  const int head_dim = kIsUsual ? kDim : cache.head_dim;
  const auto read = [&](const ConstRows& rows) {
    return RowPart<kSize, kCount>(rows.Row(token, head), rows.dtype, member * kCount, head_dim,
                                  kIsUsual || params.aligned);
  };

  AwaitPreviousKernel();
  const int64_t slot = call.slots[token];
  const auto key = read(call.keys);
  const auto value = read(call.values);
  WarpBalance balance;
  if constexpr (kIsUsual && kMayBalance) balance = WarpBalance(cache.BalanceOf(head));
  constexpr bool kMayScale = !kIsUsual || IsFp8(kPair.key) || IsFp8(kPair.value);
  uint32_t faults = SlotFaults<kMayScale>(cache, slot, head);
  const auto page =
      static_cast<uint32_t>(slot >> 31 <= 0 ? params.by_page_size.Divide(static_cast<int>(slot))
                                            : slot / cache.page_size);
  const uint32_t offset = static_cast<uint32_t>(slot) - page * cache.page_size;

  float x[kCount];
  key.Convert(call.keys.dtype, x);
  const auto balanced = [](float element, float centre, float gain) {
    return __fmul_rn(element - centre, gain);
  };
  bool valid = true;
  if constexpr (kIsUsual && kMayBalance) {
    valid = balance.Map(staging - Lane() / lanes * StagingBytes(kDim), x, balanced);
  } else if (kMayBalance && cache.balance.IsPresent()) {
    valid = !AnyInGroup(
        !MapWithBalance(cache.BalanceOf(head), member * kCount, head_dim, false, x, balanced),
        lanes);
  }
  if (!valid && slot >= 0) faults |= Health::kBadScale;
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
  // A small call is quicker with a block for each side.
  if (blockIdx.y == 0)
    store(cache.key, kIsUsual ? kPair.key : cache.key.layout.family, params.key_cells);
  if (blockIdx.y < gridDim.y - 1) return;
  value.Convert(call.keys.dtype, x);
  store(cache.value, kIsUsual ? kPair.value : cache.value.layout.family, params.value_cells);
}

template <int kUsual>
Kernel<StoreParams> UsualKernel(bool balance) {
  return balance ? KernelOf<StoreParams, StoreKernel<2, kUsual, true>>()
                 : KernelOf<StoreParams, StoreKernel<2, kUsual, false>>();
}

template <int... kUsual>
Kernel<StoreParams> UsualKernelOf(const StoreParams& params,
                                  std::integer_sequence<int, kUsual...> /*all*/) {
  constexpr std::array kGetters = {&UsualKernel<kUsual>...};
  return kGetters[params.usual](params.call.cache.balance.IsPresent());
}

}  // namespace

Kernel<StoreParams> GetStoreKernel(const StoreParams& params) {
  if (params.usual != kAnyStore)
    return UsualKernelOf(params, std::make_integer_sequence<int, kUsualStores.size()>());
  return params.call.keys.dtype == DType::kF32
             ? KernelOf<StoreParams, StoreKernel<4, kAnyStore, true>>()
             : KernelOf<StoreParams, StoreKernel<2, kAnyStore, true>>();
}

}  // namespace kvfold::cuda
