// The CPU back end. Its calls cannot fail: the API has checked shapes and indices.
#ifndef SRC_CPU_BACKEND_H_
#define SRC_CPU_BACKEND_H_

#include <cstdint>
#include <string>

#include "src/core/calls.h"

namespace kvfold::cpu {

std::string ProcessorName();

void Store(const StoreCall& call, const Execution& execution);
void Load(const LoadCall& call, const Execution& execution);
void Merge(const MergeCall& call, const Execution& execution);

// These two read no tensor.
int64_t WorkspaceBytes(const AttendCall& call, const Execution& execution);
std::string KernelName(const AttendCall& call, const Execution& execution);

void Attend(const AttendCall& call, const Execution& execution);

}  // namespace kvfold::cpu

#endif  // SRC_CPU_BACKEND_H_
