// Early returns for absl::Status, which Abseil itself does not ship.
#ifndef SRC_CORE_STATUS_MACROS_H_
#define SRC_CORE_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define KVFOLD_RETURN_IF_ERROR(expression)                                  \
  do {                                                                      \
    if (absl::Status failure = (expression); !failure.ok()) return failure; \
  } while (false)

#define KVFOLD_JOIN_TOKENS(a, b) a##b
#define KVFOLD_JOIN(a, b) KVFOLD_JOIN_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define KVFOLD_ASSIGN_OR_RETURN(target, expression)                                         \
  auto KVFOLD_JOIN(result_, __LINE__) = (expression);                                       \
  if (!KVFOLD_JOIN(result_, __LINE__).ok()) return KVFOLD_JOIN(result_, __LINE__).status(); \
  target = *std::move(KVFOLD_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

#endif  // SRC_CORE_STATUS_MACROS_H_
