// A block starts before the previous kernel has ended, and that kernel seldom writes the lengths or
// the page table. So the block plans from what they hold, and checks once it may trust memory.
#ifndef SRC_CUDA_DECODE_GUESS_CUH_
#define SRC_CUDA_DECODE_GUESS_CUH_

#include <cstdint>

#include "src/cuda/codecs/tile_ring.cuh"
#include "src/cuda/decode/params.h"
#include "src/cuda/device/shared_memory.cuh"
#include "src/cuda/softmax/sequence.cuh"

namespace kvfold::cuda {

// Each thread looks after one sequence and one page. The block reads lengths from a copy, as they
// may change under it. That lies in the rings, and lasts until they start.
class Guess {
 public:
  struct Inputs {
    Lengths lengths;
    int32_t page;
  };

  KVFOLD_DEVICE Guess(const DecodeParams& params, uint32_t shared)
      : call_(params.call), address_(shared + params.rings_offset), open_(params.guesses) {
    if (open_) lengths_ = Read().lengths;
  }

  KVFOLD_DEVICE bool IsOpen() const { return open_; }

  KVFOLD_DEVICE void ShareLengths() const {
    if (open_) CopyOf(static_cast<int>(threadIdx.x)) = lengths_;
  }

  KVFOLD_DEVICE Lengths Of(int sequence) const {
    return open_ ? CopyOf(sequence) : Lengths::Read(call_, sequence);
  }

  KVFOLD_DEVICE void Add(PageEntry entry) { entry_ = entry; }

  // What this thread's inputs hold now. Nothing waits for the loads.
  KVFOLD_DEVICE Inputs Read() const {
    return {Lengths::Read(call_, min(static_cast<int>(threadIdx.x), call_.batch - 1)),
            entry_.place == nullptr ? 0 : *entry_.place};
  }

  // The whole block calls this.
  KVFOLD_DEVICE bool Held(const Inputs& truth) const {
    const bool wrong = AnyOf(lengths_.Differs(truth.lengths), entry_.page != truth.page);
    // The vote tells the compiler that warps stay converged, which the whole kernel gains from.
    return !Any(__syncthreads_or(wrong ? 1 : 0) != 0);
  }

  KVFOLD_DEVICE void Close() {
    open_ = false;
    lengths_ = {};
    entry_ = {};
  }

 private:
  KVFOLD_DEVICE Lengths& CopyOf(int sequence) const {
    return Shared<Lengths>(address_ + sequence * sizeof(Lengths));
  }

  const AttendCall& call_;
  uint32_t address_;
  bool open_;
  Lengths lengths_ = {};
  PageEntry entry_ = {};
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_GUESS_CUH_
