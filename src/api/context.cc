#include "kvfold/context.h"

#include <array>
#include <cstdlib>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "src/api/lowering.h"
#include "src/api/tensor_checks.h"
#include "src/core/status_macros.h"
#include "src/cuda/backend.h"

namespace kvfold {

bool PortableByDefault() {
  static const bool portable = [] {
    const char* setting = std::getenv("KVFOLD_PORTABLE");
    return setting != nullptr && std::string_view(setting) == "1";
  }();
  return portable;
}

absl::StatusOr<Health> ReadHealth(const Context& context) {
  if (!context.health.has_value()) return BadArgument("health", "is missing from the context");
  const Device device = context.health->device;
  KVFOLD_ASSIGN_OR_RETURN(const Execution execution, Lower(context, device));
  if (device.is_cuda()) return cuda::ReadHealth(execution);
  return *execution.health;
}

absl::Status CheckFaults(const Health& health) {
  constexpr auto kCauses = std::to_array<std::pair<Health::Fault, std::string_view>>({
      {Health::kBadSlot, "slots: an entry lay beyond the cache"},
      {Health::kBadPage, "page_table: an entry lay outside the cache"},
      {Health::kBadLength, "seq_lens: a length was negative or more than page_table holds"},
      {Health::kBadQueryStarts, "query_starts or tail.starts: offsets fell or lay out of range"},
      {Health::kBadScale,
       "key_scale, value_scale or key_balance: a scale or gain was not positive and finite, or an "
       "offset was not finite"},
  });
  std::vector<std::string_view> causes;
  for (const auto& [fault, cause] : kCauses) {
    if ((health.faults & fault) != 0) causes.push_back(cause);
  }
  return causes.empty() ? absl::OkStatus()
                        : absl::InvalidArgumentError(absl::StrJoin(causes, "; "));
}

}  // namespace kvfold
