// Encodes and decodes one head's vector, an element at a time.
#ifndef SRC_REFERENCE_CODEC_H_
#define SRC_REFERENCE_CODEC_H_

#include <cstdint>
#include <span>

#include "src/format/layout.h"

namespace kvfold::reference {

// Writes layout.bytes bytes, in the f32 arithmetic that defines the codec, and returns whether the
// vector saturated. `scale` is the cache's FP8 scale, and 1 for the other codecs.
bool Encode(const Layout& layout, std::span<const float> vector, float scale, uint8_t* bytes);

// What those bytes hold, in the basis that Encode was given.
void Decode(const Layout& layout, const uint8_t* bytes, float scale, std::span<double> vector);

// The number of the codebook's thresholds that are <= x.
uint32_t CodebookCode(const Layout& layout, double x);

}  // namespace kvfold::reference

#endif  // SRC_REFERENCE_CODEC_H_
