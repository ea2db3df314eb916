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
  bool portable;

  constexpr bool HasSm90Features() const { return code_arch >= 90 && !portable; }
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_RUNTIME_GPU_H_
