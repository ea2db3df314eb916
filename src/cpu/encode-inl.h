// Encodes one vector with any codec.
#if defined(SRC_CPU_ENCODE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_ENCODE_INL_H_
#undef SRC_CPU_ENCODE_INL_H_
#else
#define SRC_CPU_ENCODE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "kvfold/limits.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/rotation-inl.h"
#include "src/cpu/sizes.h"
#include "src/cpu/vectors-inl.h"
#include "src/format/floats.h"
#include "src/format/layout.h"
#include "src/format/quantize.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// Packs `count` codes, one to a byte, into kWidth bits each, from bit kShift of each code. Reads up
// to the end of a vector, and writes only bytes that hold a code.
template <int kWidth, int kShift = 0>
HWY_INLINE void PackCodes(const uint8_t* codes, int count, uint8_t* bytes) {
  constexpr hn::Repartition<uint64_t, F32Tag> kU64;
  constexpr int kWords = kLanes / 2;
  constexpr uint64_t kOne = (1 << kWidth) - 1;
  constexpr uint64_t kTwo = (1 << 2 * kWidth) - 1;
  std::array<uint8_t, kMaxHeadDim / 2 + sizeof(uint64_t)> packed;
  for (int i = 0; i < count; i += 8 * kWords) {
    auto x = hn::And(hn::ShiftRight<kShift>(LoadBytes(kU64, codes + i)),
                     hn::Set(kU64, kOne * 0x0101010101010101));
    x = hn::And(hn::Or(x, hn::ShiftRight<8 - kWidth>(x)), hn::Set(kU64, kTwo * 0x0001000100010001));
    x = hn::And(hn::Or(x, hn::ShiftRight<16 - 2 * kWidth>(x)), hn::Set(kU64, 0x0000FFFF0000FFFF));
    std::array<uint64_t, kWords> words;
    hn::StoreU(hn::Or(x, hn::ShiftRight<32 - 4 * kWidth>(x)), kU64, words.data());
    // Each word's spare bytes are overwritten by the next.
    for (int w = 0; w < kWords; ++w) std::memcpy(&packed[(i / 8 + w) * kWidth], &words[w], 8);
  }
  std::memcpy(bytes, packed.data(), CeilDiv(count * kWidth, 8));
}

class Encoder {
 public:
  Encoder(const Layout& layout, int head_dim)
      : layout_(layout),
        head_dim_(head_dim),
        padded_dim_(RoundUp(layout.coded_dim, kMaxLanes)),
        limit_(ElementLimit(layout.family, layout.bits)) {}

  // Returns whether the vector saturated.
  bool Encode(const std::byte* row, DType dtype, float fp8_scale, uint8_t* vector) {
    ReadRow(row, dtype, head_dim_, padded_dim_, elements_.data());
    if (IsFloat(layout_.family)) return EncodeFloats(fp8_scale, vector);
    bool saturated = false;
    for (int i = 0; i < layout_.blocks; ++i) {
      saturated |= EncodeBlock(&elements_[i * layout_.block_dim], vector + i * layout_.block_bytes);
    }
    return saturated;
  }

 private:
  struct Screening {
    bool clipped;
    bool has_nan;
  };

  HWY_INLINE Screening Screen(const float* values, int count) const {
    auto all_fit = hn::FirstN(kF32, kLanes);
    for (int i = 0; i < count; i += kLanes) {
      const F32s magnitude = hn::Abs(hn::LoadU(kF32, values + i));
      all_fit = hn::And(all_fit, hn::Le(magnitude, hn::Set(kF32, limit_)));
    }
    if (hn::AllTrue(kF32, all_fit)) return {false, false};
    return {std::any_of(values, values + count, [&](float x) { return std::fabs(x) > limit_; }),
            std::any_of(values, values + count, [](float x) { return std::isnan(x); })};
  }

  // oracle[plain-write]: cache_kernels.cu:245-251
  // oracle[fp8-write]: quant_utils.cuh:496-503
  bool EncodeFloats(float fp8_scale, uint8_t* vector) {
    float* values = elements_.data();
    for (int i = 0; fp8_scale != 1 && i < padded_dim_; i += kLanes) {
      hn::StoreU(hn::Div(hn::LoadU(kF32, values + i), hn::Set(kF32, fp8_scale)), kF32, values + i);
    }
    const Screening screening = Screen(values, padded_dim_);
    switch (layout_.family) {
      case Family::kE4m3:
        WriteLanes<uint8_t>(values, head_dim_, limit_, vector,
                            [](F32s x) HWY_ATTR { return NarrowFloats<8, 3, 7>(x); });
        return screening.clipped;
      case Family::kE5m2:
        WriteLanes<uint8_t>(values, head_dim_, limit_, vector,
                            [](F32s x) HWY_ATTR { return NarrowFloats<8, 2, 15>(x); });
        return screening.clipped;
      case Family::kE4b15:
        WriteLanes<uint8_t>(values, head_dim_, limit_, vector,
                            [](F32s x) HWY_ATTR { return NarrowToE4b15(x); });
        return screening.clipped || screening.has_nan;
      default:
        WriteRow(values, head_dim_, layout_.family == Family::kF16 ? DType::kF16 : DType::kBf16,
                 vector);
        return screening.clipped;
    }
  }

  bool EncodeBlock(float* values, uint8_t* block) {
    const int count = RoundUp(layout_.block_dim, kLanes);
    const Screening screening = Screen(values, count);
    for (int i = 0; (screening.clipped || screening.has_nan) && i < count; ++i) {
      values[i] = std::isnan(values[i]) ? 0 : Saturate(values[i], limit_);
    }
    const float scale = layout_.family == Family::kMinmax     ? EncodeMinmax(values, block)
                        : layout_.family == Family::kBlockInt ? EncodeBlockInt(values, block)
                                                              : EncodeRotated(values, block);
    WriteHalf(screening.has_nan ? NAN : scale, block + layout_.scale_offset);
    return screening.clipped || (!screening.has_nan && std::fabs(scale) > kF16Max);
  }

  static HWY_INLINE void WriteHalf(float x, uint8_t* bytes) {
    const uint16_t half = FloatToHalf(x);
    std::memcpy(bytes, &half, sizeof(half));
  }

  // Sets codes_ to code_of(x) for each vector x of `count` values.
  template <class CodeOf>
  HWY_INLINE void SetCodes(const float* values, int count, const CodeOf& code_of) {
    for (int i = 0; i < count; i += kLanes) {
      const U32s codes = hn::BitCast(kU32, code_of(hn::LoadU(kF32, values + i)));
      StoreBytes(hn::TruncateTo(hn::Rebind<uint8_t, F32Tag>(), codes), &codes_[i]);
    }
  }

  // The codes after the first `count` fill the last byte.
  void WriteCodes(int count, uint8_t* block) const {
    uint8_t* bytes = block + layout_.codes_offset;
    if (layout_.bits == 4) return PackCodes<4>(codes_.data(), count, bytes);
    if (layout_.bits == 3 && layout_.family != Family::kTurbo) {
      return PackCodes<3>(codes_.data(), count, bytes);
    }
    PackCodes<2>(codes_.data(), count, bytes);
    if (layout_.bits == 3) PackCodes<1, 2>(codes_.data(), count, bytes + kTurboLowPlaneBytes);
  }

  struct Extremes {
    float least;
    float most;
  };

  static HWY_INLINE Extremes ExtremesOf(const float* values, int count) {
    F32s least = hn::LoadU(kF32, values);
    F32s most = least;
    CoverExactly(count, [&](int i) HWY_ATTR {
      least = hn::Min(least, hn::LoadU(kF32, values + i));
      most = hn::Max(most, hn::LoadU(kF32, values + i));
    });
    return {hn::ReduceMin(kF32, least), hn::ReduceMax(kF32, most)};
  }

  // These three write a block but for its scale, which they return.
  // oracle[minmax-write3]: triton_turboquant_store.py:45-95
  // oracle[minmax-write4]: triton_turboquant_store.py:98-136
  float EncodeMinmax(const float* values, uint8_t* block) {
    const Extremes range = ExtremesOf(values, head_dim_);
    const float step = MinmaxStep(range.least, range.most, layout_.bits);
    const F32s top = hn::Set(kF32, static_cast<float>((1 << layout_.bits) - 1));
    SetCodes(values, RoundUp(head_dim_, 8), [&](F32s x) HWY_ATTR {
      const F32s steps = hn::Div(hn::Sub(x, hn::Set(kF32, range.least)), hn::Set(kF32, step));
      const F32s position = hn::Add(steps, hn::Set(kF32, 0.5F));
      return hn::ConvertInRangeTo(kI32, hn::Clamp(position, hn::Zero(kF32), top));
    });
    WriteCodes(head_dim_, block);
    WriteHalf(range.least, block + layout_.scale_offset + 2);
    return step;
  }

  // oracle[q8-0-write]: ggml-quants.c:276-299
  // oracle[q4-0-write]: ggml-quants.c:113-148
  float EncodeBlockInt(const float* values, uint8_t* block) {
    const Extremes range = ExtremesOf(values, kIntBlockDim);
    float peak = range.most > -range.least ? range.most : range.least;
    if (range.most == -range.least) {
      const auto is_peak = [&](float x) { return std::fabs(x) == range.most; };
      peak = range.most == 0 ? 0 : *std::find_if(values, values + kIntBlockDim, is_peak);
    }
    const float step = BlockIntStep(peak, layout_.bits);
    const F32s inverse = hn::Set(kF32, BlockIntInverse(step));
    uint8_t* bytes = block + layout_.codes_offset;
    if (layout_.bits == 8) {
      SetCodes(values, kIntBlockDim, [&](F32s x) HWY_ATTR {
        // With the float just below a half, truncation rounds exactly as roundf does.
        const F32s steps = hn::Mul(x, inverse);
        const F32s almost_half = hn::CopySignToAbs(hn::Set(kF32, 0x1.FFFFFEp-2F), steps);
        return hn::ConvertInRangeTo(kI32, hn::Add(steps, almost_half));
      });
      std::memcpy(bytes, codes_.data(), kIntBlockDim);
      return step;
    }
    SetCodes(values, kIntBlockDim, [&](F32s x) HWY_ATTR {
      const F32s position = hn::Add(hn::Mul(x, inverse), hn::Set(kF32, 8.5F));
      return hn::ConvertInRangeTo(kI32, hn::Min(position, hn::Set(kF32, 15)));
    });
    const hn::Full128<uint16_t> half;
    const auto high = hn::ShiftLeft<4>(LoadBytes(half, &codes_[kIntBlockDim / 2]));
    StoreBytes(hn::Or(LoadBytes(half, codes_.data()), high), bytes);
    return step;
  }

  // Sets codes_, and for turbo returns the sum of the chosen levels' squares. Codebooks are
  // symmetric, so only the positive thresholds are compared.
  // oracle[mse-bucketize]: triton_turboquant_store.py:281-293
  template <int kBits>
  HWY_INLINE float ChooseLevels(const float* values) {
    constexpr int kHalf = 1 << (kBits - 1);
    const Codebook& book = layout_.codebook;
    SetCodes(values, layout_.block_dim, [&](F32s x) HWY_ATTR {
      const I32s negative = hn::BitCast(kI32, hn::VecFromMask(kF32, hn::Lt(x, hn::Zero(kF32))));
      // Magnitudes order as their bits do. A tie goes up, so outward only for a positive x.
      const I32s magnitude = hn::Add(hn::BitCast(kI32, hn::Abs(x)), negative);
      I32s rank = hn::Set(kI32, kHalf - 1);
      HWY_UNROLL(8)
      for (int i = kHalf; i < 2 * kHalf - 1; ++i) {
        const I32s threshold = hn::BitCast(kI32, hn::Set(kF32, book.thresholds[i]));
        rank = hn::Add(rank, hn::VecFromMask(kI32, hn::Lt(magnitude, threshold)));
      }
      return hn::Add(hn::Xor(rank, negative), hn::Set(kI32, kHalf));
    });
    if (layout_.family == Family::kMse) return 0;
    std::array<float, 4> sums = {};
    for (int i = 0; i < kTurboBlockDim; i += 4) {
      HWY_UNROLL(4)
      for (int j = 0; j < 4; ++j)
        sums[j] += book.levels[codes_[i + j]] * book.levels[codes_[i + j]];
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
  }

  // oracle[mse-normalize]: triton_turboquant_store.py:414-417
  // oracle[turbo3-write]: ggml-turbo-quant.c:276-337
  float EncodeRotated(float* values, uint8_t* block) {
    const float norm = std::sqrt(SumOfSquares(values, layout_.block_dim));
    Scale(values, layout_.block_dim, UnitGain(layout_.family, norm));
    RotateBlock(layout_, values);
    const float level_squares = layout_.bits == 2   ? ChooseLevels<2>(values)
                                : layout_.bits == 3 ? ChooseLevels<3>(values)
                                                    : ChooseLevels<4>(values);
    WriteCodes(layout_.block_dim, block);
    return layout_.family == Family::kMse ? norm : norm / std::sqrt(level_squares);
  }

  const Layout& layout_;
  int head_dim_;
  int padded_dim_;
  float limit_;
  HWY_ALIGN std::array<float, kMaxHeadDim> elements_;
  HWY_ALIGN std::array<uint8_t, kMaxHeadDim> codes_ = {};
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_ENCODE_INL_H_
