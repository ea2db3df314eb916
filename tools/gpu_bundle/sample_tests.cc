// One test of each outcome, for gpu_bundle_test.py to pick from with --gtest_filter.

#include <fstream>

#include "gtest/gtest.h"

namespace {

TEST(Sample, ReadsData) { EXPECT_TRUE(std::ifstream("goldens/data.bin").good()); }
TEST(Sample, Fails) { FAIL(); }
TEST(Sample, Skips) { GTEST_SKIP(); }

}  // namespace
