#include "src/cli/cache_pool.h"

#include <algorithm>

#include "kvfold/store.h"
#include "src/cli/noise.h"
#include "src/cli/tensors.h"
#include "src/core/arithmetic.h"
#include "src/core/status_macros.h"

namespace kvfold::cli {
namespace {

Tensor PagesAt(std::byte* data, Device device, const CacheShape& shape, int vector_bytes) {
  Tensor pages = Tensor::Dense(data, DType::kU8, device,
                               {shape.pages, shape.heads.kv_heads, shape.page_size, vector_bytes});
  if (shape.layout != PageLayout::kHeadMajor) {
    pages.strides[1] = vector_bytes;
    pages.strides[2] = int64_t{shape.heads.kv_heads} * vector_bytes;
  }
  return pages;
}

int64_t RegionBytes(const CacheShape& shape, int vector_bytes) {
  return RoundUp<int64_t>(shape.pages * shape.page_size * shape.heads.kv_heads * vector_bytes,
                          Rig::kAlignment);
}

// The bytes per head of the two tensors of a separate cache, or of the one of any other and 0.
std::pair<int, int> VectorBytes(const CacheShape& shape) {
  const int head_dim = shape.heads.head_dim;
  if (shape.layout != PageLayout::kSeparate) return {shape.format.SlotBytes(head_dim), 0};
  return {shape.format.key().Bytes(head_dim), shape.format.value().Bytes(head_dim)};
}

absl::StatusOr<CacheView> WrapAt(std::byte* data, Device device, const CacheShape& shape) {
  const auto [first, second] = VectorBytes(shape);
  const Tensor pages = PagesAt(data, device, shape, first);
  if (second == 0) return CacheView::Wrap(shape.format, pages, shape.heads.head_dim);
  const Tensor values = PagesAt(data + RegionBytes(shape, first), device, shape, second);
  return CacheView::Wrap(shape.format, pages, values, shape.heads.head_dim);
}

}  // namespace

int64_t CacheShape::BytesPerToken() const {
  const auto [first, second] = VectorBytes(*this);
  return int64_t{heads.kv_heads} * (first + second);
}

int64_t CacheShape::Bytes() const {
  const auto [first, second] = VectorBytes(*this);
  return RegionBytes(*this, first) + RegionBytes(*this, second);
}

absl::StatusOr<CachePool> CachePool::Allocate(Rig& rig, const CacheShape& shape, int copies) {
  const Device device = rig.device();
  KVFOLD_ASSIGN_OR_RETURN(Buffer memory, Buffer::Allocate(device, copies * shape.Bytes()));
  CachePool pool(std::move(memory), shape.Bytes());
  for (int copy = 0; copy < copies; ++copy) {
    KVFOLD_ASSIGN_OR_RETURN(const CacheView view, WrapAt(pool.data(copy), device, shape));
    pool.views_.push_back(view);
  }
  if (shape.balanced) KVFOLD_RETURN_IF_ERROR(pool.AddBalance(rig));
  return pool;
}

absl::Status CachePool::AddBalance(Rig& rig) {
  const int heads = view(0).num_kv_heads();
  const int head_dim = view(0).head_dim();
  KVFOLD_ASSIGN_OR_RETURN(Buffer halves,
                          rig.Upload(std::vector<float>(int64_t{2} * heads * head_dim, 0.5F)));
  const Tensor both =
      balance_.emplace(std::move(halves)).As(DType::kF32, {int64_t{2} * heads, head_dim});
  for (CacheView& view : views_) {
    KVFOLD_ASSIGN_OR_RETURN(
        view, view.WithKeyBalance({SliceRows(both, 0, heads), SliceRows(both, heads, heads)}));
  }
  return absl::OkStatus();
}

absl::Status CachePool::FillWithNoise(Rig& rig) {
  constexpr int64_t kElementsPerStore = int64_t{4} << 20;
  const CacheView& cache = view(0);
  const int64_t tokens = cache.num_pages() * cache.page_size();
  const int64_t elements_per_token = int64_t{cache.num_kv_heads()} * cache.head_dim();
  const int64_t step = std::min(tokens, kElementsPerStore / elements_per_token);
  KVFOLD_ASSIGN_OR_RETURN(const Buffer noise, rig.AllocateNoise(2 * step * elements_per_token));
  KVFOLD_ASSIGN_OR_RETURN(const Buffer slots, rig.Upload(Consecutive<int64_t>(0, tokens)));

  const Tensor vectors = noise.As(DType::kBf16, {2 * step, cache.num_kv_heads(), cache.head_dim()});
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    KVFOLD_RETURN_IF_ERROR(
        Store(cache, SliceRows(vectors, 0, count), SliceRows(vectors, step, count),
              SliceRows(slots.As(DType::kI64, {tokens}), first, count), rig.context()));
  }
  for (int copy = 1; copy < std::ssize(views_); ++copy) {
    KVFOLD_RETURN_IF_ERROR(rig.Copy(data(copy), data(0), bytes_per_copy_));
  }
  return rig.Wait();
}

std::vector<int32_t> ShuffledPages(int64_t pages) {
  std::vector<int32_t> order(pages);
  for (int32_t page = 0; page < pages; ++page) {
    order[page] = page;
    std::swap(order[page], order[RandomBits(page) % (page + 1U)]);
  }
  return order;
}

}  // namespace kvfold::cli
