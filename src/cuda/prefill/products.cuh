// A consumer's two matrix products, by wgmma or by mma.sync. Either way lane 4g + t holds, of each
// octet of a result, elements 2t and 2t + 1 of the warp's rows g and g + 8.
#ifndef SRC_CUDA_PREFILL_PRODUCTS_CUH_
#define SRC_CUDA_PREFILL_PRODUCTS_CUH_

#include <cstdint>

#include "src/cuda/device/warp.cuh"
#include "src/cuda/device/wgmma.cuh"
#include "src/cuda/prefill/stages.cuh"

namespace kvfold::cuda {

template <bool kTransposed>
KVFOLD_DEVICE void LoadMatrices(uint32_t address, uint32_t (&x)[4]) {
#define KVFOLD_LDMATRIX(option)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                             \
               : "r"(address)                                                               \
               : "memory")
  if constexpr (kTransposed) {  // NOLINT(bugprone-branch-clone): the strings differ.
    KVFOLD_LDMATRIX(".trans");
  } else {
    KVFOLD_LDMATRIX("");
  }
#undef KVFOLD_LDMATRIX
}

template <PrefillShape kShape>
class Products {
 public:
  static constexpr int kDim = kShape.dim;
  static constexpr int kKeys = kShape.StageKeys();
  static constexpr int kRowsStride = RowOffset<kDim>(8);

  using Scores = float[kKeys / 8][4];
  using Weights = uint32_t[kKeys / 16][4];
  using Sums = float[kDim / 8][4];

  // `queries` is the address of the warp's rows, or with wgmma of its warpgroup's.
  static KVFOLD_DEVICE void Score(uint32_t queries, uint32_t keys, Scores& scores) {
    if constexpr (kShape.warpgroups) {
      const uint64_t a = MatrixDescriptor(queries, kOctetStride, kRowsStride);
      const uint64_t b = MatrixDescriptor(keys, kOctetStride, kRowsStride);
      WarpgroupBegin();
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        WarpgroupMma(scores, Advance(a, 2 * step * kOctetStride),
                     Advance(b, 2 * step * kOctetStride), step > 0);
      }
      WarpgroupFinish(scores);
    } else {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = 0;
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        uint32_t a[4];
        LoadMatrices<false>(queries + 2 * step * kOctetStride + RowsFirst(), a);
#pragma unroll
        for (int octet = 0; octet < kKeys / 8; octet += 2) {
          uint32_t b[4];
          LoadMatrices<false>(keys + octet * kRowsStride + 2 * step * kOctetStride + OctetsFirst(),
                              b);
          Mma(scores[octet], a, b[0], b[1]);
          Mma(scores[octet + 1], a, b[2], b[3]);
        }
      }
    }
  }

  static KVFOLD_DEVICE void AddValues(const Weights& weights, uint32_t values, Sums& sums) {
    if constexpr (kShape.warpgroups) {
      constexpr int kWidth = kDim < 128 ? kDim : 128;
      const uint64_t b = MatrixDescriptor(values, kRowsStride, kOctetStride);
      WarpgroupBegin();
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
        for (int octet = 0; octet < kDim / 8; octet += kWidth / 8) {
          WarpgroupMmaTransposed<kWidth>(sums + octet, weights[step],
                                         Advance(b, 2 * step * kRowsStride + octet * kOctetStride));
        }
      }
      WarpgroupFinish(sums);
    } else {
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
        for (int octet = 0; octet < kDim / 8; octet += 2) {
          uint32_t b[4];
          LoadMatrices<true>(values + 2 * step * kRowsStride + octet * kOctetStride + RowsFirst(),
                             b);
          Mma(sums[octet], weights[step], b[0], b[1]);
          Mma(sums[octet + 1], weights[step], b[2], b[3]);
        }
      }
    }
  }

 private:
  // This lane's address for the four blocks of 16 rows by 2 octets, in either order.
  static KVFOLD_DEVICE uint32_t RowsFirst() {
    return RowOffset<kDim>(Lane() % 16) + Lane() / 16 * kOctetStride;
  }
  static KVFOLD_DEVICE uint32_t OctetsFirst() {
    return RowOffset<kDim>(Lane() % 8 + Lane() / 16 * 8) + Lane() / 8 % 2 * kOctetStride;
  }
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_PRODUCTS_CUH_
