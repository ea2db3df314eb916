// A Context with its own health counters and workspace.
#ifndef TESTS_SUPPORT_TEST_CONTEXT_H_
#define TESTS_SUPPORT_TEST_CONTEXT_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "kvfold/attend.h"
#include "kvfold/cache_view.h"
#include "kvfold/context.h"
#include "kvfold/health.h"
#include "tests/support/array.h"

namespace kvfold::test {

class TestContext {
 public:
  explicit TestContext(bool portable = false, int threads = 0);

  Context& get() { return context_; }
  Array& workspace() { return workspace_.value(); }
  // Of the latest plan.
  const std::string& kernel() const { return kernel_; }

  // Makes a workspace of exactly the planned size, full of poison.
  absl::Status Plan(const CacheView& cache, const AttendArgs& args);
  absl::Status PlanAndAttend(const CacheView& cache, const AttendArgs& args);

  // Waits for the device, compares the counters, and zeroes them.
  absl::Status CheckHealth(const Health& expected = {});

 private:
  Array health_;
  std::optional<Array> workspace_;
  Context context_;
  std::string kernel_;
};

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_TEST_CONTEXT_H_
