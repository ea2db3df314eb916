#include "kvfold/health.h"

#include "kvfold/context.h"
#include "kvfold/kvfold.h"
#include "src/c_api/arguments.h"
#include "src/c_api/errors.h"
#include "src/core/status_macros.h"

namespace kvfold::c_api {

static_assert(sizeof(kvfold_health) == sizeof(Health));
static_assert(KVFOLD_FAULT_SLOT == int{Health::kBadSlot});
static_assert(KVFOLD_FAULT_PAGE == int{Health::kBadPage});
static_assert(KVFOLD_FAULT_LENGTH == int{Health::kBadLength});
static_assert(KVFOLD_FAULT_QUERY_STARTS == int{Health::kBadQueryStarts});
static_assert(KVFOLD_FAULT_SCALE == int{Health::kBadScale});

extern "C" {

kvfold_status kvfold_read_health(const kvfold_context* context, kvfold_health* health) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("health", health));
    KVFOLD_ASSIGN_OR_RETURN(const Context where, ToContext(context));
    KVFOLD_ASSIGN_OR_RETURN(const Health found, ReadHealth(where));
    *health = {.saturated_vectors = found.saturated_vectors, .faults = found.faults};
    return absl::OkStatus();
  });
}

kvfold_status kvfold_check_faults(const kvfold_health* health) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("health", health));
    return CheckFaults({.faults = health->faults});
  });
}

}  // extern "C"
}  // namespace kvfold::c_api
