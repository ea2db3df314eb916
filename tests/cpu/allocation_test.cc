#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

#include "gtest/gtest.h"
#include "kvfold/attend.h"
#include "kvfold/store.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/store_problem.h"

namespace {

std::atomic<int> allocations = 0;

}  // namespace

// Not inlined, or the compiler would see free() meet a pointer from new.
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes == 0 ? 1 : bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace kvfold::test {
namespace {

// The first call may make the thread pool.
template <class Call>
void ExpectNoAllocationOnceWarm(const Call& call) {
  ASSERT_TRUE(call().ok());
  const int before = allocations;
  ASSERT_GT(before, 0);
  ASSERT_TRUE(call().ok());
  EXPECT_EQ(allocations, before);
}

TEST(Allocation, NoneInAttend) {
  AttendProblem problem({.cache = {.format = "turboquant_3bit_nc"},
                         .sequences = {{.length = 5000}, {.length = 200, .queries = 40}},
                         .sinks = true,
                         .tail = Tail::kNewTokens,
                         .distinct_pages = 8});
  RequireOk(problem.Run());
  const CacheView cache = problem.cache().view();
  const AttendArgs args = problem.args();
  ExpectNoAllocationOnceWarm([&] { return Attend(cache, args, problem.context().get()); });
}

TEST(Allocation, NoneInStoreOrLoad) {
  StoreProblem problem({.cache = {.format = "turboquant_3bit_nc"}, .tokens = 600});
  const CacheView cache = problem.cache().view();
  const Context& context = problem.context().get();
  const Tensor keys = problem.loaded().tensor(Part::kKey);
  const Tensor values = problem.loaded().tensor(Part::kValue);
  const Tensor& slots = problem.slot_tensor();
  ExpectNoAllocationOnceWarm([&] { return Store(cache, keys, values, slots, context); });
  ExpectNoAllocationOnceWarm([&] { return Load(cache, slots, keys, values, context); });
}

}  // namespace
}  // namespace kvfold::test
