#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kvfold/attend.h"
#include "kvfold/limits.h"
#include "src/cli/arena.h"
#include "src/cli/measure.h"
#include "src/cli/tensors.h"
#include "src/cli/units.h"
#include "src/format/floats.h"

namespace kvfold::cli {
namespace {

// A batch on pages. As in an engine, pages that lie behind the window are not kept.
struct PagedBatch {
  std::vector<Sequence> sequences;
  std::optional<int> window;
  int page_size = 0;
  int64_t table_width = 0;
  int64_t pages = 0;
  int64_t queries = 0;
  int64_t visible_tokens = 0;
  int64_t visible_pairs = 0;

  explicit PagedBatch(const BenchCase& bench)
      : sequences(bench.batch.Sequences()), window(bench.kind.window) {
    const int longest = std::ranges::max(sequences, {}, &Sequence::length).length;
    page_size = bench.page_size.value_or(longest);
    table_width = DivideUp(longest, page_size);
    for (const Sequence& sequence : sequences) {
      pages += EndPage(sequence) - FirstPage(sequence);
      queries += sequence.queries;
      visible_tokens += sequence.length - sequence.FirstVisible(window);
      visible_pairs += sequence.VisiblePairs(window);
    }
  }

  int64_t FirstPage(const Sequence& sequence) const {
    return sequence.FirstVisible(window) / page_size;
  }
  int64_t EndPage(const Sequence& sequence) const { return DivideUp(sequence.length, page_size); }
};

Footprint FootprintOf(const PagedBatch& batch, const CacheShape& shape) {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double slots = real(batch.pages * batch.page_size);
  const double page_table = real(std::ssize(batch.sequences) * batch.table_width) * sizeof(int32_t);
  const double query_tensor =
      real(batch.queries * shape.heads.query_heads * shape.heads.head_dim) * SizeOf(DType::kBf16);
  // The queries, the output, its copy on the host, and an exact tail.
  constexpr int kQueryTensors = 5;
  return {
      .touched_per_call = real(batch.visible_tokens) * real(shape.BytesPerToken()),
      .allocated_per_copy = slots * real(shape.BytesPerToken()),
      .allocated_once = 2 * page_table + kQueryTensors * query_tensor + slots * sizeof(int64_t)};
}

absl::Status AddSequences(Arena& arena, const PagedBatch& batch, AttendArgs& args) {
  const int64_t count = std::ssize(batch.sequences);
  const std::vector<int32_t> shuffled = ShuffledPages(batch.pages);
  auto next_page = shuffled.begin();
  std::vector<int32_t> table(count * batch.table_width);
  std::vector<int32_t> lengths;
  std::vector<int32_t> starts = {0};
  for (const Sequence& sequence : batch.sequences) {
    const int64_t row = std::ssize(lengths) * batch.table_width;
    for (int64_t page = batch.FirstPage(sequence); page < batch.EndPage(sequence); ++page) {
      table[row + page] = *next_page++;
    }
    lengths.push_back(sequence.length);
    starts.push_back(starts.back() + sequence.queries);
  }
  KVFOLD_ASSIGN_OR_RETURN(args.page_table,
                          arena.Upload(table, DType::kI32, {count, batch.table_width}));
  KVFOLD_ASSIGN_OR_RETURN(args.seq_lens, arena.Upload(lengths, DType::kI32, {count}));
  if (batch.queries != count) {
    KVFOLD_ASSIGN_OR_RETURN(args.query_starts, arena.Upload(starts, DType::kI32, {count + 1}));
  }
  return absl::OkStatus();
}

absl::Status AddOptions(Arena& arena, const BenchCase& bench, AttendArgs& args) {
  const auto [query_heads, kv_heads, head_dim] = bench.kind.heads;
  args.window = bench.kind.window;
  args.softcap = bench.kind.softcap;
  if (bench.kind.sinks) {
    const std::vector<float> sinks(query_heads, 1);
    KVFOLD_ASSIGN_OR_RETURN(args.sinks, arena.Upload(sinks, DType::kF32, {query_heads}));
  }
  if (bench.alibi) {
    std::vector<float> slopes(query_heads);
    for (int head = 0; head < query_heads; ++head) {
      slopes[head] = static_cast<float>(std::exp2(-8.0 * (head + 1) / query_heads));
    }
    KVFOLD_ASSIGN_OR_RETURN(args.alibi, arena.Upload(slopes, DType::kF32, {query_heads}));
  }
  if (bench.exact_tail) {
    const int64_t tokens = args.queries.shape[0];
    KVFOLD_ASSIGN_OR_RETURN(const Tensor tail, arena.Noise({2 * tokens, kv_heads, head_dim}));
    args.tail = ExactTail{SliceRows(tail, 0, tokens), SliceRows(tail, tokens, tokens)};
  }
  return absl::OkStatus();
}

absl::Status CheckOutput(const Buffer& out, const Context& context) {
  KVFOLD_ASSIGN_OR_RETURN(const Health health, ReadHealth(context));
  KVFOLD_RETURN_IF_ERROR(CheckFaults(health));
  KVFOLD_ASSIGN_OR_RETURN(const std::vector<uint16_t> elements, Download<uint16_t>(out));
  const auto is_bad = [](uint16_t bits) { return !std::isfinite(Bf16ToFloat(bits)); };
  if (const int64_t bad = std::ranges::count_if(elements, is_bad); bad > 0) {
    return absl::DataLossError(
        absl::StrCat(bad, " of ", elements.size(), " outputs are not finite, or were not written"));
  }
  if (std::ranges::all_of(elements, [](uint16_t bits) { return bits == 0; })) {
    return absl::DataLossError("the output is all zeros");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Measurement> MeasureAttend(Rig& rig, const BenchCase& bench, double seconds) {
  const auto [query_heads, kv_heads, head_dim] = bench.kind.heads;
  const PagedBatch batch(bench);
  const CacheShape shape = {bench.format, bench.kind.heads, bench.layout, batch.page_size,
                            batch.pages};
  Measurement result;
  KVFOLD_ASSIGN_OR_RETURN(result.rotation, PlanRotation(rig, FootprintOf(batch, shape)));
  if (batch.pages > kMaxPages) return Invalid("needs more than ", kMaxPages, " pages");
  const int copies = result.rotation.copies;
  result.bytes = batch.visible_tokens * shape.BytesPerToken();
  // A multiply and an add, for the logit and for the output.
  result.flops = 4.0 * query_heads * head_dim * static_cast<double>(batch.visible_pairs);

  KVFOLD_ASSIGN_OR_RETURN(CachePool pool, CachePool::Allocate(rig.device(), shape, copies));
  KVFOLD_RETURN_IF_ERROR(pool.FillWithNoise(rig));

  constexpr uint16_t kBf16Nan = 0xFFFF;
  KVFOLD_ASSIGN_OR_RETURN(const Buffer out, rig.Upload(std::vector<uint16_t>(
                                                batch.queries * query_heads * head_dim, kBf16Nan)));
  Arena arena(rig);
  AttendArgs args;
  args.out = out.As(DType::kBf16, {batch.queries, query_heads, head_dim});
  KVFOLD_ASSIGN_OR_RETURN(args.queries, arena.Noise({batch.queries, query_heads, head_dim}));
  KVFOLD_RETURN_IF_ERROR(AddSequences(arena, batch, args));
  KVFOLD_RETURN_IF_ERROR(AddOptions(arena, bench, args));
  KVFOLD_ASSIGN_OR_RETURN(Context context, arena.MakeContext());
  KVFOLD_ASSIGN_OR_RETURN(result.kernel, arena.PrepareAttend(pool.view(0), args, context));

  const auto attend = [&](int copy) { return Attend(pool.view(copy), args, context); };
  const auto read = [&](int copy) { return rig.Read(pool.data(copy), result.bytes); };
  KVFOLD_ASSIGN_OR_RETURN(result.microseconds, rig.Time(copies, seconds, attend));
  KVFOLD_ASSIGN_OR_RETURN(result.floor_microseconds, rig.Time(copies, seconds / 2, read));
  result.check = CheckOutput(out, context);
  return result;
}

}  // namespace kvfold::cli
