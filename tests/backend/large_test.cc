// Long contexts, and caches of more than 2^32 bytes.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kvfold/attend.h"
#include "kvfold/buffer.h"
#include "kvfold/limits.h"
#include "kvfold/store.h"
#include "tests/backend/cases.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

// A small head-major cache's pages, spread evenly over a dense one whose last lies beyond 2^32
// bytes. On the CPU the rest is address space that nothing touches.
class FarCache {
 public:
  explicit FarCache(TestCache& near)
      : near_(near),
        pages_(near.view().num_pages()),
        page_bytes_(std::ssize(near.arrays()[0].bytes()) / pages_),
        spread_((int64_t{1} << 32) / page_bytes_ / (pages_ - 2) + 1),
        size_(((pages_ - 1) * spread_ + 1) * page_bytes_) {
    if (TestDevice().is_cuda()) {
      buffer_ = Buffer::Allocate(TestDevice(), size_).value();
      data_ = buffer_->data();
    } else {
      void* memory = mmap(nullptr, size_, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (memory == MAP_FAILED) RequireOk(absl::ResourceExhaustedError("no address space"));
      data_ = static_cast<std::byte*>(memory);
    }
    for (int64_t page = 0; page < pages_; ++page) {
      if (buffer_.has_value()) {
        RequireOk(buffer_->CopyFromHost(NearPage(page), Offset(page)));
      } else {
        std::ranges::copy(NearPage(page), data_ + Offset(page));
      }
    }
  }
  FarCache(const FarCache&) = delete;
  FarCache& operator=(const FarCache&) = delete;
  ~FarCache() {
    if (!buffer_.has_value()) munmap(data_, size_);
  }

  CacheView view() const {
    Tensor pages = near_.arrays()[0].tensor();
    pages.data = data_;
    pages.shape[0] = size_ / page_bytes_;
    return CacheView::Wrap(near_.format(), pages, near_.view().head_dim()).value();
  }

  // Pages or slots of the small cache, as this one numbers them.
  std::vector<int64_t> Renumber(std::vector<int64_t> indices, int64_t per_page) const {
    for (int64_t& index : indices) {
      if (index >= 0) index = index / per_page * spread_ * per_page + index % per_page;
    }
    return indices;
  }

  void CopyBack() {
    for (int64_t page = 0; page < pages_; ++page) {
      if (buffer_.has_value()) {
        RequireOk(buffer_->CopyToHost(NearPage(page), Offset(page)));
      } else {
        std::copy_n(data_ + Offset(page), page_bytes_, NearPage(page).begin());
      }
    }
    near_.Upload();
  }

 private:
  int64_t Offset(int64_t page) const { return page * spread_ * page_bytes_; }
  absl::Span<std::byte> NearPage(int64_t page) const {
    return {std::as_writable_bytes(near_.arrays()[0].bytes()).data() + page * page_bytes_,
            static_cast<size_t>(page_bytes_)};
  }

  TestCache& near_;
  int64_t pages_;
  int64_t page_bytes_;
  int64_t spread_;
  int64_t size_;
  std::optional<Buffer> buffer_;
  std::byte* data_ = nullptr;
};

constexpr std::array kFarFormats = {"turboquant_k8v4", "q8_0/turbo3"};

TEST(StoreLarge, PagesBeyond32Bits) {
  for (const std::string format : kFarFormats) {
    for (const DType slot_type : {DType::kI32, DType::kI64}) {
      const StoreCase c = {.cache = {.format = format}, .tokens = 100};
      StoreProblem problem(c);
      FarCache far(problem.cache());
      const Array slots =
          Array::OfInts(far.Renumber(problem.slots(), c.cache.page_size), slot_type);
      ExpectOk(Store(far.view(), problem.inputs().tensor(Part::kKey),
                     problem.inputs().tensor(Part::kValue), slots.tensor(),
                     problem.context().get()));
      far.CopyBack();
      ExpectOk(problem.CheckStore());
      ExpectOk(Load(far.view(), slots.tensor(), problem.loaded().tensor(Part::kKey),
                    problem.loaded().tensor(Part::kValue), problem.context().get()));
      ExpectOk(problem.CheckLoad());
    }
  }
}

using Large = StepTest;
KVFOLD_FOR_CACHED_STEPS(Large);

TEST_P(Large, PagesBeyond32Bits) {
  for (const std::string format : kFarFormats) {
    for (const bool portable : {false, true}) {
      AttendCase c = Case({.format = format}, {130, 40});
      c.portable = portable;
      AttendProblem problem(c);
      const FarCache far(problem.cache());
      problem.page_table().WriteInts(far.Renumber(problem.pages(), 1));
      ExpectOk(problem.context().PlanAndAttend(far.view(), problem.args()));
      ExpectOk(problem.Check());
    }
  }
}

TEST_P(Large, LongContext) {
  for (int i = 0; const std::string format : {"turboquant_k8v4", "turboquant_4bit_nc"}) {
    AttendCase c = Case({.format = format, .kv_heads = 1}, {20'011, 4097});
    c.distinct_pages = 200;
    c.sinks = c.portable = i++ == 1;
    ExpectOk(TestAttend(c));
  }
}

// Enough work that every part of a GPU takes many tiles in turn.
TEST_P(Large, ManyLongSequences) {
  AttendCase c = Case({.kv_heads = 8}, std::vector<int>(TestDevice().is_cuda() ? 48 : 4, 4099));
  c.distinct_pages = 30;
  const int last = static_cast<int>(c.sequences.size()) - 1;
  Expectation expectation;
  for (int i = 0; i < last; ++i) expectation.by_sequence[i] = Outcome::kFinite;
  ExpectOk(TestAttend(c, expectation));
}

// A CPU would take long over the GPU's million tokens.
void ExpectLongPrefixFitsTheWorkspace(Tail tail, int cached_on_cpu) {
  constexpr int kNew = 2048;
  const int cached = TestDevice().is_cuda() ? 1 << 20 : cached_on_cpu;
  ExpectOk(TestAttend({.cache = {.head_dim = 32, .kv_heads = 1, .page_size = 64},
                       .group = 1,
                       .sequences = {{cached + kNew, kNew}},
                       .tail = tail,
                       .distinct_pages = 100}));
}

TEST(PrefillLarge, LongPrefixFitsTheWorkspace) {
  ExpectLongPrefixFitsTheWorkspace(Tail::kNone, 1 << 18);
}

TEST(TailPrefillLarge, LongPrefixFitsTheWorkspace) {
  ExpectLongPrefixFitsTheWorkspace(Tail::kNewTokens, 1 << 14);
}

// A plan reads no tensor, so the shapes can be far larger than the memory behind them.
TEST_P(Large, WorkspaceIsBoundedAtTheLimits) {
  for (const int dim : {128, kMaxHeadDim}) {
    AttendProblem problem(Case({.head_dim = dim, .kv_heads = 8}, {40}));
    for (const int64_t batch : {1, 64, kMaxBatch}) {
      for (const int64_t heads : {8, 32, kMaxHeads}) {
        AttendArgs args = problem.args();
        const int64_t per_sequence = GetParam() == Step::kPrefill ? 2048 : args.queries.shape[0];
        const int64_t tokens = std::min<int64_t>(batch * per_sequence, kMaxTokensPerCall);
        const auto reshape = [](auto& tensor, std::initializer_list<int64_t> shape) {
          tensor = tensor.Dense(tensor.data, tensor.dtype, tensor.device, shape);
        };
        reshape(args.queries, {tokens, heads, dim});
        reshape(args.out, {tokens, heads, dim});
        reshape(*args.lse, {tokens, heads});
        reshape(args.page_table, {batch, kMaxSequenceLength / 16});
        reshape(args.seq_lens, {batch});
        if (args.query_starts.has_value()) reshape(*args.query_starts, {batch + 1});
        ASSERT_LE(PlanAttend(problem.cache().view(), args).value().workspace_bytes,
                  kMaxWorkspaceBytes)
            << "D=" << dim << " batch=" << batch << " heads=" << heads;
      }
    }
  }
}

}  // namespace
}  // namespace kvfold::test
