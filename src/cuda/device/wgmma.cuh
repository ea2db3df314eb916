// sm_90a's warpgroup instructions, for f16 operands and f32 sums. Four warps multiply 64 rows at
// once.
#ifndef SRC_CUDA_DEVICE_WGMMA_CUH_
#define SRC_CUDA_DEVICE_WGMMA_CUH_

#include <cstdint>

#include "src/cuda/device/math.cuh"

namespace kvfold::cuda {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
inline constexpr bool kHasWarpgroups = true;
#else
inline constexpr bool kHasWarpgroups = false;
#endif

// A matrix in shared memory, in unswizzled blocks of 8 by 8, with the bytes from one block to the
// next along the product's inner dimension and along its outer one.
KVFOLD_DEVICE uint64_t MatrixDescriptor(uint32_t address, uint32_t inner_stride,
                                        uint32_t outer_stride) {
  return (address & 0x3FFFF) >> 4 | inner_stride >> 4 << 16 | uint64_t{outer_stride >> 4} << 32;
}

KVFOLD_DEVICE uint64_t Advance(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xFFFFFFFF00000000) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

KVFOLD_DEVICE void WarpgroupBegin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Waits for the products, and keeps the compiler from reading their sums any earlier.
template <int kOctets>
KVFOLD_DEVICE void WarpgroupFinish(float (&sums)[kOctets][4]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// Inline assembly has no arrays, so these spell out 16, 32 and 64 sums.
#define KVFOLD_SUMS4(c, i) "+f"((c)[i][0]), "+f"((c)[i][1]), "+f"((c)[i][2]), "+f"((c)[i][3])
#define KVFOLD_SUMS16(c, i) \
  KVFOLD_SUMS4(c, i), KVFOLD_SUMS4(c, (i) + 1), KVFOLD_SUMS4(c, (i) + 2), KVFOLD_SUMS4(c, (i) + 3)
#define KVFOLD_SUMS32(c, i) KVFOLD_SUMS16(c, i), KVFOLD_SUMS16(c, (i) + 4)
#define KVFOLD_LIST16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KVFOLD_LIST32 \
  KVFOLD_LIST16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KVFOLD_LIST64                                                                \
  KVFOLD_LIST32                                                                      \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KVFOLD_WGMMA(width) "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.f16.f16 "

// c = a * b^T, plus c if `add`, over 16 elements of each row of a and b.
template <int kOctets>
KVFOLD_DEVICE void WarpgroupMma(float (&c)[kOctets][4], uint64_t a, uint64_t b, bool add) {
  static_assert(kOctets == 4 || kOctets == 8);
  if constexpr (kOctets == 4) {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %18, 0; " KVFOLD_WGMMA(
                     32) "{" KVFOLD_LIST16 "}, %16, %17, add, 1, 1, 0, 0; }"
                 : KVFOLD_SUMS16(c, 0)
                 : "l"(a), "l"(b), "r"(add ? 1 : 0));
  } else {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0; " KVFOLD_WGMMA(
                     64) "{" KVFOLD_LIST32 "}, %32, %33, add, 1, 1, 0, 0; }"
                 : KVFOLD_SUMS32(c, 0)
                 : "l"(a), "l"(b), "r"(add ? 1 : 0));
  }
}

// c += a * b, for 16 rows of b that are kWidth long. `a` is laid out as for Mma.
template <int kWidth>
KVFOLD_DEVICE void WarpgroupMmaTransposed(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kWidth == 64 || kWidth == 128);
  if constexpr (kWidth == 64) {
    asm volatile(KVFOLD_WGMMA(64) "{" KVFOLD_LIST32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : KVFOLD_SUMS32(c, 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else {
    asm volatile(KVFOLD_WGMMA(128) "{" KVFOLD_LIST64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : KVFOLD_SUMS32(c, 0), KVFOLD_SUMS32(c, 8)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
}

// Warpgroups trade registers: one gives some up, and the others then take them.
template <int kCount>
KVFOLD_DEVICE void ReleaseRegistersDownTo() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
KVFOLD_DEVICE void ClaimRegistersUpTo() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_WGMMA_CUH_
