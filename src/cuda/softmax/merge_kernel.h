#ifndef SRC_CUDA_SOFTMAX_MERGE_KERNEL_H_
#define SRC_CUDA_SOFTMAX_MERGE_KERNEL_H_

#include "src/core/calls.h"
#include "src/cuda/runtime/kernel.h"

namespace kvfold::cuda {

inline constexpr int kMergeWarps = 8;  // Each merges one row.

Kernel<MergeCall> GetMergeKernel();

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_MERGE_KERNEL_H_
