#include "tests/backend/random_cases.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "kvfold/limits.h"
#include "tests/support/random.h"

namespace kvfold::test {
namespace {

std::vector<float> DrawScales(Random& random, int heads) {
  std::vector<float> scales(random.Pick(std::array{0, 1, heads}));
  for (float& scale : scales) scale = random.Uniform(0.25F, 2);
  return scales;
}

CacheSpec DrawCache(Random& random) {
  CacheSpec cache;
  cache.format = random.Pick(random.OneIn(3) ? PopularFormats() : AllFormats());
  cache.head_dim = random.OneIn(4)   ? random.Int(kMinHeadDim, kMaxHeadDim)
                   : random.OneIn(2) ? random.Pick(kHeadDims)
                                     : random.Pick(std::array{64, 128});
  cache.kv_heads = random.Int(1, 3);
  cache.page_size = random.OneIn(2) ? 1 << random.Int(0, 7) : random.Int(1, 70);
  cache.arrangement = random.Pick(AllArrangements());
  cache.key_scales = DrawScales(random, cache.kv_heads);
  cache.value_scales = DrawScales(random, cache.kv_heads);
  if (random.OneIn(3)) cache.key_offset = random.Uniform(0, 12);
  return cache;
}

Sequence DrawSequence(Random& random, int least_queries, int most_queries) {
  const int queries = random.Int(least_queries, most_queries);
  // Now and then the first queries stand before position 0.
  const int earlier = random.OneIn(4) ? random.Int(-2, 2) : random.Int(0, 1 << random.Int(4, 8));
  return {.length = std::max(0, earlier + queries), .queries = queries};
}

void DrawBatch(Random& random, Step step, AttendCase& c) {
  const bool prefill = step == Step::kPrefill || step == Step::kTailPrefill;
  const bool one_each = step == Step::kDecode || (step == Step::kTailDecode && random.OneIn(2));
  c.sequences.resize(random.Int(1, 4));
  for (Sequence& sequence : c.sequences) {
    sequence = one_each ? DrawSequence(random, 1, 1) : DrawSequence(random, 0, kMostDecodeQueries);
    if (prefill && random.OneIn(4)) sequence = DrawSequence(random, 1, 40);
  }
  if (prefill) {
    c.sequences[random.Int(0, static_cast<int>(c.sequences.size()) - 1)] =
        DrawSequence(random, kMostDecodeQueries + 1, 1 << random.Int(4, 7));
  }
  if (!one_each && random.OneIn(3)) c.padding_rows = random.Int(1, 3);
  if (step != Step::kTailDecode && step != Step::kTailPrefill) return;

  c.tail = random.OneIn(2) ? Tail::kNewTokens : Tail::kOwnStarts;
  c.tail_type = random.Pick(kFloatTypes);
  for (Sequence& sequence : c.sequences) {
    if (c.tail == Tail::kOwnStarts && !random.OneIn(5)) sequence.tail = random.Int(1, 70);
  }
}

}  // namespace

StoreCase DrawStoreCase(uint64_t seed) {
  Random random(seed);
  return {.cache = DrawCache(random),
          .tokens = random.Int(1, 40),
          .dtype = random.Pick(kFloatTypes),
          .slot_type = random.OneIn(2) ? DType::kI32 : DType::kI64,
          .rows = random.Pick(kRowPlacements),
          .consecutive_slots = random.OneIn(2),
          .skip_every = random.OneIn(3) ? random.Int(2, 9) : 0,
          .portable = random.OneIn(4),
          .threads = random.Int(0, 3),
          .seed = seed};
}

AttendCase DrawAttendCase(Step step, uint64_t seed) {
  Random random(seed * 8 + static_cast<int>(step));
  AttendCase c = {.cache = DrawCache(random), .seed = seed};
  c.group = random.OneIn(3) ? random.Int(1, 18) : 1 << random.Int(0, 3);
  DrawBatch(random, step, c);
  if (random.OneIn(3)) c.scale = random.Uniform(0.02F, 1.5F);
  c.causal = !random.OneIn(3);
  if (random.OneIn(3)) c.window = random.Int(1, 1 << random.Int(1, 8));
  if (random.OneIn(3)) c.softcap = random.Pick(std::array{1.5F, 5.0F, 30.0F});
  c.sinks = random.OneIn(3);
  c.alibi = random.OneIn(3);
  c.query_type = random.Pick(kFloatTypes);
  c.out_type = random.Pick(kFloatTypes);
  c.lse = !random.OneIn(5);
  c.strided = random.OneIn(3);
  c.spare_columns = random.OneIn(2) ? random.Int(1, 500) : 0;
  c.portable = random.OneIn(4);
  c.threads = random.Int(0, 3);
  return c;
}

}  // namespace kvfold::test
