// Float tensors as the back ends see them.
#ifndef SRC_CORE_ROWS_H_
#define SRC_CORE_ROWS_H_

#include <cstddef>
#include <cstdint>

#include "kvfold/tensor.h"
#include "src/format/floats.h"
#include "src/format/host_device.h"

namespace kvfold {

// [tokens, heads, ...] of f16, bf16 or f32, with dense rows. Absent if `data` is null.
template <typename Byte>
struct BasicRows {
  Byte* data;
  DType dtype;
  int64_t token_stride;  // In bytes.
  int64_t head_stride;

  constexpr Byte* Row(int64_t token, int head) const {
    return data + token * token_stride + head * head_stride;
  }
  // Whether every row lies at a multiple of this power of two.
  bool IsAlignedTo(int bytes) const {
    return (reinterpret_cast<uintptr_t>(data) | token_stride | head_stride) % bytes == 0;
  }
};

using Rows = BasicRows<std::byte>;
using ConstRows = BasicRows<const std::byte>;

KVFOLD_HOST_DEVICE float ReadFloat(const std::byte* row, DType dtype, int64_t index) {
  if (dtype == DType::kF32) return reinterpret_cast<const float*>(row)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[index];
  return dtype == DType::kF16 ? HalfToFloat(bits) : Bf16ToFloat(bits);
}

// The 16-bit types saturate.
KVFOLD_HOST_DEVICE void WriteFloat(std::byte* row, DType dtype, int64_t index, float x) {
  if (dtype == DType::kF32) {
    reinterpret_cast<float*>(row)[index] = x;
  } else {
    reinterpret_cast<uint16_t*>(row)[index] =
        dtype == DType::kF16 ? FloatToHalf(x) : FloatToBf16(x);
  }
}

}  // namespace kvfold

#endif  // SRC_CORE_ROWS_H_
