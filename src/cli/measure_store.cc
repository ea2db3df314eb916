#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "kvfold/store.h"
#include "src/cli/arena.h"
#include "src/cli/measure.h"
#include "src/cli/tensors.h"
#include "src/core/arithmetic.h"

namespace kvfold::cli {
namespace {

// A prompt's tokens, filling shuffled pages in turn.
std::vector<int64_t> PromptSlots(const CacheShape& shape, int64_t tokens) {
  const std::vector<int32_t> pages = ShuffledPages(shape.pages);
  std::vector<int64_t> slots(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    slots[token] =
        int64_t{pages[token / shape.page_size]} * shape.page_size + token % shape.page_size;
  }
  return slots;
}

// Reads back the last token.
absl::Status CheckStored(const CacheView& cache, const Tensor& slots, const Context& context) {
  const int64_t elements = int64_t{cache.num_kv_heads()} * cache.head_dim();
  KVFOLD_ASSIGN_OR_RETURN(const Buffer loaded,
                          Buffer::Allocate(cache.device(), 2 * elements * SizeOf(DType::kF32)));
  const Tensor vectors = loaded.As(DType::kF32, {2, cache.num_kv_heads(), cache.head_dim()});
  KVFOLD_RETURN_IF_ERROR(Load(cache, SliceRows(slots, slots.shape[0] - 1, 1),
                              SliceRows(vectors, 0, 1), SliceRows(vectors, 1, 1), context));
  KVFOLD_ASSIGN_OR_RETURN(const Health health, ReadHealth(context));
  KVFOLD_RETURN_IF_ERROR(CheckFaults(health));
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<float> values, Download<float>(loaded));
  if (!std::ranges::all_of(values, [](float x) { return std::isfinite(x); }) ||
      std::ranges::all_of(values, [](float x) { return x == 0; })) {
    return absl::DataLossError("the last token is not finite, or was not written");
  }
  return absl::OkStatus();
}

absl::Status TimeStore(Rig& rig, const CacheShape& shape, int64_t tokens, double seconds,
                       Measurement& result) {
  const int copies = result.rotation.copies;
  Arena arena(rig);
  KVFOLD_ASSIGN_OR_RETURN(const CachePool pool, CachePool::Allocate(rig, shape, copies));
  KVFOLD_ASSIGN_OR_RETURN(
      const Tensor inputs,
      arena.Noise({2 * tokens * copies, shape.heads.kv_heads, shape.heads.head_dim}));
  KVFOLD_ASSIGN_OR_RETURN(const Tensor slots,
                          arena.Upload(PromptSlots(shape, tokens), DType::kI64, {tokens}));
  KVFOLD_ASSIGN_OR_RETURN(const Context context, arena.MakeContext());

  const auto store = [&](int copy) {
    const int64_t first = 2 * tokens * copy;
    return Store(pool.view(copy), SliceRows(inputs, first, tokens),
                 SliceRows(inputs, first + tokens, tokens), slots, context);
  };
  KVFOLD_ASSIGN_OR_RETURN(result.microseconds, rig.Time(copies, seconds, store));
  result.check = CheckStored(pool.view(0), slots, context);
  return absl::OkStatus();
}

// A copy that reads and writes as many bytes in all as the store does.
absl::StatusOr<double> TimeCopy(Rig& rig, int64_t bytes_moved, int copies, double seconds) {
  const int64_t half = RoundUp<int64_t>(bytes_moved / 2, Rig::kAlignment);
  KVFOLD_ASSIGN_OR_RETURN(const Buffer memory,
                          rig.AllocateNoise(2 * half * copies / SizeOf(DType::kBf16)));
  return rig.Time(copies, seconds, [&](int copy) {
    std::byte* const source = memory.data() + 2 * half * copy;
    return rig.Copy(source + half, source, bytes_moved / 2);
  });
}

}  // namespace

absl::StatusOr<Measurement> MeasureStore(Rig& rig, const BenchCase& bench, double seconds) {
  const Heads& heads = bench.kind.heads;
  const int tokens = bench.batch.parts.front().queries;
  const int page_size = bench.page_size.value_or(tokens);
  const CacheShape shape = {
      bench.format,     heads, bench.layout, page_size, CeilDiv<int64_t>(tokens, page_size),
      bench.key_balance};
  const int64_t input_bytes =
      int64_t{2} * tokens * heads.kv_heads * heads.head_dim * SizeOf(DType::kBf16);

  Measurement result;
  result.bytes = input_bytes + tokens * shape.BytesPerToken();
  KVFOLD_ASSIGN_OR_RETURN(
      result.rotation,
      PlanRotation(rig, {.touched_per_call = static_cast<double>(result.bytes),
                         .allocated_per_copy = static_cast<double>(input_bytes + shape.Bytes()),
                         .allocated_once = 0}));
  KVFOLD_RETURN_IF_ERROR(TimeStore(rig, shape, tokens, seconds, result));
  KVFOLD_ASSIGN_OR_RETURN(result.floor_microseconds,
                          TimeCopy(rig, result.bytes, result.rotation.copies, seconds / 2));
  return result;
}

}  // namespace kvfold::cli
