// Chooses a decode kernel and its launch from shapes alone, so that a captured graph stays right
// whatever the lengths become.
#ifndef SRC_CUDA_DECODE_PLAN_H_
#define SRC_CUDA_DECODE_PLAN_H_

#include <string>

#include "src/core/calls.h"
#include "src/cuda/decode/params.h"
#include "src/cuda/runtime/gpu.h"
#include "src/cuda/runtime/kernel.h"

namespace kvfold::cuda {

struct DecodePlan {
  int variant;
  LaunchShape launch;
  DecodeParams params;

  std::string Name() const;
};

DecodePlan PlanDecode(const AttendCall& call, int max_queries, const Gpu& gpu);

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_PLAN_H_
