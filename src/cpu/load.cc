#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kvfold/limits.h"
#include "src/core/calls.h"
#include "src/cpu/backend.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/dispatch.h"
#include "src/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "src/cpu/load.cc"
#include "hwy/foreach_target.h"  // Must precede highway.h.
#include "hwy/highway.h"
#include "src/cpu/balance-inl.h"
#include "src/cpu/decode-inl.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/nibbles-inl.h"
#include "src/cpu/rotation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

HWY_INLINE void ApplyScale(float* elements, int count, float scale) {
  for (int i = 0; i < count; i += kLanes) {
    const F32s x = hn::Load(kF32, elements + i);
    hn::Store(SaturateIfFinite(x, hn::Mul(x, hn::Set(kF32, scale))), kF32, elements + i);
  }
}

void LoadSide(const LoadCall& call, Role role, int64_t begin, int64_t end) {
  const Cache& cache = call.cache;
  const Side& side = role == Role::kKeys ? cache.key : cache.value;
  const Rows& rows = role == Role::kKeys ? call.keys : call.values;
  const ChunkFormat format = MakeChunkFormat(side.layout, role);
  HWY_ALIGN std::array<uint8_t, kMaxHeadDim / 2> nibbles = {};
  HWY_ALIGN std::array<float, kMaxHeadDim> elements = {};
  const CodeLocator locate_codes(format, nibbles.data(), 1);
  const Decoder decode(format);

  for (int64_t token = begin; token < end; ++token) {
    const int64_t slot = call.slots[token];
    for (int head = 0; head < cache.kv_heads; ++head) {
      if (slot < 0) {
        std::memset(rows.Row(token, head), 0, cache.head_dim * sizeof(float));
        continue;
      }
      const uint8_t* vector = side.Vector(slot / cache.page_size, head, slot % cache.page_size);
      decode(vector, *locate_codes(&vector, 1), elements.data());
      RotateBack(side.layout, elements.data());
      if (side.scales != nullptr) ApplyScale(elements.data(), format.Columns(), side.Scale(head));
      const auto write = [&](const std::byte* row) {
        std::memcpy(rows.Row(token, head), row, cache.head_dim * sizeof(float));
      };
      const auto* held = reinterpret_cast<const std::byte*>(elements.data());
      if (role == Role::kKeys && cache.balance.IsPresent()) {
        write(Balancer(cache, head).RestoreKey(held));
      } else {
        write(held);
      }
    }
  }
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvfold::cpu {

HWY_EXPORT(LoadSide);

void Load(const LoadCall& call, const Execution& execution) {
  constexpr double kNanosecondsPerElement = 1;  // Of a key and a value.
  const double cost = kNanosecondsPerElement * call.cache.kv_heads * call.cache.head_dim;
  ParallelRanges(call.slots.count, cost, execution.threads, [&](int64_t begin, int64_t end) {
    for (const Role role : {Role::kKeys, Role::kValues}) {
      KVFOLD_DISPATCH(LoadSide, execution)(call, role, begin, end);
    }
  });
}

}  // namespace kvfold::cpu
#endif  // HWY_ONCE
