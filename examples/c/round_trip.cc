// kvfold.h from C++: stores a token as FP8 and reads it back, on the first GPU if there is one.
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <print>

#include "kvfold/kvfold.h"

namespace {

using Buffer = std::unique_ptr<kvfold_buffer, decltype(&kvfold_buffer_free)>;
using Cache = std::unique_ptr<kvfold_cache, decltype(&kvfold_cache_free)>;

void Check(kvfold_status status) {
  if (status == KVFOLD_OK) return;
  std::println(stderr, "{}", kvfold_last_error());
  std::exit(1);
}

Buffer Zeros(kvfold_device device, int64_t bytes) {
  Buffer buffer(nullptr, kvfold_buffer_free);
  Check(kvfold_buffer_allocate(device, bytes, std::out_ptr(buffer)));
  return buffer;
}

}  // namespace

int main() {
  constexpr int kDim = 64;
  std::array<char, 128> name = {};
  const kvfold_device device =
      kvfold_device_name(0, name.data(), name.size()) == KVFOLD_OK ? 0 : KVFOLD_CPU;
  Check(kvfold_device_name(device, name.data(), name.size()));

  const Buffer page = Zeros(device, 2 * kDim);
  kvfold_cache_args layout = {};
  layout.struct_size = sizeof(layout);
  layout.format = "fp8";
  layout.head_dim = kDim;
  layout.pages = kvfold_4d(kvfold_buffer_data(page.get()), KVFOLD_U8, device, 1, 1, 1, 2 * kDim);
  Cache cache(nullptr, kvfold_cache_free);
  Check(kvfold_cache_wrap(&layout, std::out_ptr(cache)));

  std::array<float, kDim> key = {3.14F};
  const Buffer k = Zeros(device, sizeof(key)), v = Zeros(device, sizeof(key));
  const Buffer slot = Zeros(device, sizeof(int32_t));
  const auto keys = kvfold_3d(kvfold_buffer_data(k.get()), KVFOLD_F32, device, 1, 1, kDim);
  const auto values = kvfold_3d(kvfold_buffer_data(v.get()), KVFOLD_F32, device, 1, 1, kDim);
  const auto slots = kvfold_1d(kvfold_buffer_data(slot.get()), KVFOLD_I32, device, 1);
  Check(kvfold_buffer_write(k.get(), 0, key.data(), sizeof(key)));
  Check(kvfold_store(cache.get(), &keys, &values, &slots, nullptr));
  Check(kvfold_load(cache.get(), &slots, &keys, &values, nullptr));
  Check(kvfold_buffer_read(k.get(), 0, key.data(), sizeof(key)));

  std::println("3.14 is {} in FP8, on {}", key[0], name.data());
  return key[0] == 3.25F ? 0 : 1;
}
