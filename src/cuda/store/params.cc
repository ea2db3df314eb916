#include "src/cuda/store/params.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace kvfold::cuda {
namespace {

CellGrid MakeCellGrid(const Layout& layout) {
  if (!IsRotated(layout.family)) return {};
  const int thresholds = (1 << layout.bits) - 1;
  CellGrid grid = {.gain = 0.5F / layout.codebook.thresholds[thresholds - 1],
                   .cells_with_threshold = 0};
  for (int i = 0; i < thresholds; ++i) {
    grid.cells_with_threshold |= 1U << CellOf(layout.codebook.thresholds[i], grid.gain) % 32;
  }
  return grid;
}

}  // namespace

StoreParams PlanStore(const StoreCall& call, Health* health) {
  const Cache& cache = call.cache;
  const unsigned dim = std::max(cache.key.layout.coded_dim, cache.value.layout.coded_dim);
  return {.call = call,
          .health = health,
          .group_shift = std::countr_zero(std::bit_ceil(dim) / kStoreLaneDim),
          .bundle_shift = cache.balance.IsPresent() ? 2 : 0,
          .aligned = call.keys.IsAlignedTo(16) && call.values.IsAlignedTo(16) &&
                     (reinterpret_cast<uintptr_t>(cache.balance.offsets) |
                      reinterpret_cast<uintptr_t>(cache.balance.gains)) %
                             16 ==
                         0,
          .by_kv_heads = Divider(cache.kv_heads),
          .by_page_size = Divider(cache.page_size),
          .key_cells = MakeCellGrid(cache.key.layout),
          .value_cells = MakeCellGrid(cache.value.layout)};
}

}  // namespace kvfold::cuda
