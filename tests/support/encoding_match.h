// Compares two encodings of one vector, and demands a reason for each difference.
#ifndef TESTS_SUPPORT_ENCODING_MATCH_H_
#define TESTS_SUPPORT_ENCODING_MATCH_H_

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "src/format/layout.h"

namespace kvfold::test {

// OK if the bytes are identical, or differ only as f32 arithmetic in another order can make them:
//  - an mse, turbo or minmax code is its neighbour, and float64 shows the element to be a tie;
//  - their f16 scale is one last place away (for turbo, from the scale that those codes call for);
//  - a NaN has other bits, or its block other codes.
// `vector` is what was encoded. Each encoding has layout.bytes bytes.
absl::Status MatchEncoding(const Layout& layout, std::span<const float> vector,
                           std::span<const uint8_t> expected, std::span<const uint8_t> actual);

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_ENCODING_MATCH_H_
