// The running softmax: turns a tile's scores into weights.
#if defined(SRC_CPU_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_SOFTMAX_INL_H_
#undef SRC_CPU_SOFTMAX_INL_H_
#else
#define SRC_CPU_SOFTMAX_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"
#include "src/core/calls.h"
#include "src/cpu/sizes.h"
#include "src/cpu/tile-inl.h"
#include "src/cpu/vectors-inl.h"
#include "src/cpu/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

inline constexpr float kLogitLimit = 1e30F;

// Weights are this many powers of two below exp(logit - peak), so that the weighted sum of the
// longest sequence of the largest floats is finite.
inline constexpr int kWeightShift = 25;
static_assert(kMaxSequenceLength < 1 << kWeightShift);

// Logits this far from the peak get no weight. Subnormal products are slow on some processors.
inline constexpr float kNegligible = -50;

// exp(x) / 2^kWeightShift for x <= 0, to a relative 3e-6. NaN stays NaN.
HWY_INLINE F32s WeightOf(F32s x) {
  // Adding this rounds to an integer, and leaves the result's biased exponent in the low bits.
  const F32s rounder = hn::Set(kF32, 0x1.8p23F + 127 - kWeightShift);
  const F32s log2_e = hn::Set(kF32, 1.44269504F);
  const F32s exponent = hn::MulAdd(x, log2_e, rounder);
  const F32s fraction = hn::MulAdd(x, log2_e, hn::Sub(rounder, exponent));
  F32s power = hn::Set(kF32, 0.00958285F);
  HWY_UNROLL(4)
  for (const float coefficient : {0.05590642F, 0.24024099F, 0.69312420F, 1.0F}) {
    power = hn::MulAdd(power, fraction, hn::Set(kF32, coefficient));
  }
  power = hn::Mul(power, hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kI32, exponent))));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kF32, kNegligible)), power);
}

class Softmax {
 public:
  Softmax(const AttendCall& call, const Scratch& scratch, int rows, int length)
      : call_(call), scratch_(scratch), rows_(rows), length_(length) {
    std::fill_n(scratch.sums, rows * scratch.SumsStride(), 0.0F);
    for (int row = 0; row < rows; ++row) scratch.rows[row].peak = -kLogitLimit;
  }

  // Replaces each row's scores with weights, which are 0 for the tokens that it does not see.
  // oracle[decode-softmax]: triton_turboquant_decode.py:229-313
  HWY_NOINLINE void Weigh(const Tile& tile) const {
    const bool is_plain = call_.softcap == 0 && call_.alibi == nullptr && SeesAll(tile, 0) &&
                          SeesAll(tile, rows_ - 1);
    for (int row = 0; row < rows_; ++row) {
      RowState& state = scratch_.rows[row];
      float* logits = scratch_.scores + row * kTileTokens;
      float* sums = scratch_.sums + row * scratch_.SumsStride();

      const F32s scale = hn::Set(kF32, state.logit_scale);
      const F32s shift = hn::Set(kF32, state.logit_shift);
      F32s peaks =
          Update(logits, [&](F32s score, int) HWY_ATTR { return hn::MulAdd(score, scale, shift); });
      if (!is_plain || !hn::AllTrue(kF32, hn::Le(hn::Abs(peaks), hn::Set(kF32, kLogitLimit)))) {
        peaks = ApplyOptions(tile, row, logits);
      }
      if (HWY_UNLIKELY(!hn::AllFalse(kF32, hn::Gt(peaks, hn::Set(kF32, state.peak))))) {
        const float peak = hn::ReduceMax(kF32, peaks);
        const float change = state.peak - peak;
        Scale(sums, scratch_.SumsStride(), change < kNegligible ? 0 : std::exp(change));
        state.peak = peak;
      }

      const F32s peak = hn::Set(kF32, state.peak);
      F32s total = hn::Zero(kF32);
      HWY_UNROLL(8)
      for (int i = 0; i < kTileTokens; i += kLanes) {
        const F32s weights = WeightOf(hn::Sub(hn::Load(kF32, logits + i), peak));
        hn::Store(weights, kF32, logits + i);
        total = hn::Add(total, weights);
      }
      AddTo(total, sums + scratch_.columns);
    }
  }

  float SumOfWeights(int row) const {
    const float* sums = scratch_.sums + row * scratch_.SumsStride();
    return hn::ReduceSum(kF32, hn::Load(kF32, sums + scratch_.columns));
  }

  Mass MassOfRow(int row) const {
    return {.peak = scratch_.rows[row].peak,
            .sum = SumOfWeights(row) * static_cast<float>(1 << kWeightShift)};
  }

 private:
  // Replaces each vector of a row with change(vector, first token). Returns each lane's maximum.
  template <class Change>
  static HWY_INLINE F32s Update(float* logits, const Change& change) {
    F32s peaks = hn::Set(kF32, -INFINITY);
    HWY_UNROLL(8)
    for (int i = 0; i < kTileTokens; i += kLanes) {
      const F32s x = change(hn::Load(kF32, logits + i), i);
      hn::Store(x, kF32, logits + i);
      peaks = hn::Max(peaks, x);
    }
    return peaks;
  }

  // In tokens from the start of the tile.
  // oracle[attend-mask]: triton_attention_helpers.py:307-337
  KeyRange VisibleTokens(const Tile& tile, int row) const {
    const int position = scratch_.rows[row].position;
    const KeyRange keys = call_.VisibleKeys(position, position, length_);
    return {keys.begin - tile.first_position, std::min(keys.end - tile.first_position, tile.count)};
  }

  bool SeesAll(const Tile& tile, int row) const {
    const KeyRange visible = VisibleTokens(tile, row);
    return visible.begin <= 0 && visible.end == kTileTokens;
  }

  // oracle[attend-score-order]: triton_unified_attention.py:536-554
  // oracle[attend-softcap]: triton_attention_helpers.py:27-36
  // oracle[attend-alibi]: triton_attention_helpers.py:388-397
  HWY_NOINLINE F32s ApplyOptions(const Tile& tile, int row, float* logits) const {
    const RowState& state = scratch_.rows[row];
    if (call_.softcap != 0) {
      const F32s cap = hn::Set(kF32, call_.softcap);
      for (int i = 0; i < kTileTokens; i += kLanes) {
        const F32s x = hn::Load(kF32, logits + i);
        const F32s capped = hn::Mul(cap, hn::Tanh(kF32, SaturateLanes(hn::Div(x, cap), 20)));
        hn::Store(hn::IfThenElse(hn::IsNaN(x), x, capped), kF32, logits + i);
      }
    }
    const KeyRange visible = VisibleTokens(tile, row);
    const I32s query = hn::Set(kI32, state.position - tile.first_position);
    return Update(logits, [&](F32s x, int first) HWY_ATTR {
      const I32s token = hn::Iota(kI32, first);
      x = SaturateLanes(x, kLogitLimit);
      if (call_.alibi != nullptr) {
        const F32s distance = hn::ConvertTo(kF32, hn::Abs(hn::Sub(token, query)));
        x = SaturateLanes(hn::NegMulAdd(hn::Set(kF32, state.slope), distance, x), kLogitLimit);
      }
      const auto is_seen = hn::AndNot(hn::Lt(token, hn::Set(kI32, visible.begin)),
                                      hn::Lt(token, hn::Set(kI32, visible.end)));
      return hn::IfThenElse(hn::RebindMask(kF32, is_seen), x, hn::Set(kF32, -INFINITY));
    });
  }

  const AttendCall& call_;
  const Scratch& scratch_;
  int rows_;
  int length_;
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_SOFTMAX_INL_H_
