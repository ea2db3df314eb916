// The decode kernels that are compiled. The planner and the tests read this same list.
#ifndef SRC_CUDA_DECODE_VARIANTS_H_
#define SRC_CUDA_DECODE_VARIANTS_H_

#include <array>
#include <string_view>

#include "src/cuda/codecs/reader_shape.h"
#include "src/format/codec_table.h"

namespace kvfold::cuda {

// A column is one query head of one query: the N of an MMA.
inline constexpr int kTileColumns = 8;

struct Variant {
  int dim;  // The head size; with kAnyCodec, the largest one.
  int column_tiles;
  int key = kAnyCodec;  // Rows of kCodecTable.
  int value = kAnyCodec;

  constexpr int Columns() const { return column_tiles * kTileColumns; }
  // As many as leave each thread the registers that it needs. Only sm_90's compiler fits the larger
  // kernels that tightly.
  constexpr int MaxWarps(int arch) const {
    const int accumulators = dim / 4 * column_tiles;
    const int most = accumulators <= 32 && column_tiles == 1 ? 16 : accumulators <= 64 ? 12 : 8;
    const bool tight = dim >= 128 && (key == kAnyCodec || column_tiles > 1);
    return tight && arch != 90 && most > 8 ? most - 4 : most;
  }
  // Where they can, 16 warps leave room for a block of the combine kernel.
  constexpr int MaxRegisters(int arch) const {
    if (MaxWarps(arch) == 16) return arch == 90 && (key != kAnyCodec || dim < 128) ? 112 : 128;
    return MaxWarps(arch) == 12 ? 168 : 255;
  }
};

constexpr int RowOf(std::string_view codec) {
  int row = 0;
  while (kCodecTable.at(row).name != codec) ++row;
  return row;
}

// The first that fits a call runs it. The kernels for any format come last.
inline constexpr auto kVariants = std::to_array<Variant>({
    {128, 1, RowOf("fp8_e4m3"), RowOf("minmax4")},
    {128, 1, RowOf("mse4"), RowOf("minmax4")},
    {128, 1, RowOf("mse3"), RowOf("minmax4")},
    {128, 1, RowOf("mse3"), RowOf("minmax3")},
    {128, 1, RowOf("turbo3"), RowOf("turbo3")},
    {128, 1, RowOf("turbo4"), RowOf("turbo4")},
    {128, 2, RowOf("mse4"), RowOf("minmax4")},
    {128, 2, RowOf("mse3"), RowOf("minmax4")},
    {128, 2, RowOf("mse3"), RowOf("minmax3")},
    {64, 1},
    {64, 2},
    {128, 1},
    {128, 2},
    {256, 1},
    {512, 1},
});

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_VARIANTS_H_
