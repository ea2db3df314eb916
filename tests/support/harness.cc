#include "tests/support/harness.h"

#include <array>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "kvfold/buffer.h"

namespace kvfold::test {
namespace {

constexpr int kPrintedFailures = 3;

struct Tally {
  int checks = 0;
  int failures = 0;
  std::set<std::string> operations;
  std::set<std::string> formats;
};

Device test_device = Device::Cpu();
std::mutex tally_mutex;
Tally tally;  // Of the running test.

class TallyListener : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& /*info*/) override {
    if (tally.failures > kPrintedFailures) {
      std::cout << tally.failures << " of " << tally.checks << " checks failed.\n";
    }
    if (!tally.operations.empty()) {
      testing::Test::RecordProperty("operations", absl::StrJoin(tally.operations, ","));
      testing::Test::RecordProperty("formats", absl::StrJoin(tally.formats, ","));
    }
    tally = {};
  }
};

}  // namespace

int RunTests(Device device, int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const absl::StatusOr<std::string> name = DeviceName(device);
  if (!name.ok()) {
    std::cerr << "These tests cannot run: " << name.status().message() << "\n";
    return EXIT_FAILURE;
  }
  test_device = device;
  std::cout << "Device: " << *name << "\n";
  testing::Test::RecordProperty("device", *name);
  testing::UnitTest::GetInstance()->listeners().Append(new TallyListener);
  return RUN_ALL_TESTS();
}

Device TestDevice() { return test_device; }

void ExpectOk(const absl::Status& status, std::source_location where) {
  const std::scoped_lock lock(tally_mutex);
  ++tally.checks;
  if (status.ok() || ++tally.failures > kPrintedFailures) return;
  ADD_FAILURE_AT(where.file_name(), static_cast<int>(where.line())) << status.message();
}

void RequireOk(const absl::Status& status) {
  if (!status.ok()) throw absl::BadStatusOrAccess(status);
}

absl::Status Mismatch(std::string_view cause) { return absl::InternalError(cause); }

absl::Status Labelled(std::string_view label, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(label, ": ", status.message())};
}

void RecordRun(Operation operation) {
  constexpr std::array kNames = {"store", "load", "decode", "prefill", "merge"};
  const std::scoped_lock lock(tally_mutex);
  tally.operations.insert(kNames[static_cast<int>(operation)]);
}

void RecordRun(Operation operation, Format format) {
  RecordRun(operation);
  const std::scoped_lock lock(tally_mutex);
  tally.formats.insert(format.PairName());
}

}  // namespace kvfold::test
