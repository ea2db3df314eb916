// The formats, shapes and kinds of batch that the back-end tests walk.
#ifndef TESTS_BACKEND_CASES_H_
#define TESTS_BACKEND_CASES_H_

#include <array>
#include <ostream>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/attend_case.h"

namespace kvfold::test {

std::vector<std::string> AllFormats();
// The presets and the other formats that people use most, which may have kernels of their own.
std::vector<std::string> PopularFormats();
// Those, and enough more to put every codec on each side that it encodes.
std::vector<std::string> CoveringFormats();
std::vector<std::string> FormatsWithScales();

inline constexpr std::array kHeadDims = {32,  33,  40,  64,  80,  96,  127,
                                         128, 160, 192, 256, 384, 511, 512};

// Walks a list round and round, to vary a detail without multiplying the cases.
template <typename Choices>
auto Cycle(const Choices& choices, int index) {
  return choices[index % std::size(choices)];
}

// What an engine asks of one call.
enum class Step { kDecode, kDraft, kPrefill, kTailDecode, kTailPrefill };

inline void PrintTo(Step step, std::ostream* out) { *out << "step " << static_cast<int>(step); }

// Gives each sequence the queries and tail of that step. Under prefill, the first has a long chunk
// if its length allows.
AttendCase MakeCase(Step step, const CacheSpec& cache, const std::vector<int>& lengths);

class StepTest : public testing::TestWithParam<Step> {
 protected:
  static AttendCase Case(const CacheSpec& cache, const std::vector<int>& lengths) {
    return MakeCase(GetParam(), cache, lengths);
  }
};

// The names start with the kind of kernel, for filters.
#define KVFOLD_FOR_CACHED_STEPS(Suite)                                         \
  INSTANTIATE_TEST_SUITE_P(Decode, Suite, testing::Values(Step::kDecode));     \
  INSTANTIATE_TEST_SUITE_P(DecodeDraft, Suite, testing::Values(Step::kDraft)); \
  INSTANTIATE_TEST_SUITE_P(Prefill, Suite, testing::Values(Step::kPrefill))
#define KVFOLD_FOR_ALL_STEPS(Suite)                                                \
  KVFOLD_FOR_CACHED_STEPS(Suite);                                                  \
  INSTANTIATE_TEST_SUITE_P(TailDecode, Suite, testing::Values(Step::kTailDecode)); \
  INSTANTIATE_TEST_SUITE_P(TailPrefill, Suite, testing::Values(Step::kTailPrefill))

}  // namespace kvfold::test

#endif  // TESTS_BACKEND_CASES_H_
