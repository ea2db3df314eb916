// Seeded calls of Store and Load, and their judge.
#ifndef TESTS_SUPPORT_STORE_PROBLEM_H_
#define TESTS_SUPPORT_STORE_PROBLEM_H_

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kvfold/tensor.h"
#include "tests/support/array.h"
#include "tests/support/test_cache.h"
#include "tests/support/test_context.h"

namespace kvfold::test {

// Where the tokens' keys and values lie.
enum class RowPlacement { kDense, kFusedQkv, kUnaligned, kHeadMajor };
inline constexpr std::array kRowPlacements = {RowPlacement::kDense, RowPlacement::kFusedQkv,
                                              RowPlacement::kUnaligned, RowPlacement::kHeadMajor};

struct StoreCase {
  CacheSpec cache = {};
  int tokens = 21;
  DType dtype = DType::kBf16;  // Load always gives f32.
  DType slot_type = DType::kI64;
  RowPlacement rows = RowPlacement::kDense;
  bool consecutive_slots = false;  // Otherwise they are shuffled.
  int skip_every = 0;              // Every such token has a negative slot, and a row of NaN.
  bool portable = false;
  int threads = 0;
  uint64_t seed = 1;
  // May change each vector after it is drawn.
  std::function<void(Part, int token, int head, std::span<float>)> edit = {};
};

std::string Describe(const StoreCase& c);

// Keys and values of shape [tokens, kv_heads, head_dim].
class TokenRows {
 public:
  TokenRows(const StoreCase& c, DType dtype);

  Tensor tensor(Part part) const;
  // These use the host's copy alone.
  std::vector<float> Get(Part part, int token, int head) const;
  void Set(Part part, int token, int head, std::span<const float> vector);
  std::span<Array> arrays() { return arrays_; }

 private:
  int ArrayOf(Part part) const;
  int FirstHead(Part part) const;
  int64_t RowOf(Part part, int token, int head) const;

  int heads_;
  std::vector<Array> arrays_;
};

class StoreProblem {
 public:
  explicit StoreProblem(const StoreCase& c);

  TestCache& cache() { return cache_; }
  TestContext& context() { return context_; }
  TokenRows& inputs() { return inputs_; }
  TokenRows& loaded() { return loaded_; }
  const std::vector<int64_t>& slots() const { return slots_; }
  const Tensor& slot_tensor() const { return slot_array_.tensor(); }
  void SetSlot(int token, int64_t slot);
  // Fills the cache with the reference encoder instead of Store.
  void StoreByReference();

  // These return what the library does.
  absl::Status Store();
  absl::Status Load();

  // The named slots hold the reference's bytes, no other byte changed, and the count of saturated
  // vectors is right. It leaves the host's copy of the cache as the device has it.
  absl::Status CheckStore(uint64_t faults = 0);
  // The rows are what the host's copy of the cache holds: zeros for a negative slot, and NaN for
  // one beyond the cache.
  absl::Status CheckLoad(uint64_t faults = 0);

 private:
  bool IsInCache(int64_t slot) const { return 0 <= slot && slot < num_slots_; }
  void ForEachVector(const std::function<void(Part, int token, int head)>& visit) const;
  absl::Status CompareCache(uint64_t faults);
  absl::Status CompareLoaded(uint64_t faults);

  StoreCase case_;
  int num_slots_;
  TestCache cache_;
  TestContext context_;
  TokenRows inputs_;
  TokenRows loaded_;
  std::vector<int64_t> slots_;
  Array slot_array_;
};

// Each runs the case and judges it.
absl::Status TestStore(const StoreCase& c);
absl::Status TestLoad(const StoreCase& c);

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_STORE_PROBLEM_H_
