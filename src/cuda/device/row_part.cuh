// A lane's consecutive elements of a row of f16, bf16 or f32 in global memory.
#ifndef SRC_CUDA_DEVICE_ROW_PART_CUH_
#define SRC_CUDA_DEVICE_ROW_PART_CUH_

#include <cstddef>
#include <cstdint>

#include "kvfold/tensor.h"
#include "src/cuda/device/math.cuh"

namespace kvfold::cuda {

inline constexpr int kPartDim = 16;

KVFOLD_DEVICE int RowBytes(DType dtype, int dim) { return dim * (dtype == DType::kF32 ? 4 : 2); }

// Nothing waits for the loads until Convert, so several parts can be in flight. Elements past the
// row's end are zeros. kMaxSize is the largest element, in bytes, that it has registers for.
template <int kMaxSize, int kCount = kPartDim>
class RowPart {
 public:
  RowPart() = default;

  // `aligned` says that the row lies at a multiple of 16.
  KVFOLD_DEVICE RowPart(const std::byte* row, DType dtype, int first, int row_dim, bool aligned) {
    if (IsWide(dtype)) {
      Load(reinterpret_cast<const uint32_t*>(row) + first, row_dim - first, aligned);
    } else {
      Load(reinterpret_cast<const uint16_t*>(row) + first, row_dim - first, aligned);
    }
  }

  KVFOLD_DEVICE void Convert(DType dtype, float (&x)[kCount]) const {
    const auto fill = [&](auto element) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] = element(i);
    };
    if (IsWide(dtype)) {
      fill([&](int i) { return __uint_as_float(words_[i % kWords]); });
    } else if (dtype == DType::kF16) {
      fill([&](int i) { return HalfToFloat(words_[i / 2] >> i % 2 * 16); });
    } else {
      fill([&](int i) {
        return __uint_as_float(i % 2 == 0 ? words_[i / 2] << 16 : words_[i / 2] & 0xFFFF0000U);
      });
    }
  }

 private:
  static constexpr int kWords = kCount * kMaxSize / 4;

  static KVFOLD_DEVICE bool IsWide(DType dtype) { return kMaxSize == 4 && dtype == DType::kF32; }

  template <typename Bits>
  KVFOLD_DEVICE void Load(const Bits* elements, int count, bool aligned) {
    constexpr int kPerWord = 4 / sizeof(Bits);
    if constexpr (kCount / kPerWord <= kWords) {
      if (aligned && count >= kCount) [[likely]] {
#pragma unroll
        for (int i = 0; i < kCount / kPerWord; i += 4) {
          const uint4 piece = reinterpret_cast<const uint4*>(elements)[i / 4];
          memcpy(words_ + i, &piece, sizeof(piece));
        }
      } else if (count > 0) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (i < count) words_[i / kPerWord] |= uint32_t{elements[i]} << i % kPerWord * 16;
        }
      }
    }
  }

  uint32_t words_[kWords] = {};
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_ROW_PART_CUH_
