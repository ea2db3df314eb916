// The one matrix kernel, for queries times keys and for weights times values.
//
// Its right side is a panel: for each step of the sum, a strip of kStripLanes lanes. A lane is an
// f32, an f16, or two 16-bit integers, which make a step cover two terms.
#if defined(SRC_CPU_MULTIPLY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_MULTIPLY_INL_H_
#undef SRC_CPU_MULTIPLY_INL_H_
#else
#define SRC_CPU_MULTIPLY_INL_H_
#endif

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/tile.h"
#include "src/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

inline constexpr int kStripLanes = 2 * kLanes;
// Two vectors of sums for each row stay in registers.
inline constexpr int kMostRows = kLanes == 16 ? 8 : 4;

struct IntegerPair {
  int16_t first;
  int16_t second;
};

template <typename Lane>
HWY_INLINE auto LoadPanel(const Lane* lanes) {
  if constexpr (std::is_same_v<Lane, IntegerPair>) {
    return LoadBytes(kI16, lanes);
  } else if constexpr (std::is_same_v<Lane, float>) {
    return LoadFloats<Coding::kF32>(kF32, lanes);
  } else {
    return LoadFloats<Coding::kF16>(kF32, lanes);
  }
}

HWY_INLINE F32s BroadcastStep(const float* row, ptrdiff_t step) { return hn::Set(kF32, row[step]); }
HWY_INLINE I16s BroadcastStep(const int16_t* row, ptrdiff_t step) {
  return hn::BitCast(kI16, hn::Set(kI32, LoadScalar<int32_t>(row + 2 * step)));
}

HWY_INLINE F32s AddProduct(F32s a, F32s b, F32s sum) { return hn::MulAdd(a, b, sum); }
HWY_INLINE I32s AddProduct(I16s a, I16s b, I32s sum) { return MulAddPairs(a, b, sum); }

// Calls emit(row, lane, sums) for each vector of the product. `steps` is a multiple of 4.
template <int kRows, int kPanelStride, typename Left, typename Lane, class Emit>
HWY_INLINE void Multiply(const Left* left, ptrdiff_t left_stride, const Lane* panel, int steps,
                         const Emit& emit) {
  // With few rows, alternate steps go to separate sums, to hide the latency of a multiply-add.
  constexpr int kChains = kRows <= 2 ? 4 / kRows : 1;
  constexpr hn::Repartition<std::conditional_t<std::is_same_v<Left, float>, float, int32_t>, F32Tag>
      kSum;
  hn::Vec<decltype(kSum)> sums[kChains * kRows][2];
  HWY_UNROLL(8)
  for (auto& pair : sums) pair[0] = pair[1] = hn::Zero(kSum);

  for (ptrdiff_t step = 0; step < steps; step += kChains, panel += kChains * kPanelStride) {
    HWY_UNROLL(4)
    for (int chain = 0; chain < kChains; ++chain) {
      const auto first = LoadPanel(panel + chain * kPanelStride);
      const auto second = LoadPanel(panel + chain * kPanelStride + kLanes);
      HWY_UNROLL(8)
      for (int row = 0; row < kRows; ++row) {
        const auto factor = BroadcastStep(left + row * left_stride, step + chain);
        auto& pair = sums[chain * kRows + row];
        pair[0] = AddProduct(factor, first, pair[0]);
        pair[1] = AddProduct(factor, second, pair[1]);
      }
    }
  }

  HWY_UNROLL(8)
  for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(2)
    for (int half = 0; half < 2; ++half) {
      auto total = sums[row][half];
      HWY_UNROLL(4)
      for (int chain = 1; chain < kChains; ++chain) {
        total = hn::Add(total, sums[chain * kRows + row][half]);
      }
      emit(row, half * kLanes, total);
    }
  }
}

HWY_INLINE void AddScaled(I32s sum, F32s gain, float* total) {
  hn::Store(hn::MulAdd(hn::ConvertTo(kF32, sum), gain, hn::Load(kF32, total)), kF32, total);
}

// The unit in which to round factors whose magnitudes have this sum, so that their products with
// levels up to `level_peak` sum within 32 bits. The margin covers the rounding.
HWY_INLINE float UnitForSum(float sum_of_magnitudes, float level_peak) {
  return sum_of_magnitudes * (level_peak * 0x1.01p-31F);
}

// Calls visit(first_row, count) for groups that cover the rows, with the count as a constant.
template <class Visit>
HWY_INLINE void ForEachRowGroup(int rows, const Visit& visit) {
  int row = 0;
  const auto take = [&]<int kRows>(std::integral_constant<int, kRows> count) HWY_ATTR {
    for (; row + kRows <= rows; row += kRows) visit(row, count);
  };
  if constexpr (kMostRows > 4) take(std::integral_constant<int, kMostRows>());
  take(std::integral_constant<int, 4>());
  take(std::integral_constant<int, 2>());
  take(std::integral_constant<int, 1>());
}

// Few rows convert an f16 panel as they multiply. More are better off converting it once.
HWY_INLINE bool ShouldWidenHalves(int rows) { return rows > kMostRows; }

inline void WidenHalves(const void* panel, int count, float* wide) {
  for (int i = 0; i < count; i += kLanes) {
    hn::Store(LoadPanel(static_cast<const hwy::float16_t*>(panel) + i), kF32, wide + i);
  }
}

// Reads the f16 at `offset` in each vector of a tile.
inline void GatherHalves(const TileVectors& vectors, int offset, float* out) {
  HWY_ALIGN uint16_t halves[kTileTokens];
  HWY_UNROLL(8)
  for (int i = 0; i < kTileTokens; ++i) halves[i] = LoadScalar<uint16_t>(vectors[i] + offset);
  WidenHalves(halves, kTileTokens, out);
}

// Turns codes, one to a byte, into integer levels, without leaving registers.
template <class D>
class LevelTable {
 public:
  using Bytes = hn::Vec<hn::Repartition<uint8_t, D>>;

  explicit LevelTable(const IntegerLevels& levels)
      : low_(hn::LoadDup128(hn::DFromV<Bytes>(), levels.low_bytes.data())),
        high_(hn::LoadDup128(hn::DFromV<Bytes>(), levels.high_bytes.data())) {}

  // Calls emit(nibble, half, levels): the low or high nibbles of either half of each 128-bit block.
  template <class V, class Emit>
  HWY_INLINE void LookUpNibbles(V packed, const Emit& emit) const {
    const hn::DFromV<Bytes> d;
    const Bytes bytes = hn::BitCast(d, packed);
    HWY_UNROLL(2)
    for (int nibble = 0; nibble < 2; ++nibble) {
      const Bytes codes = nibble == 0 ? hn::And(bytes, hn::Set(d, 0xF)) : hn::ShiftRight<4>(bytes);
      const Bytes low = hn::TableLookupBytes(low_, codes);
      const Bytes high = hn::TableLookupBytes(high_, codes);
      emit(nibble, 0, hn::BitCast(D(), hn::InterleaveLower(d, low, high)));
      emit(nibble, 1, hn::BitCast(D(), hn::InterleaveUpper(d, low, high)));
    }
  }

 private:
  Bytes low_;
  Bytes high_;
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_MULTIPLY_INL_H_
