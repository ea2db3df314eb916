// Calls refuse sizes beyond these.
#ifndef KVFOLD_LIMITS_H_
#define KVFOLD_LIMITS_H_

#include <cstdint>

namespace kvfold {

inline constexpr int kMinHeadDim = 32;
inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxHeads = 1024;  // Query heads, and so KV heads.
inline constexpr int kMaxBatch = 1 << 16;
inline constexpr int kMaxTokensPerCall = 1 << 20;
inline constexpr int kMaxSequenceLength = 1 << 24;  // Also the largest page.
inline constexpr int64_t kMaxPages = (int64_t{1} << 31) - 1;
inline constexpr int64_t kMaxWorkspaceBytes = int64_t{128} << 20;  // No plan asks for more.

}  // namespace kvfold

#endif  // KVFOLD_LIMITS_H_
