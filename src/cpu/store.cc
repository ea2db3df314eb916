#include <atomic>
#include <cstddef>
#include <cstdint>

#include "src/core/calls.h"
#include "src/cpu/backend.h"
#include "src/cpu/dispatch.h"
#include "src/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "src/cpu/store.cc"
#include "hwy/foreach_target.h"  // Must precede highway.h.
#include "hwy/highway.h"
#include "src/cpu/balance-inl.h"
#include "src/cpu/encode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// Returns how many vectors saturated.
// oracle[negative-slot]: triton_turboquant_store.py:174-184
uint64_t StoreTokens(const StoreCall& call, int64_t begin, int64_t end) {
  const Cache& cache = call.cache;
  Encoder keys(cache.key.layout, cache.head_dim);
  Encoder values(cache.value.layout, cache.head_dim);
  uint64_t saturated = 0;
  for (int64_t token = begin; token < end; ++token) {
    const int64_t slot = call.slots[token];
    if (slot < 0) continue;
    const int64_t page = slot / cache.page_size;
    const int64_t position = slot % cache.page_size;
    for (int head = 0; head < cache.kv_heads; ++head) {
      const auto encode_key = [&](const std::byte* row, DType dtype) HWY_ATTR {
        return keys.Encode(row, dtype, cache.key.Scale(head),
                           cache.key.Vector(page, head, position));
      };
      const std::byte* key = call.keys.Row(token, head);
      saturated +=
          cache.balance.IsPresent()
              ? encode_key(Balancer(cache, head).BalanceKey(key, call.keys.dtype), DType::kF32)
              : encode_key(key, call.keys.dtype);
      saturated += values.Encode(call.values.Row(token, head), call.values.dtype,
                                 cache.value.Scale(head), cache.value.Vector(page, head, position));
    }
  }
  return saturated;
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvfold::cpu {

HWY_EXPORT(StoreTokens);

void Store(const StoreCall& call, const Execution& execution) {
  constexpr double kNanosecondsPerElement = 1.5;  // Of a key and a value.
  const double cost = kNanosecondsPerElement * call.cache.kv_heads * call.cache.head_dim;
  ParallelRanges(call.slots.count, cost, execution.threads, [&](int64_t begin, int64_t end) {
    const uint64_t saturated = KVFOLD_DISPATCH(StoreTokens, execution)(call, begin, end);
    if (saturated == 0 || execution.health == nullptr) return;
    std::atomic_ref(execution.health->saturated_vectors)
        .fetch_add(saturated, std::memory_order_relaxed);
  });
}

}  // namespace kvfold::cpu
#endif  // HWY_ONCE
