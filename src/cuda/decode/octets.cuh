// A lane's eight consecutive elements of each of a few rows of f16, bf16 or f32 in global memory.
#ifndef SRC_CUDA_DECODE_OCTETS_CUH_
#define SRC_CUDA_DECODE_OCTETS_CUH_

#include <cstddef>
#include <cstdint>

#include "kvfold/tensor.h"
#include "src/cuda/device/math.cuh"
#include "src/cuda/device/row_part.cuh"

namespace kvfold::cuda {

inline constexpr int kOctet = 8;

// Unlike as many RowParts, it branches once for all the rows, and its general case is a short loop.
template <int kRows>
class Octets {
 public:
  // `aligned` says that rows are whole octets at multiples of 16. Elements past their end are
  // zeros.
  KVFOLD_DEVICE Octets(const std::byte* const (&rows)[kRows], DType dtype, int first, int row_dim,
                       bool aligned) {
    const bool wide = dtype == DType::kF32;
    const uint32_t skipped = RowBytes(dtype, first);
    if (aligned) [[likely]] {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const auto* pieces = reinterpret_cast<const uint4*>(rows[row] + skipped);
        const uint4 both[2] = {first < row_dim ? pieces[0] : uint4{},
                               first < row_dim && wide ? pieces[1] : uint4{}};
        memcpy(words_[row], both, sizeof(both));
      }
      return;
    }
#pragma unroll 1
    for (int half = RowBytes(dtype, min(row_dim - first, kOctet)) / 2; half-- > 0;) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        uint32_t* words = words_[row];
#pragma unroll
        for (int i = kOctet - 1; i > 0; --i) words[i] = __funnelshift_l(words[i - 1], words[i], 16);
        words[0] = words[0] << 16 | reinterpret_cast<const uint16_t*>(rows[row] + skipped)[half];
      }
    }
  }

  // f32 is passed through `narrow`, for callers that need fewer bits.
  template <typename Narrow>
  KVFOLD_DEVICE void Convert(DType dtype, float (&x)[kRows][kOctet], Narrow narrow) const {
    const auto fill = [&](auto pair_of) {
#pragma unroll
      for (int i = 0; i < kRows * kOctet / 2; ++i) {
        const float2 pair = pair_of(words_[i / 4], i % 4);
        x[i / 4][i % 4 * 2] = pair.x;
        x[i / 4][i % 4 * 2 + 1] = pair.y;
      }
    };
    if (dtype == DType::kBf16) {
      fill([](const uint32_t* words, int i) { return UnpackPair<Operand::kBf16>(words[i]); });
    } else if (dtype == DType::kF16) {
      fill([](const uint32_t* words, int i) { return UnpackPair<Operand::kF16>(words[i]); });
    } else {
      fill([&](const uint32_t* words, int i) {
        return float2{narrow(__uint_as_float(words[2 * i])),
                      narrow(__uint_as_float(words[2 * i + 1]))};
      });
    }
  }

 private:
  uint32_t words_[kRows][kOctet] = {};
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_OCTETS_CUH_
