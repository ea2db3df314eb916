// Copies of one cache in a single allocation, for timed calls to rotate through.
#ifndef SRC_CLI_CACHE_POOL_H_
#define SRC_CLI_CACHE_POOL_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/buffer.h"
#include "kvfold/cache_view.h"
#include "kvfold/format.h"
#include "src/cli/catalog.h"
#include "src/cli/rig.h"

namespace kvfold::cli {

enum class PageLayout : uint8_t { kHeadMajor, kTokenMajor, kSeparate };
inline constexpr std::array<std::string_view, 3> kPageLayoutNames = {"head-major", "token-major",
                                                                     "separate"};

struct CacheShape {
  Format format;
  Heads heads;
  PageLayout layout;
  int page_size;
  int64_t pages;
  bool balanced = false;  // Whether it has a key balance.

  // Of all KV heads.
  int64_t BytesPerToken() const;
  // From one copy to the next.
  int64_t Bytes() const;
};

class CachePool {
 public:
  static absl::StatusOr<CachePool> Allocate(Rig& rig, const CacheShape& shape, int copies);

  // Stores random vectors in every slot of every copy.
  absl::Status FillWithNoise(Rig& rig);

  const CacheView& view(int copy) const { return views_[copy]; }
  std::byte* data(int copy) const { return memory_.data() + copy * bytes_per_copy_; }

 private:
  CachePool(Buffer memory, int64_t bytes_per_copy)
      : memory_(std::move(memory)), bytes_per_copy_(bytes_per_copy) {}

  absl::Status AddBalance(Rig& rig);

  Buffer memory_;
  std::optional<Buffer> balance_;
  int64_t bytes_per_copy_;
  std::vector<CacheView> views_;
};

// 0 to pages - 1, in the same random order on every run.
std::vector<int32_t> ShuffledPages(int64_t pages);

}  // namespace kvfold::cli

#endif  // SRC_CLI_CACHE_POOL_H_
