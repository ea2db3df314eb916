#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kvfold/attend.h"
#include "kvfold/limits.h"
#include "src/cli/arena.h"
#include "src/cli/measure.h"
#include "src/cli/tensors.h"
#include "src/core/arithmetic.h"
#include "src/core/messages.h"
#include "src/format/floats.h"

namespace kvfold::cli {
namespace {

// A batch on pages. As in an engine, pages that lie behind the window are not kept.
struct PagedBatch {
  std::vector<Sequence> sequences;
  std::optional<int> window;
  int exact_window;
  int page_size = 0;
  int64_t table_width = 0;
  int64_t pages = 0;
  int64_t queries = 0;
  int64_t visible_tokens = 0;
  int64_t exact_tokens = 0;  // Those of them in the exact window.
  int64_t visible_pairs = 0;

  explicit PagedBatch(const BenchCase& bench)
      : sequences(bench.batch.Sequences()),
        window(bench.kind.window),
        exact_window(bench.exact_window) {
    const int longest = std::ranges::max(sequences, {}, &Sequence::length).length;
    page_size = bench.page_size.value_or(longest);
    table_width = CeilDiv<int64_t>(longest, page_size);
    for (const Sequence& sequence : sequences) {
      pages += EndPage(sequence) - FirstPage(sequence);
      queries += sequence.queries;
      visible_tokens += sequence.length - sequence.FirstVisible(window);
      exact_tokens += ExactTokens(sequence);
      visible_pairs += sequence.VisiblePairs(window);
    }
  }

  int ExactTokens(const Sequence& sequence) const {
    return std::min(exact_window, sequence.length - sequence.FirstVisible(window));
  }
  int64_t FirstPage(const Sequence& sequence) const {
    return sequence.FirstVisible(window) / page_size;
  }
  int64_t EndPage(const Sequence& sequence) const {
    return CeilDiv<int64_t>(sequence.length, page_size);
  }
};

int64_t ExactBytes(const PagedBatch& batch, const Heads& heads) {
  return 2 * batch.exact_tokens * heads.kv_heads * heads.head_dim * SizeOf(DType::kBf16);
}

int64_t BytesRead(const PagedBatch& batch, const CacheShape& shape) {
  return (batch.visible_tokens - batch.exact_tokens) * shape.BytesPerToken() +
         ExactBytes(batch, shape.heads);
}

Footprint FootprintOf(const PagedBatch& batch, const CacheShape& shape) {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double slots = real(batch.pages * batch.page_size);
  const double page_table = real(std::ssize(batch.sequences) * batch.table_width) * sizeof(int32_t);
  const double query_tensor =
      real(batch.queries * shape.heads.query_heads * shape.heads.head_dim) * SizeOf(DType::kBf16);
  const int64_t for_windows =
      batch.exact_tokens > 0 ? ExactBytes(batch, shape.heads) + BytesRead(batch, shape) : 0;
  // The queries, the output, its copy on the host, and an exact tail.
  constexpr int kQueryTensors = 5;
  return {
      .touched_per_call = real(BytesRead(batch, shape)),
      .allocated_per_copy = slots * real(shape.BytesPerToken()) + real(for_windows),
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

// One for each copy of the cache, so that they are as cold as it is.
absl::StatusOr<std::vector<ExactTail>> MakeExactWindows(Arena& arena, const PagedBatch& batch,
                                                        const Heads& heads, int copies) {
  if (batch.exact_tokens > kMaxSequenceLength) {
    return Invalid("needs more than ", kMaxSequenceLength, " exact tokens");
  }
  std::vector<int32_t> ends = {0};
  for (const Sequence& sequence : batch.sequences)
    ends.push_back(ends.back() + batch.ExactTokens(sequence));
  KVFOLD_ASSIGN_OR_RETURN(const Tensor starts, arena.Upload(ends, DType::kI32, {std::ssize(ends)}));
  const int64_t tokens = batch.exact_tokens;
  KVFOLD_ASSIGN_OR_RETURN(const Tensor rows,
                          arena.Noise({2 * tokens * copies, heads.kv_heads, heads.head_dim}));
  std::vector<ExactTail> windows;
  for (int64_t first = 0; first < rows.shape[0]; first += 2 * tokens) {
    windows.push_back(
        {SliceRows(rows, first, tokens), SliceRows(rows, first + tokens, tokens), starts});
  }
  return windows;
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
  const CacheShape shape = {bench.format,    bench.kind.heads, bench.layout,
                            batch.page_size, batch.pages,      bench.key_balance};
  Measurement result;
  KVFOLD_ASSIGN_OR_RETURN(result.rotation, PlanRotation(rig, FootprintOf(batch, shape)));
  if (batch.pages > kMaxPages) return Invalid("needs more than ", kMaxPages, " pages");
  const int copies = result.rotation.copies;
  result.bytes = BytesRead(batch, shape);
  // A multiply and an add, for the logit and for the output.
  result.flops = 4.0 * query_heads * head_dim * static_cast<double>(batch.visible_pairs);

  KVFOLD_ASSIGN_OR_RETURN(CachePool pool, CachePool::Allocate(rig, shape, copies));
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
  std::vector<ExactTail> windows;
  std::optional<Buffer> floor_memory;  // With exact windows, a call reads more than a copy holds.
  const int64_t floor_stride = RoundUp<int64_t>(result.bytes, Rig::kAlignment);
  if (batch.exact_tokens > 0) {
    KVFOLD_ASSIGN_OR_RETURN(windows, MakeExactWindows(arena, batch, shape.heads, copies));
    KVFOLD_ASSIGN_OR_RETURN(floor_memory,
                            rig.AllocateNoise(floor_stride * copies / SizeOf(DType::kBf16)));
    args.tail = windows.front();
  }
  KVFOLD_ASSIGN_OR_RETURN(Context context, arena.MakeContext());
  KVFOLD_ASSIGN_OR_RETURN(result.kernel, arena.PrepareAttend(pool.view(0), args, context));
  if (context.workspace.has_value()) result.workspace_bytes = context.workspace->shape[0];

  const auto attend = [&](int copy) {
    if (!windows.empty()) args.tail = windows[copy];
    return Attend(pool.view(copy), args, context);
  };
  const auto read = [&](int copy) {
    return rig.Read(
        floor_memory.has_value() ? floor_memory->data() + copy * floor_stride : pool.data(copy),
        result.bytes);
  };
  KVFOLD_ASSIGN_OR_RETURN(result.microseconds, rig.Time(copies, seconds, attend));
  KVFOLD_ASSIGN_OR_RETURN(result.floor_microseconds, rig.Time(copies, seconds / 2, read));
  result.check = CheckOutput(out, context);
  return result;
}

}  // namespace kvfold::cli
