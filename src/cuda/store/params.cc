#include "src/cuda/store/params.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace kvfold::cuda {
namespace {

constexpr int kBundleShift = std::countr_zero(32U * kStoreLaneDim / kUsualStoreDim);

CellGrid MakeCellGrid(const Layout& layout) {
  if (!IsRotated(layout.family)) return {};
  const int middle = (1 << (layout.bits - 1)) - 1;
  const float* threshold = &layout.codebook.thresholds[middle];
  // Thresholds are symmetric, and spread out towards the ends. The last cells are open.
  float least = 0;
  float most = static_cast<float>(middle + 1) / threshold[middle];
  for (int i = 1; i <= middle; ++i) {
    least = std::max(least, (static_cast<float>(i) - 0.5F) / threshold[i]);
    if (i < middle) most = std::min(most, (static_cast<float>(i) + 0.5F) / threshold[i]);
  }
  return {.gain = (least + most) / static_cast<float>(4 * middle),
          .last_cell_less_1 = std::bit_cast<float>(2 * middle)};
}

bool IsAligned(const StoreCall& call) {
  const Balance& balance = call.cache.balance;
  const auto tables =
      reinterpret_cast<uintptr_t>(balance.offsets) | reinterpret_cast<uintptr_t>(balance.gains);
  return call.keys.IsAlignedTo(16) && call.values.IsAlignedTo(16) && tables % 16 == 0;
}

int FindUsual(const StoreCall& call) {
  const Cache& cache = call.cache;
  if (call.keys.dtype == DType::kF32 || cache.head_dim != kUsualStoreDim || !IsAligned(call))
    return kAnyStore;
  const auto* const found = std::ranges::find_if(kUsualStores, [&](const UsualStore& usual) {
    return usual.key == cache.key.layout.family && usual.value == cache.value.layout.family;
  });
  return found == kUsualStores.end() ? kAnyStore : static_cast<int>(found - kUsualStores.begin());
}

}  // namespace

StoreParams PlanStore(const StoreCall& call, Health* health) {
  const Cache& cache = call.cache;
  const unsigned dim = std::max(cache.key.layout.coded_dim, cache.value.layout.coded_dim);
  return {.call = call,
          .health = health,
          .usual = FindUsual(call),
          .group_shift = std::countr_zero(std::bit_ceil(dim) / kStoreLaneDim),
          .bundle_shift = cache.balance.IsPresent() ? kBundleShift : 0,
          .aligned = IsAligned(call),
          .by_kv_heads = Divider(cache.kv_heads),
          .by_page_size = Divider(cache.page_size),
          .key_cells = MakeCellGrid(cache.key.layout),
          .value_cells = MakeCellGrid(cache.value.layout)};
}

}  // namespace kvfold::cuda
