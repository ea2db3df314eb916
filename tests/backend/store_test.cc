// Store against the reference encoder, and Load against the reference decoder.
#include "kvfold/store.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "src/format/codec_table.h"
#include "src/format/floats.h"
#include "tests/backend/cases.h"
#include "tests/support/accuracy.h"
#include "tests/support/distortion.h"
#include "tests/support/harness.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

// Cases that mean the same for both directions.
class Transfer : public testing::TestWithParam<Operation> {
 protected:
  static absl::Status Run(const StoreCase& c) {
    return GetParam() == Operation::kStore ? TestStore(c) : TestLoad(c);
  }
};
INSTANTIATE_TEST_SUITE_P(Store, Transfer, testing::Values(Operation::kStore));
INSTANTIATE_TEST_SUITE_P(Load, Transfer, testing::Values(Operation::kLoad));

TEST_P(Transfer, EveryPair) {
  for (const std::string& format : AllFormats()) {
    ExpectOk(Run({.cache = {.format = format}}));
    ExpectOk(Run({.cache = {.format = format, .head_dim = 127}, .tokens = 5, .portable = true}));
  }
}

TEST_P(Transfer, HeadDimsAndInputTypes) {
  for (const std::string& format : CoveringFormats()) {
    for (const int dim : kHeadDims) {
      for (const DType dtype : kFloatTypes) {
        ExpectOk(Run({.cache = {.format = format, .head_dim = dim}, .tokens = 5, .dtype = dtype}));
      }
    }
  }
}

TEST_P(Transfer, StridesOfCacheAndRows) {
  for (int i = 0; const std::string& format : CoveringFormats()) {
    for (const Arrangement arrangement : AllArrangements()) {
      for (const RowPlacement rows : kRowPlacements) {
        ++i;
        ExpectOk(Run({.cache = {.format = format, .page_size = 4, .arrangement = arrangement},
                      .tokens = 6,
                      .dtype = Cycle(kFloatTypes, i),
                      .slot_type = i % 5 < 2 ? DType::kI32 : DType::kI64,
                      .rows = rows,
                      .consecutive_slots = i % 7 < 4}));
      }
    }
  }
}

TEST_P(Transfer, NumbersOfTokensHeadsAndPages) {
  struct Size {
    int tokens;
    int heads;
    int page_size;
  };
  for (const std::string format : {"turboquant_k8v4", "turboquant_3bit_nc", "f16/turbo3"}) {
    for (const Size size : std::to_array<Size>(
             {{0, 2, 16}, {1, 1, 1}, {3, 33, 3}, {64, 8, 16}, {65, 3, 528}, {2051, 2, 7}})) {
      ExpectOk(
          Run({.cache = {.format = format, .kv_heads = size.heads, .page_size = size.page_size},
               .tokens = size.tokens,
               .consecutive_slots = size.tokens % 2 == 1}));
    }
  }
}

TEST_P(Transfer, ScalesPerTensorAndPerHead) {
  for (const std::string& format : FormatsWithScales()) {
    for (const DType dtype : kFloatTypes) {
      ExpectOk(Run({.cache = {.format = format, .key_scales = {0.25F}, .value_scales = {0.5F}},
                    .dtype = dtype}));
      ExpectOk(
          Run({.cache = {.format = format, .key_scales = {0.3F, 7}, .value_scales = {3, 0.01F}},
               .dtype = dtype}));
    }
  }
}

// Their rows are NaN, as an engine's padding may be.
TEST_P(Transfer, NegativeSlotsAreSkipped) {
  for (const std::string& format : CoveringFormats()) {
    for (const DType slot_type : {DType::kI32, DType::kI64}) {
      for (const int every : {1, 3}) {
        ExpectOk(Run({.cache = {.format = format}, .slot_type = slot_type, .skip_every = every}));
      }
    }
  }
}

TEST_P(Transfer, DegenerateVectors) {
  const auto edit = [](Part /*part*/, int token, int /*head*/, std::span<float> x) {
    constexpr std::array kConstants = {0.0F, -0.0F, 1.0F, -3.25F};
    if (token < 4) std::ranges::fill(x, kConstants[token]);
    if (token == 4) std::ranges::fill(x.first(x.size() - 1), 0);
    if (token == 5) std::ranges::fill(x.subspan(32), 0);
    for (int i = 0; i < std::ssize(x); ++i) {
      if (token == 6) x[i] = i % 2 == 0 ? 2 : -2;  // Two peaks of one magnitude.
      if (token == 7) x[i] = std::fabs(x[i]) + 5;  // Zero lies outside the range.
      if (token == 8) x[i] = -std::fabs(x[i]) - 5;
      if (token == 9) x[i] = static_cast<float>(i % 31) / 2;  // Halfway between levels.
      if (token == 10) x[i] *= 1e-6F;                         // The scale is subnormal in f16.
      if (token == 11) x[i] *= 1e-15F;
    }
  };
  for (const std::string& format : CoveringFormats()) {
    for (const int dim : {64, 127, 256}) {
      ExpectOk(Run({.cache = {.format = format, .head_dim = dim},
                    .tokens = 12,
                    .dtype = DType::kF32,
                    .edit = edit}));
    }
  }
}

TEST(Store, EveryFiniteF16AsAnElement) {
  constexpr int kFinite = 0x7C00;
  const auto edit = [](Part /*part*/, int token, int head, std::span<float> x) {
    for (int i = 0; i < 128; ++i) x[i] = HalfToFloat(head << 15 | (token * 128 + i));
  };
  for (const std::string format : {"fp8", "fp8_e5m2", "fp8_e4b15/bf16", "f16"}) {
    for (const DType dtype : {DType::kF16, DType::kF32}) {
      ExpectOk(TestStore(
          {.cache = {.format = format}, .tokens = kFinite / 128, .dtype = dtype, .edit = edit}));
    }
  }
}

TEST(Store, K8v4KeysAreE4m3OnEveryArchitecture) {
  constexpr uint8_t kEightInE4m3 = 0b0'1010'000;
  for (const bool portable : {false, true}) {
    StoreProblem problem({.portable = portable, .edit = [](Part, int, int, std::span<float> x) {
                            std::ranges::fill(x, 8);
                          }});
    ExpectOk(problem.Store());
    ExpectOk(problem.CheckStore());
    const auto key = problem.cache().Vector(Part::kKey, problem.slots()[0], 0);
    EXPECT_EQ(std::ranges::count(key, kEightInE4m3), 128);
  }
}

TEST(Store, CodebooksGiveThePapersDistortion) {
  for (const Codec codec : Codec::All()) {
    const CodecRow& row = kCodecTable[codec.index()];
    if (!IsRotated(row.family)) continue;
    const StoreCase c = {.cache = {.format = std::string(row.name) + "/f16", .kv_heads = 1},
                         .tokens = 400};
    StoreProblem problem(c);
    ExpectOk(problem.Store());
    ExpectOk(problem.CheckStore());
    ExpectOk(problem.Load());
    ExpectOk(problem.CheckLoad());
    double mean = 0;
    for (int token = 0; token < c.tokens; ++token) {
      const std::vector<float> key = problem.inputs().Get(Part::kKey, token, 0);
      const double error = RelativeError(problem.loaded().Get(Part::kKey, token, 0),
                                         std::vector<double>(key.begin(), key.end()));
      mean += error * error / c.tokens;
    }
    EXPECT_NEAR(mean / PaperDistortion(row.bits), 1, kDistortionTolerance) << row.name;
  }
}

TEST(Load, EveryFp8Code) {
  for (const std::string format : {"fp8", "fp8_e5m2", "fp8_e4b15/fp8_e4m3"}) {
    StoreProblem problem(
        {.cache = {.format = format, .head_dim = 256, .kv_heads = 1}, .tokens = 1});
    TestCache& cache = problem.cache();
    for (const Part part : kParts) {
      const std::span<uint8_t> codes = cache.Vector(part, problem.slots()[0], 0);
      std::iota(codes.begin(), codes.end(), 0);
    }
    cache.Upload();
    ExpectOk(problem.Load());
    RecordRun(Operation::kLoad, cache.format());
    for (Array& array : problem.loaded().arrays()) array.Download();
    WorstError worst("codes", 0);
    for (const Part part : kParts) {
      const std::vector<float> loaded = problem.loaded().Get(part, 0, 0);
      for (int code = 0; code < 256; ++code) {
        const float want = Fp8ToFloat(cache.layout(part).family, code);
        worst.Add(
            std::isnan(want) && std::isnan(loaded[code]) ? 0 : AbsoluteError(loaded[code], want),
            [&] { return std::to_string(code); });
      }
    }
    ExpectOk(Labelled(format, worst.status()));
  }
}

// Every other token is ordinary, so that a count or a scale that leaks to a neighbour shows.
void MakeHuge(Part /*part*/, int token, int head, std::span<float> x) {
  constexpr float kInf = std::numeric_limits<float>::infinity();
  constexpr std::array kOutliers = {-125000.0F, 449.0F, 60000.0F, 6e5F, -9e6F, 3e38F, -kInf};
  const int kind = token / 2;
  if (token % 2 == 1) return;
  if (kind < std::ssize(kOutliers)) {
    x[head == 0 ? 0 : x.size() - 1] = kOutliers[kind];
    return;
  }
  // The first gives a norm of 1e5, though each element fits in f16.
  const float size =
      kind == std::ssize(kOutliers) ? 1e5F / std::sqrt(static_cast<float>(x.size())) : 1e38F;
  for (float& element : x) element = std::copysign(size, element);
}

TEST(StoreExtremes, HugeVectorsSaturateAndAreCounted) {
  for (const std::string& format : CoveringFormats()) {
    for (const int dim : {80, 128, 384}) {
      for (const DType dtype : {DType::kBf16, DType::kF32}) {
        ExpectOk(TestStore({.cache = {.format = format, .head_dim = dim, .value_scales = {0.5F}},
                            .tokens = 18,
                            .dtype = dtype,
                            .edit = MakeHuge}));
      }
    }
  }
}

TEST(StoreExtremes, CountsAddUpAndAreOptional) {
  StoreProblem problem({.tokens = 1, .edit = MakeHuge});  // Both heads' keys and values saturate.
  TokenRows& inputs = problem.inputs();
  ExpectOk(Store(problem.cache().view(), inputs.tensor(Part::kKey), inputs.tensor(Part::kValue),
                 problem.slot_tensor()));
  ExpectOk(problem.Store());
  ExpectOk(problem.Store());
  ExpectOk(problem.context().CheckHealth({.saturated_vectors = 8}));
  RecordRun(Operation::kStore, problem.cache().format());
}

TEST(StoreExtremes, NanStaysInItsBlock) {
  const auto edit = [](Part part, int token, int head, std::span<float> x) {
    if (token % 3 == static_cast<int>(part) && head == 0) x[token * 37 % x.size()] = NAN;
  };
  for (const std::string& format : CoveringFormats()) {
    for (int i = 0; const int dim : {64, 127, 256}) {
      ExpectOk(TestStore(
          {.cache = {.format = format, .head_dim = dim}, .dtype = kFloatTypes[i++], .edit = edit}));
    }
  }
}

}  // namespace
}  // namespace kvfold::test
