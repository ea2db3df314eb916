// Draws whole cases, for the property tests.
#ifndef TESTS_BACKEND_RANDOM_CASES_H_
#define TESTS_BACKEND_RANDOM_CASES_H_

#include <cstdint>

#include "tests/backend/cases.h"
#include "tests/support/attend_case.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {

StoreCase DrawStoreCase(uint64_t seed);
AttendCase DrawAttendCase(Step step, uint64_t seed);

}  // namespace kvfold::test

#endif  // TESTS_BACKEND_RANDOM_CASES_H_
