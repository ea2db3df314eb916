// A codec as the kernels read it: chunks of kChunkDim elements, in one of a few codings.
#ifndef SRC_CPU_CHUNK_FORMAT_H_
#define SRC_CPU_CHUNK_FORMAT_H_

#include <array>
#include <cstdint>

#include "kvfold/tensor.h"
#include "src/cpu/sizes.h"
#include "src/format/layout.h"

namespace kvfold::cpu {

enum class Coding : uint8_t {
  kF32,
  kF16,
  kBf16,
  kE4m3,
  kE5m2,
  kE4b15,
  kInt8,
  kNibbles,  // Codes of 2 and 3 bits are widened to nibbles first.
};

// The bytes of a 128-bit block, within which x86 shuffles work. It holds a chunk of nibbles.
inline constexpr int kBlockBytes = 16;

// Where each chunk keeps one bit field of its narrow codes.
struct BitPlane {
  std::array<int, kMaxChunks> offset;  // Of kBlockBytes that hold the fields.
  // Moves the fields of four codes from those bytes to each 16-bit lane.
  std::array<uint8_t, kMaxChunks * kBlockBytes> shuffle;
};

// Sixteen 16-bit integers, split into bytes for lookups in registers.
struct LevelTable {
  std::array<uint8_t, 16> low_bytes;
  std::array<uint8_t, 16> high_bytes;
};

inline constexpr float kRemainderUnit = 0x1p-15F;

// A level is (rounded + remainder * kRemainderUnit) * unit.
struct IntegerLevels {
  LevelTable rounded;
  LevelTable remainders;
  float unit;
  float peak;                // The largest magnitude, in units.
  float mean_squared_error;  // Of the rounding, in units.
};

enum class Role : uint8_t { kKeys, kValues };

struct ChunkFormat {
  Layout layout;
  Coding coding;
  int chunks;
  int chunks_per_block;
  // So that no read leaves the vector, the last chunk may overlap the one before it.
  std::array<int, kMaxChunks> first_element;
  std::array<int, kMaxChunks> offset;  // In the vector, or in its nibbles if they are widened.
  std::array<int, kMaxChunks> block;

  // The rest is for codes, not floats.
  std::array<float, 16> levels;
  IntegerLevels integers;
  BitPlane low_plane;
  BitPlane high_plane;

  bool IsFloat() const { return kvfold::IsFloat(layout.family); }
  bool IsNarrow() const { return layout.bits < 4; }
  int Columns() const { return chunks * kChunkDim; }
  int ChunkBytes() const { return IsNarrow() ? kBlockBytes : kChunkDim * layout.bits / 8; }
  // The element of its chunk that a code stands for, with codes counted in memory order.
  int ElementOfCode(int code) const {
    const bool halves_share_bytes = layout.family == Family::kBlockInt && layout.bits == 4;
    return halves_share_bytes ? code / 2 + code % 2 * (kChunkDim / 2) : code;
  }
  int ScaleOffset(int block) const { return block * layout.block_bytes + layout.scale_offset; }
};

ChunkFormat MakeChunkFormat(const Layout& layout, Role role);
// Of uncompressed vectors.
ChunkFormat MakeChunkFormat(DType dtype, int dim);

// Kernels read minmax codes less this, so that sums over many tokens do not cancel.
constexpr int MiddleCode(int bits) { return 1 << (bits - 1); }

// Kernels read e4m3 as the f16 with the same fields, which is this many times smaller.
constexpr float GainOfReading(Coding coding) { return coding == Coding::kE4m3 ? 256.0F : 1.0F; }

}  // namespace kvfold::cpu

#endif  // SRC_CPU_CHUNK_FORMAT_H_
