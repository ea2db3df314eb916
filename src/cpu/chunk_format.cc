#include "src/cpu/chunk_format.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kvfold/tensor.h"
#include "src/cpu/sizes.h"
#include "src/format/codec_table.h"
#include "src/format/elements.h"
#include "src/format/layout.h"

namespace kvfold::cpu {
namespace {

// The largest level whose square, summed over a chunk, fits 32 bits.
constexpr float kKeyLevelPeak = 11585;
// Leaves the weights of a tile 13 bits each, when they are equal.
constexpr float kValueLevelPeak = 4095;

Coding CodingOf(const Layout& layout) {
  switch (layout.family) {
    case Family::kF16:
      return Coding::kF16;
    case Family::kBf16:
      return Coding::kBf16;
    case Family::kE4m3:
      return Coding::kE4m3;
    case Family::kE5m2:
      return Coding::kE5m2;
    case Family::kE4b15:
      return Coding::kE4b15;
    default:
      return layout.bits == 8 ? Coding::kInt8 : Coding::kNibbles;
  }
}

// The byte that holds the first bit of one of an element's fields.
int OffsetOf(const Layout& layout, int element, BitField CodePlace::* field) {
  const CodePlace place = PlaceOfCode(layout.family, layout.bits, element % layout.block_dim);
  return element / layout.block_dim * layout.block_bytes + layout.codes_offset +
         (place.*field).offset / 8;
}

BitPlane MakeBitPlane(const ChunkFormat& format, BitField CodePlace::* field) {
  const Layout& layout = format.layout;
  const int width = (PlaceOfCode(layout.family, layout.bits, 0).*field).width;
  BitPlane plane = {};
  for (int chunk = 0; chunk < format.chunks; ++chunk) {
    const int start = OffsetOf(layout, format.first_element[chunk], field);
    plane.offset[chunk] = std::max(0, std::min(start, layout.bytes - kBlockBytes));
    for (int byte = 0; byte < kBlockBytes; ++byte) {
      const int source = start - plane.offset[chunk] + byte / 2 * 4 * width / 8 + byte % 2;
      plane.shuffle[chunk * kBlockBytes + byte] = std::min(source, kBlockBytes - 1);
    }
  }
  return plane;
}

void PlaceChunks(ChunkFormat& format) {
  const Layout& layout = format.layout;
  format.chunks = CeilDiv(layout.coded_dim, kChunkDim);
  format.chunks_per_block = format.chunks / layout.blocks;
  const int last_start = RoundUp(layout.coded_dim, format.IsFloat() ? 1 : 2) - kChunkDim;
  for (int chunk = 0; chunk < format.chunks; ++chunk) {
    format.block[chunk] = chunk / format.chunks_per_block;
    if (format.IsNarrow()) {
      format.first_element[chunk] = chunk * kChunkDim;
      format.offset[chunk] = chunk * kBlockBytes;
    } else {
      format.first_element[chunk] = std::min(chunk * kChunkDim, last_start);
      format.offset[chunk] = OffsetOf(layout, format.first_element[chunk], &CodePlace::low);
    }
  }
  if (!format.IsNarrow()) return;
  format.low_plane = MakeBitPlane(format, &CodePlace::low);
  format.high_plane = MakeBitPlane(format, &CodePlace::high);
}

// Returns the integer that the level rounds to.
int16_t SetEntry(LevelTable& table, int code, double level) {
  const auto rounded = static_cast<int16_t>(std::lrint(level));
  table.low_bytes[code] = rounded & 0xFF;
  table.high_bytes[code] = (rounded >> 8) & 0xFF;
  return rounded;
}

// oracle[q4-0-read]: ggml-quants.c:459-477
void SetLevels(ChunkFormat& format, Role role) {
  const Layout& layout = format.layout;
  const auto middle = static_cast<float>(MiddleCode(layout.bits));
  IntegerLevels& integers = format.integers;
  integers.unit = 1;
  integers.peak = middle;
  if (format.coding != Coding::kNibbles) return;

  const int count = 1 << layout.bits;
  const bool has_codebook = IsRotated(layout.family);
  if (has_codebook) {
    integers.peak = role == Role::kKeys ? kKeyLevelPeak : kValueLevelPeak;
    integers.unit = layout.codebook.levels[count - 1] / integers.peak;
  }
  for (int code = 0; code < count; ++code) {
    format.levels[code] =
        has_codebook ? layout.codebook.levels[code] : static_cast<float>(code) - middle;
    const double exact = double{format.levels[code]} / integers.unit;
    const auto error = static_cast<float>(exact - SetEntry(integers.rounded, code, exact));
    SetEntry(integers.remainders, code, error / kRemainderUnit);
    integers.mean_squared_error += error * error / static_cast<float>(count);
  }
}

}  // namespace

ChunkFormat MakeChunkFormat(const Layout& layout, Role role) {
  ChunkFormat format = {};
  format.layout = layout;
  format.coding = CodingOf(layout);
  PlaceChunks(format);
  if (!format.IsFloat()) SetLevels(format, role);
  return format;
}

ChunkFormat MakeChunkFormat(DType dtype, int dim) {
  // No codec is f32, but it lies in memory as a bf16 of twice the width would.
  const Family family = dtype == DType::kF16 ? Family::kF16 : Family::kBf16;
  ChunkFormat format = {};
  format.layout = MakeGeometry({"", family, 8 * SizeOf(dtype)}, dim);
  format.coding = dtype == DType::kF32 ? Coding::kF32 : CodingOf(format.layout);
  PlaceChunks(format);
  return format;
}

}  // namespace kvfold::cpu
