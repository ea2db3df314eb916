// The softmax of a consumer warp: turns a stage's scores into weights.
#ifndef SRC_CUDA_PREFILL_WEIGHER_CUH_
#define SRC_CUDA_PREFILL_WEIGHER_CUH_

#include <cmath>
#include <cstdint>

#include "src/cuda/prefill/products.cuh"
#include "src/cuda/prefill/stages.cuh"
#include "src/cuda/prefill/warp_columns.cuh"
#include "src/cuda/softmax/logits.cuh"

namespace kvfold::cuda {

// What a lane has gathered for its two rows. A key's weight is 2^(logit - reference).
template <PrefillShape kShape>
struct RowTotals {
  float references[2] = {kNoLogit, kNoLogit};
  float weights[2] = {};  // Over this lane's keys.
  typename Products<kShape>::Sums sums = {};
};

// Lives for one phase.
template <PrefillShape kShape>
class Weigher {
 public:
  using Stages = StageRing<kShape>;
  using Scores = typename Products<kShape>::Scores;
  using Weights = typename Products<kShape>::Weights;

  KVFOLD_DEVICE Weigher(const WarpColumns<kShape>& columns, const Phase& phase,
                        RowTotals<kShape>& totals)
      : columns_(columns),
        call_(columns.params().call),
        phase_(phase),
        totals_(totals),
        common_(columns.CommonKeys(phase.keys)),
        factors_{columns.Terms(LaneRow()).factor, columns.Terms(LaneRow() + 8).factor} {}

  // Most stages need no peak: the references stand, and the weights' sums show if that was wrong.
  // `scaled` says that a vector of the stage has a range factor.
  KVFOLD_DEVICE void Weigh(const Stages& stage, int token, bool scaled, Scores& scores,
                           Weights& weights) {
    float factors[2] = {factors_[0], factors_[1]};
    float sums[2];
    const auto weigh = [&](auto share_of) {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int row = i % 2;
        const float low =
            Exp2(fmaf(scores[i / 2][2 * row], factors[row], -totals_.references[row]));
        const float high =
            Exp2(fmaf(scores[i / 2][2 * row + 1], factors[row], -totals_.references[row]));
        const float sum = low * share_of(i / 2 * 8) + high * share_of(i / 2 * 8 + 1);
        sums[row] = i < 2 ? sum : sums[row] + sum;
        weights[i / 4][i % 4] = PackPair(low, high);
      }
    };
    const auto whole = [](int) { return 1.0F; };
    const bool masked = token < common_.begin || token + kKeys > common_.end;
    bool needs_cap = call_.softcap > 0;
    if (needs_cap && !scaled) [[unlikely]]
      needs_cap = !CapSmallLogits(scores, factors);
    bool special = AnyOf(needs_cap, call_.alibi != nullptr, masked, scaled, !plain_references_);
    if (!special) [[likely]] {
      weigh(whole);
      special = Any(fmaxf(sums[0], sums[1]) > kLargestSum);
    }
    if (special) [[unlikely]] {
      MakeLogits(stage, token, factors, needs_cap, scaled, masked, scores);
      factors[0] = factors[1] = 1;
      RaiseReferences({Peak(scores, 0), Peak(scores, 1)});
      plain_references_ = !Any(fmaxf(fabsf(totals_.references[0]), fabsf(totals_.references[1])) >=
                               kLargestPlainLogit);
      if (scaled) {
        weigh([&](int key) { return Inverse(RangeFactorOf(stage, 1, key)); });
      } else {
        weigh(whole);
      }
    }
    totals_.weights[0] += sums[0];
    totals_.weights[1] += sums[1];
  }

 private:
  static constexpr int kSumDim = kShape.SumDim();
  static constexpr int kKeys = kShape.StageKeys();
  // Beyond this a fused multiply-add would tell a logit from its own rounded value.
  static constexpr float kLargestPlainLogit = 0x1p20F;
  // The largest weight is set to 2^kPeak. That is done again when a lane's weights of one stage add
  // up to more than kLargestSum, which they cannot while all are below 2^kCeiling.
  static constexpr float kPeak = 8;
  static constexpr float kCeiling = 11;
  static constexpr float kLargestSum = 0x1p15F;

  static KVFOLD_DEVICE float Peak(const Scores& scores, int row) {
    float peak = scores[0][2 * row];
#pragma unroll
    for (int i = 1; i < kKeys / 4; ++i) peak = fmaxf(peak, scores[i / 2][2 * row + i % 2]);
    return peak;
  }

  // Of a key (side 0) or a value, counted from this lane's first. Volatile, as the rare code that
  // asks has no registers to keep it in.
  static KVFOLD_DEVICE float RangeFactorOf(const Stages& stage, int side, int key) {
    const uint32_t address =
        stage.Exponents(side, key / kShape.StripRows()) + key % kShape.StripRows();
    return __int_as_float(Shared<volatile uint8_t>(address + 2 * LaneInRow()) << 23);
  }

  // The softcap, if no logit of the warp is beyond it, which is usual. Gives whether that was so.
  KVFOLD_DEVICE bool CapSmallLogits(Scores& scores, float (&factors)[2]) const {
    const float cap = CapOf(call_);
    float slopes[2];
    float shifts[2];
    bool small = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      slopes[row] = __fdividef(factors[row], cap);
      shifts[row] = __fdividef(columns_.Shift(row), cap);
      float peak = 0;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) peak = fmaxf(peak, fabsf(scores[i / 2][2 * row + i % 2]));
      small &= peak * slopes[row] + fabsf(shifts[row]) <= 1;
    }
    if (Any(!small || cap > kLargestPlainLogit)) return false;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      float& score = scores[i / 4][i % 4];
      score = TanhWithinOne(fmaf(score, slopes[i % 4 / 2], shifts[i % 4 / 2]));
    }
    factors[0] = factors[1] = cap;
    return true;
  }

  // A value's range factor goes into its weight, as a term of its logit.
  // oracle[attend-score-order]: triton_unified_attention.py:536-554
  KVFOLD_DEVICE void MakeLogits(const Stages& stage, int token, const float (&factors)[2],
                                bool needs_cap, bool scaled, bool masked, Scores& scores) const {
    const int first_key = token + 2 * LaneInRow();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Keys count from this lane's first.
      const auto change = [&](auto changed) {
#pragma unroll
        for (int i = 0; i < kKeys / 4; ++i) {
          float& score = scores[i / 2][2 * row + i % 2];
          score = changed(score, i / 2 * 8 + i % 2);
        }
      };
      const ColumnOwner owner = columns_.Owner(columns_.Column(row));
      const int query = columns_.segment().sequence.Position(owner.query);
      change([&](float dot, int) { return __fmul_rn(dot, factors[row]); });
      if (scaled)
        change([&](float logit, int key) { return logit * RangeFactorOf(stage, 0, key); });
      if (needs_cap) {
        const float shift = columns_.Shift(row);
        change([&](float logit, int) { return Softcap(call_, logit, shift); });
      }
      if (call_.alibi != nullptr) {
        const float slope = AlibiSlope(call_, owner.query_head);
        const auto distance = static_cast<float>(first_key - query);
        change([&](float logit, int key) {
          return Alibi(logit, slope, distance + static_cast<float>(key));
        });
      }
      change([&](float logit, int) { return Saturate(logit, kLogitLimit); });
      if (masked) {
        const KeyRange visible = VisibleFrom(call_, query, phase_.keys, first_key);
        change([&](float logit, int key) { return Mask(logit, key, visible); });
      }
      if (scaled)
        change([&](float logit, int key) { return logit + Log2(RangeFactorOf(stage, 1, key)); });
    }
  }

  KVFOLD_DEVICE void RaiseReferences(const float (&peaks)[2]) {
    if (!Any(fmaxf(peaks[0] - totals_.references[0], peaks[1] - totals_.references[1]) > kCeiling))
      return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float reference =
          fmaxf(totals_.references[row], __fadd_ru(Max(peaks[row], 1, 4), -kPeak));
      const float factor = Exp2(totals_.references[row] - reference);
      totals_.references[row] = reference;
      totals_.weights[row] *= factor;
#pragma unroll
      for (int i = 0; i < kSumDim / 4; ++i) totals_.sums[i / 2][2 * row + i % 2] *= factor;
    }
  }

  const WarpColumns<kShape>& columns_;
  const AttendCall& call_;
  const Phase& phase_;  // In shared memory.
  RowTotals<kShape>& totals_;
  KeyRange common_;
  float factors_[2];
  bool plain_references_ = false;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_WEIGHER_CUH_
