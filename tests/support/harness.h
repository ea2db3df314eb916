// The device under test, short failure reports, and the record of what each test ran.
#ifndef TESTS_SUPPORT_HARNESS_H_
#define TESTS_SUPPORT_HARNESS_H_

#include <source_location>
#include <string_view>

#include "absl/status/status.h"
#include "kvfold/format.h"
#include "kvfold/tensor.h"

namespace kvfold::test {

// The body of a main. Without that device it fails, so that no run passes by skipping.
int RunTests(Device device, int argc, char** argv);

Device TestDevice();

// Fails the test unless `status` is OK. Only a test's first few failures are printed, so that a
// fault met by hundreds of cases leaves a readable log.
void ExpectOk(const absl::Status& status,
              std::source_location where = std::source_location::current());

// For set-up: like StatusOr::value(), an error ends the test.
void RequireOk(const absl::Status& status);

// What a judge returns when a result is wrong.
absl::Status Mismatch(std::string_view cause);

// The same status, with its message after `label`.
absl::Status Labelled(std::string_view label, const absl::Status& status);

enum class Operation { kStore, kLoad, kDecode, kPrefill, kMerge };

// Adds to the test's properties `operations` and `formats`, from which the matrices are generated.
// They are read as a product, so a test must run each of its operations on each of its formats.
void RecordRun(Operation operation);
void RecordRun(Operation operation, Format format);

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_HARNESS_H_
