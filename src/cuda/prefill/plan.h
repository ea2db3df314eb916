// Chooses a prefill kernel and its launch from shapes alone.
#ifndef SRC_CUDA_PREFILL_PLAN_H_
#define SRC_CUDA_PREFILL_PLAN_H_

#include <optional>
#include <string>

#include "src/core/calls.h"
#include "src/cuda/prefill/params.h"
#include "src/cuda/runtime/gpu.h"
#include "src/cuda/runtime/kernel.h"

namespace kvfold::cuda {

struct PrefillPlan {
  int shape;
  LaunchShape launch;
  PrefillParams params;

  std::string Name() const;
};

// Nothing if no sequence can be long enough, or if no kernel fits the head size into this GPU's
// shared memory. The decode kernel then takes every sequence.
std::optional<PrefillPlan> PlanPrefill(const AttendCall& call, const Gpu& gpu);

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_PLAN_H_
