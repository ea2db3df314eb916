// Attention's options, query_starts and the exact tail.
#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backend/cases.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"

namespace kvfold::test {
namespace {

constexpr int kOptions = 5;
constexpr int kEveryOption = (1 << kOptions) - 1;

// Each is strong enough that ignoring it is far outside the tolerance.
AttendCase WithOptions(AttendCase c, int mask) {
  if ((mask & 1) != 0) c.window = 23;
  if ((mask & 2) != 0) c.softcap = 2;
  c.sinks = (mask & 4) != 0;
  c.alibi = (mask & 8) != 0;
  c.causal = (mask & 16) == 0;
  return c;
}

using Options = StepTest;
KVFOLD_FOR_ALL_STEPS(Options);

TEST_P(Options, EveryCombination) {
  for (int mask = 0; mask <= kEveryOption; ++mask) {
    const std::string format = Cycle(CoveringFormats(), mask);
    ExpectOk(TestAttend(WithOptions(Case({.format = format}, {75, 12}), mask)));
  }
}

TEST_P(Options, EachAppliesToEveryPopularFormat) {
  for (const std::string& format : PopularFormats()) {
    for (const int mask : {1, 2, 4, 8, 16, kEveryOption}) {
      ExpectOk(TestAttend(WithOptions(Case({.format = format, .kv_heads = 1}, {60, 12}), mask)));
    }
  }
}

// Pages wholly outside the window have the entry -1, and tokens outside it are poison.
TEST_P(Options, WindowsReadNothingOutside) {
  for (int i = 0; const int window :
                  {1, 2, 15, 16, 17, 64, 129, 299, 300, 301, std::numeric_limits<int>::max()}) {
    for (const bool causal : {true, false}) {
      AttendCase c = Case({.format = Cycle(PopularFormats(), i),
                           .kv_heads = 1,
                           .page_size = Cycle(std::array{16, 5, 64}, i)},
                          {300, 81});
      c.window = window;
      c.causal = causal;
      ExpectOk(TestAttend(c));
      ++i;
    }
  }
}

TEST_P(Options, WindowAtTheEndOfAVeryLongSequence) {
  AttendCase c = WithOptions(Case({.page_size = 256}, {(1 << 24) - 3, 70'000}), kEveryOption);
  c.window = 300;
  c.distinct_pages = 8;
  ExpectOk(TestAttend(c));
}

TEST_P(Options, AnyFiniteScale) {
  for (const float scale : {1.0F, 0.01F, 0.0F, -0.1F}) {
    for (const int mask : {0, kEveryOption}) {
      AttendCase c = WithOptions(Case({}, {70, 12}), mask);
      c.scale = scale;
      ExpectOk(TestAttend(c));
    }
  }
}

TEST_P(Options, CacheScalesPerTensorAndPerHead) {
  for (const std::string& format : FormatsWithScales()) {
    for (const CacheSpec& cache :
         {CacheSpec{.format = format, .key_scales = {0.25F}, .value_scales = {0.5F}},
          CacheSpec{.format = format, .key_scales = {3, 0.02F}, .value_scales = {0.01F, 5}}}) {
      ExpectOk(TestAttend(Case(cache, {70, 12})));
      ExpectOk(TestAttend(WithOptions(Case(cache, {70, 12}), kEveryOption)));
    }
  }
}

TEST_P(Options, PaddingRowsAreLeftAlone) {
  for (const int rows : {1, 5, 200}) {
    AttendCase c = Case({}, {70, 0, 12});
    c.padding_rows = rows;
    ExpectOk(TestAttend(c));
  }
}

TEST_P(Options, SequencesWithNoQuery) {
  for (const int idle_mask : {0b00110, 0b11100, 0b11110}) {
    AttendCase c = Case({}, {70, 50, 33, 20, 9});
    for (int i = 0; i < std::ssize(c.sequences); ++i) {
      if ((idle_mask >> i & 1) != 0) c.sequences[i].queries = 0;
    }
    ExpectOk(TestAttend(c));
    std::ranges::reverse(c.sequences);
    ExpectOk(TestAttend(c));
  }
}

TEST_P(Options, QueriesBeforeTheFirstKey) {
  for (const int mask : {0, 4, 16, 16 + 1, kEveryOption}) {
    AttendCase c = WithOptions(Case({}, {70, 40, 30}), mask);
    for (Sequence& sequence : c.sequences) sequence.length = std::max(0, sequence.queries - 2);
    ExpectOk(TestAttend(c));
  }
}

TEST(DecodeDraft, EveryCountWithEveryRatio) {
  for (int queries = 2; queries <= kMostDecodeQueries; ++queries) {
    for (const int group : {1, 2, 3, 4, 7, 8, 12}) {
      ExpectOk(
          TestAttend({.cache = {.format = Cycle(PopularFormats(), queries + group), .kv_heads = 1},
                      .group = group,
                      .sequences = {{65, queries}, {queries, queries}, {34, queries}}}));
    }
  }
}

TEST(DecodeDraft, OnlyPaddingRows) {
  ExpectOk(TestAttend({.sequences = {{70, 0}, {0, 0}}, .padding_rows = 2}));
}

// The shapes are those of plain decode, so only query_starts tells.
TEST(DecodeDraft, AsManyRowsAsSequences) {
  ExpectOk(TestAttend({.sequences = {{70, 0}, {40, 3}, {9, 0}, {33, 1}}}));
}

TEST(PrefillBatch, OneChunkAmongManyIdleSequences) {
  std::vector<Sequence> sequences(60, {5, 0});
  sequences[31] = {100, 50};
  ExpectOk(TestAttend({.sequences = sequences}));
}

// Decode, draft tokens, a fresh prompt and a continued one.
void ExpectEveryOrderWorks(Tail tail) {
  constexpr auto kKinds = std::to_array<Sequence>({{70, 1}, {41, 4}, {20, 20}, {75, 33}});
  std::array order = {0, 1, 2, 3};
  int i = 0;
  do {
    AttendCase c = {.cache = {.format = Cycle(CoveringFormats(), i), .kv_heads = 1}, .tail = tail};
    for (const int kind : order) c.sequences.push_back(kKinds[kind]);
    ExpectOk(TestAttend(WithOptions(c, i % 2 == 0 ? 0 : i)));
    ++i;
  } while (std::ranges::next_permutation(order).found);
}

TEST(PrefillBatch, MixedInEveryOrder) { ExpectEveryOrderWorks(Tail::kNone); }
TEST(TailPrefillBatch, MixedInEveryOrder) { ExpectEveryOrderWorks(Tail::kNewTokens); }

void ExpectChunksAroundTilesWork(Tail tail) {
  for (int i = 0; const int queries : {9, 16, 17, 63, 64, 65, 127, 128, 129, 257, 600}) {
    for (const int earlier : {0, 131}) {
      const AttendCase c = {.cache = {.format = Cycle(PopularFormats(), i), .kv_heads = 1},
                            .group = Cycle(std::array{4, 1, 7}, i),
                            .sequences = {{earlier + queries, queries}},
                            .tail = tail};
      ExpectOk(TestAttend(WithOptions(c, Cycle(std::array{0, 0, 1, 16, kEveryOption}, i++))));
    }
  }
}

TEST(PrefillBatch, ChunksAroundTiles) { ExpectChunksAroundTilesWork(Tail::kNone); }
TEST(TailPrefillBatch, ChunksAroundTiles) { ExpectChunksAroundTilesWork(Tail::kNewTokens); }

void ExpectEveryTailWorks(int queries) {
  for (int i = 0; const int dim : kHeadDims) {
    for (const DType type : kFloatTypes) {
      // No tail; shorter than the queries; longer; the whole sequence; more than that.
      const AttendCase c = {
          .cache = {.format = Cycle(CoveringFormats(), i), .head_dim = dim, .kv_heads = 1},
          .sequences = {{30, queries, 0},
                        {33, queries, queries / 2},
                        {60, queries, queries + 17},
                        {20, 1, 20},
                        {5, 1, 18}},
          .tail = Tail::kOwnStarts,
          .tail_type = type};
      ExpectOk(TestAttend(WithOptions(c, i++ % 2 == 0 ? 0 : kEveryOption)));
    }
  }
}

TEST(TailDecodeBatch, AnyLengthTypeAndHeadDim) { ExpectEveryTailWorks(2); }
TEST(TailPrefillBatch, AnyLengthTypeAndHeadDim) { ExpectEveryTailWorks(12); }

TEST(TailDecodeBatch, NewTokenOfEachSequence) {
  for (const std::string& format : CoveringFormats()) {
    ExpectOk(TestAttend({.cache = {.format = format},
                         .sequences = {{33}, {1}, {0}, {17}},
                         .sinks = true,
                         .tail = Tail::kNewTokens}));
  }
}

// A small batch splits each window among blocks, and a large one gives a block several windows.
TEST(TailDecodeBatch, WindowsOfRecentTokens) {
  for (int i = 0; const std::string& format : PopularFormats()) {
    AttendCase c = {
        .cache = {.format = format,
                  .kv_heads = 4,
                  .arrangement = i % 2 == 0 ? Arrangement::kTokenMajor : Arrangement::kHeadMajor,
                  .value_scales = {0.5F},
                  .key_offset = 12},
        .group = Cycle(std::array{1, 4, 12}, i),
        .tail = Tail::kOwnStarts,
        .tail_type = Cycle(kFloatTypes, i / 2),
        .distinct_pages = 8};
    for (int s = 0; s < (i < 2 ? 40 : 2); ++s) {
      const int tail = 130 + 37 * (i + s) % 131;
      c.sequences.push_back({.length = tail + 211 * (s % 5), .tail = tail});
    }
    ExpectOk(TestAttend(c));
    ++i;
  }
}

TEST(TailDecodeBatch, LongExactWindow) {
  ExpectOk(TestAttend({.sequences = {{900, 1, 700}, {300, 4, 128}}, .tail = Tail::kOwnStarts}));
}

}  // namespace
}  // namespace kvfold::test
