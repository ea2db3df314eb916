// Copies and launches that overlap other work. What needs sm_90 does nothing before it; the host
// never asks for it there.
#ifndef SRC_CUDA_DEVICE_ASYNC_CUH_
#define SRC_CUDA_DEVICE_ASYNC_CUH_

#include <cstddef>
#include <cstdint>

#include "src/cuda/device/math.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define KVFOLD_FROM_SM90(...) __VA_ARGS__
#else
#define KVFOLD_FROM_SM90(...)
#endif

namespace kvfold::cuda {

// Copies 16 aligned bytes, past L1.
KVFOLD_DEVICE void CopyPiece(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source)
               : "memory");
}

inline constexpr int kAlternatePiecesBytes = 160;

// Copies every other piece of so many bytes, as far as they start below `bytes`. Written in C++,
// each would get a branch and an address of its own.
KVFOLD_DEVICE void CopyAlternatePieces(uint32_t destination, const void* source, int bytes) {
#define KVFOLD_PIECE(at) \
  "setp.gt.s32 p, %2, " #at "; @p cp.async.cg.shared.global [%0+" #at "], [%1+" #at "], 16;"
  asm volatile("{ .reg .pred p;" KVFOLD_PIECE(0) KVFOLD_PIECE(32) KVFOLD_PIECE(64) KVFOLD_PIECE(96)
                   KVFOLD_PIECE(128) "}" ::"r"(destination),
               "l"(source), "r"(bytes)
               : "memory");
#undef KVFOLD_PIECE
}

// A thread's CopyPiece calls since its last EndPieces are a group.
KVFOLD_DEVICE void EndPieces() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of them but the last kPending.
template <int kPending>
KVFOLD_DEVICE void AwaitPieces() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Asks for a row of a tensor ahead of its use.
KVFOLD_DEVICE void PrefetchRow(const std::byte* row, int bytes) {
#pragma unroll 1
  for (int i = 0; i < bytes; i += 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + i));
}

// An mbarrier in shared memory. libcu++'s would hide its phase, which rings track themselves.
struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  KVFOLD_DEVICE void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  KVFOLD_DEVICE void Arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives, and holds the phase open until this thread's CopyPiece calls have landed.
  KVFOLD_DEVICE void ArriveAfterPieces() const {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address) : "memory");
    Arrive();
  }

  // Arrives, and holds the phase open until bulk copies have brought this many bytes.
  KVFOLD_DEVICE void ArriveExpecting([[maybe_unused]] int bytes) const {
    KVFOLD_FROM_SM90(
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address),
                     "r"(bytes) : "memory");)
  }

  KVFOLD_DEVICE void Wait(uint32_t parity) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define KVFOLD_POLL "try_wait"
#else
#define KVFOLD_POLL "test_wait"
#endif
    asm volatile("{ .reg .pred done; poll: mbarrier." KVFOLD_POLL
                 ".parity.shared.b64 done, [%0], %1; @!done bra poll; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
#undef KVFOLD_POLL
  }
};

// createpolicy's word for evict_first: what is read once must not push everything else out of L2.
inline constexpr uint64_t kReadOnce = 0x12F0000000000000;

// Addresses and size are multiples of 16.
KVFOLD_DEVICE void CopyBulk([[maybe_unused]] uint32_t destination,
                            [[maybe_unused]] const void* source, [[maybe_unused]] int bytes,
                            [[maybe_unused]] Barrier barrier) {
  KVFOLD_FROM_SM90(asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                                ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(destination),
                                "l"(source), "r"(bytes), "r"(barrier.address),
                                "l"(kReadOnce) : "memory");)
}

// Brings what CopyBulk will be asked for as far as L2, where later writes still reach it.
KVFOLD_DEVICE void PrefetchBulk([[maybe_unused]] const void* source, [[maybe_unused]] int bytes) {
  KVFOLD_FROM_SM90(
      asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source),
                   "r"(bytes), "l"(kReadOnce));)
}

// Orders this thread's writes to shared memory before later bulk copies and wgmma reads.
KVFOLD_DEVICE void FenceAsync() {
  KVFOLD_FROM_SM90(asm volatile("fence.proxy.async.shared::cta;" :: : "memory");)
}

// Lets the next kernel of the stream be launched as soon as there is room for it.
KVFOLD_DEVICE void AllowNextKernel() {
  KVFOLD_FROM_SM90(asm volatile("griddepcontrol.launch_dependents;" :: : "memory");)
}

// A kernel may be launched before its predecessor ends, and must call this before it writes global
// memory or trusts what it reads there.
KVFOLD_DEVICE void AwaitPreviousKernelOnly() {
  KVFOLD_FROM_SM90(asm volatile("griddepcontrol.wait;" :: : "memory");)
}

KVFOLD_DEVICE void AwaitPreviousKernel() {
  AwaitPreviousKernelOnly();
  AllowNextKernel();
}

// __syncthreads for some of a block's warps. Barrier 0 is the whole block's.
KVFOLD_DEVICE void SyncWarps(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

// SyncWarps that also tells whether the flag was set in any of their threads.
KVFOLD_DEVICE bool SyncWarpsAny(int barrier, int warps, bool flag) {
  uint32_t any = flag ? 1 : 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "+r"(any)
      : "r"(barrier), "r"(warps * 32)
      : "memory");
  return any != 0;
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_ASYNC_CUH_
