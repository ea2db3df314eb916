// What planners know about a GPU. It needs no CUDA, so plans for any GPU can be tested anywhere.
#ifndef SRC_CUDA_RUNTIME_GPU_H_
#define SRC_CUDA_RUNTIME_GPU_H_

namespace kvfold::cuda {

struct Gpu {
  int multiprocessors;
  int shared_bytes;  // The most that one block can have.
  // The architecture that the running code was compiled for, such as 80, which may be older than
  // the card.
  int code_arch;
  bool code_has_warpgroups;  // Only sm_90a's machine code does.
  bool portable;

  constexpr bool HasSm90Features() const { return code_arch >= 90 && !portable; }
  constexpr bool HasWarpgroups() const { return code_has_warpgroups && !portable; }
  // What keeps a block alone on its multiprocessor. Launched early, two could otherwise share one
  // and leave another idle.
  constexpr int ExclusiveSharedBytes() const { return shared_bytes / 2 + 1024; }
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_RUNTIME_GPU_H_
