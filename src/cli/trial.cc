#include "src/cli/trial.h"

#include <algorithm>
#include <utility>

#include "kvfold/store.h"
#include "src/cli/cache_pool.h"
#include "src/cli/tensors.h"
#include "src/core/arithmetic.h"

namespace kvfold::cli {
namespace {

constexpr int kPageSize = 16;
constexpr int64_t kTokensPerStep = 4096;
constexpr double kSecondsPerTiming = 0.01;

// The call for the last query alone.
AttendArgs LastQueryOf(AttendArgs args) {
  const int64_t last = args.queries.shape[0] - 1;
  for (ConstTensor* rows : {&args.queries, &args.page_table, &args.seq_lens}) {
    *rows = SliceRows(*rows, last, 1);
  }
  args.out = SliceRows(args.out, last, 1);
  return args;
}

}  // namespace

// In f32, which holds f16 and bf16 exactly.
absl::StatusOr<Tensor> Trial::UploadVectors(const Vectors& vectors, int64_t first) {
  const int64_t token_bytes = vectors.heads * vectors.head_dim * SizeOf(DType::kF32);
  const int64_t tokens = vectors.tokens - first;
  KVFOLD_ASSIGN_OR_RETURN(Buffer buffer, Buffer::Allocate(rig_.device(), tokens * token_bytes));
  for (int64_t done = 0; done < tokens; done += kTokensPerStep) {
    KVFOLD_ASSIGN_OR_RETURN(
        const std::vector<float> step,
        vectors.ReadTokens(first + done, std::min(kTokensPerStep, tokens - done)));
    KVFOLD_RETURN_IF_ERROR(buffer.CopyFromHost(BytesOf(step), done * token_bytes));
  }
  return arena_.Keep(std::move(buffer), DType::kF32, {tokens, vectors.heads, vectors.head_dim});
}

absl::Status Trial::Upload() {
  // Keys and values in f32, and a cache of at most half that.
  KVFOLD_RETURN_IF_ERROR(
      rig_.CheckFits(3.0 * static_cast<double>(layer_.keys.tensor.num_elements()) * sizeof(float)));
  const int64_t tokens = layer_.keys.tokens;
  KVFOLD_ASSIGN_OR_RETURN(keys_, UploadVectors(layer_.keys, 0));
  KVFOLD_ASSIGN_OR_RETURN(values_, UploadVectors(layer_.values, 0));
  KVFOLD_ASSIGN_OR_RETURN(slots_,
                          arena_.Upload(Consecutive<int32_t>(0, tokens), DType::kI32, {tokens}));
  KVFOLD_ASSIGN_OR_RETURN(args_.queries,
                          UploadVectors(layer_.queries, layer_.queries.tokens - queries_));

  // Each query is a decode step: a sequence of its own length, on the same pages as the others.
  const int64_t pages = CeilDiv<int64_t>(tokens, kPageSize);
  KVFOLD_ASSIGN_OR_RETURN(args_.page_table,
                          arena_.Upload(Consecutive<int32_t>(0, pages), DType::kI32, {1, pages}));
  args_.page_table.shape[0] = queries_;
  args_.page_table.strides[0] = 0;
  KVFOLD_ASSIGN_OR_RETURN(args_.seq_lens,
                          arena_.Upload(Consecutive<int32_t>(tokens - queries_ + 1, queries_),
                                        DType::kI32, {queries_}));
  args_.scale = layer_.scale;
  args_.window = layer_.window;
  args_.softcap = layer_.softcap;
  if (!layer_.sinks.empty()) {
    KVFOLD_ASSIGN_OR_RETURN(args_.sinks,
                            arena_.Upload(layer_.sinks, DType::kF32, {layer_.queries.heads}));
  }
  return absl::OkStatus();
}

absl::Status Trial::StoreFrom(int64_t first, const CacheView& cache, const Context& context) const {
  const int64_t count = std::min(kTokensPerStep, layer_.keys.tokens - first);
  return Store(cache, SliceRows(keys_, first, count), SliceRows(values_, first, count),
               SliceRows(slots_, first, count), context);
}

absl::StatusOr<TrialResult> Trial::Run(Format format) {
  const Heads heads = layer_.heads();
  const int64_t tokens = layer_.keys.tokens;
  Arena arena(rig_);
  KVFOLD_ASSIGN_OR_RETURN(Context context, arena.MakeContext());
  const CacheShape shape = {format, heads, PageLayout::kHeadMajor, kPageSize,
                            CeilDiv<int64_t>(tokens, kPageSize)};
  KVFOLD_ASSIGN_OR_RETURN(const CachePool pool, CachePool::Allocate(rig_, shape, 1));
  const CacheView& cache = pool.view(0);
  for (int64_t first = 0; first < tokens; first += kTokensPerStep) {
    KVFOLD_RETURN_IF_ERROR(StoreFrom(first, cache, context));
  }

  KVFOLD_ASSIGN_OR_RETURN(
      const Buffer out, Buffer::Allocate(rig_.device(), queries_ * heads.query_heads *
                                                            heads.head_dim * SizeOf(DType::kF32)));
  AttendArgs args = args_;
  args.out = out.As(DType::kF32, {queries_, heads.query_heads, heads.head_dim});
  KVFOLD_RETURN_IF_ERROR(arena.PrepareAttend(cache, args, context).status());
  KVFOLD_RETURN_IF_ERROR(Attend(cache, args, context));
  KVFOLD_ASSIGN_OR_RETURN(const Health health, ReadHealth(context));
  KVFOLD_RETURN_IF_ERROR(CheckFaults(health));
  TrialResult result = {};
  result.saturated_vectors = static_cast<int64_t>(health.saturated_vectors);
  KVFOLD_ASSIGN_OR_RETURN(result.output, Download<float>(out));

  const auto store = [&](int /*copy*/) { return StoreFrom(0, cache, context); };
  KVFOLD_ASSIGN_OR_RETURN(const double step_time, rig_.Time(1, kSecondsPerTiming, store));
  result.store_microseconds_per_token =
      step_time / static_cast<double>(std::min(kTokensPerStep, tokens));

  args = LastQueryOf(args);
  KVFOLD_RETURN_IF_ERROR(arena.PrepareAttend(cache, args, context).status());
  const auto decode = [&](int /*copy*/) { return Attend(cache, args, context); };
  KVFOLD_ASSIGN_OR_RETURN(result.decode_microseconds, rig_.Time(1, kSecondsPerTiming, decode));
  return result;
}

}  // namespace kvfold::cli
