// A consumer warp: the softmax and the weighted sums of 16 columns, which are the rows of its
// products.
#ifndef SRC_CUDA_PREFILL_CONSUMER_CUH_
#define SRC_CUDA_PREFILL_CONSUMER_CUH_

#include <cmath>
#include <cstdint>

#include "src/cuda/device/health.cuh"
#include "src/cuda/prefill/expand.cuh"
#include "src/cuda/prefill/products.cuh"
#include "src/cuda/prefill/schedule.cuh"
#include "src/cuda/prefill/stages.cuh"
#include "src/cuda/softmax/output.cuh"
#include "src/cuda/softmax/query.cuh"

namespace kvfold::cuda {

// Lives for one segment.
template <PrefillShape kShape>
class Consumer {
 public:
  KVFOLD_DEVICE Consumer(const PrefillParams& params, const PrefillSegment& segment,
                         uint32_t shared, int warp)
      : params_(params), call_(params.call), segment_(segment), shared_(shared), warp_(warp) {}

  KVFOLD_DEVICE void Run(StageRing<kShape>& stages) {
    const bool idle = Uniform(FirstColumn(FirstPartner()) - segment_.columns.count) >= 0;
    if (LaneInRow() == 0) Shift(LaneRow()) = Shift(LaneRow() + 8) = 0;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const int first = Uniform(segment_.phases[i].first_token);
      const int end = Uniform(segment_.phases[i].end_token);
      if (first == end) continue;
      if (!idle) WriteQueries(/*in_tail=*/i == 1);
      const KeyRange common = CommonKeys(segment_.phases[i].keys);
#pragma unroll 1
      for (int token = first; token < end; token += kKeys, stages.Advance()) {
        stages.AwaitFull();
        if (!idle) [[likely]]
          Attend(stages, token, i, token < common.begin || token + kKeys > common.end);
        stages.Release();
      }
      if (i == 0 && !idle) LeaveValueCodec();
    }
    Finish();
  }

 private:
  using Stages = StageRing<kShape>;
  using Product = Products<kShape>;
  using Scores = typename Product::Scores;
  static constexpr int kDim = kShape.dim;
  static constexpr int kKeys = kShape.StageKeys();
  // Beyond this a fused multiply-add would tell a logit from its own rounded value.
  static constexpr float kLargestPlainLogit = 0x1p20F;
  // The largest weight is set to 2^kPeak, and may grow to 2^kCeiling before it is set again.
  static constexpr float kPeak = 8;
  static constexpr float kCeiling = 15;

  // The first of the warps that multiply together.
  KVFOLD_DEVICE int FirstPartner() const {
    return kShape.warpgroups ? warp_ & -kWarpgroupWarps : warp_;
  }
  KVFOLD_DEVICE uint32_t QueriesOf(int warp) const {
    return shared_ + params_.queries_offset + RowOffset<kDim>(warp * kConsumerColumns);
  }
  // Blocks take warpgroups' worth of columns in turn, which keeps both busy on a short item.
  static KVFOLD_DEVICE int FirstColumn(int warp) {
    const int group = warp / kWarpgroupWarps * kShape.Blocks() + RankOf<kShape>();
    return (group * kWarpgroupWarps + warp % kWarpgroupWarps) * kConsumerColumns;
  }
  KVFOLD_DEVICE int Column(int row) const { return FirstColumn(warp_) + 8 * row + LaneRow(); }

  // Of one of the warp's columns.
  KVFOLD_DEVICE float& Shift(int column) const {
    return Shared<float>(shared_ + params_.shifts_offset + 4 * (warp_ * kConsumerColumns + column));
  }

  KVFOLD_DEVICE void SyncPartners() const {
    if constexpr (kShape.warpgroups) {
      SyncWarps(1 + warp_ / kWarpgroupWarps, kWarpgroupWarps);
    } else {
      __syncwarp();
    }
  }

  // The keys that all of the warp's columns see.
  KVFOLD_DEVICE KeyRange CommonKeys(KeyRange keys) const {
    const auto position = [&](int column) {
      return segment_.sequence.Position(
          OwnerOf(params_, segment_.columns, FirstColumn(warp_) + column).query);
    };
    const KeyRange common =
        call_.VisibleKeys(position(kConsumerColumns - 1), position(0), keys.end);
    return {Uniform(max(common.begin, keys.begin)), Uniform(common.end)};
  }

  KVFOLD_DEVICE void WriteQueries(bool in_tail) {
    using OneQuery = Query<kDim>;
    const float key_scale = in_tail ? 1.0F : call_.cache.key.Scale(segment_.columns.kv_head);
    SyncPartners();
#pragma unroll 1
    for (int first = 0; first < kConsumerColumns; first += OneQuery::kPerWarp) {
      OneQuery query;
      query.Prepare(call_, OneQuery::Load(params_, segment_.columns, FirstColumn(warp_) + first),
                    StagedBalance<kDim>(segment_.balance), in_tail, key_scale, Operand::kF16);
      if (OneQuery::FirstDim() == 0) Shift(first + OneQuery::Column()) = query.shift;
      const float factor = __shfl_sync(kAllLanes, query.factor, LaneRow() * OneQuery::kQueryLanes);
      // Later rounds overwrite, until the row's own has come.
      if (first <= LaneRow()) factors_[0] = factor;
      if (first <= LaneRow() + 8) factors_[1] = factor;
      const uint32_t row = QueriesOf(warp_) + RowOffset<kDim>(first + OneQuery::Column());
#pragma unroll
      for (int i = 0; i < kPartDim / 8; ++i) {
        Shared<uint4>(row + (OneQuery::FirstDim() / 8 + i) * kOctetStride) =
            query.Octet(i, [](float a, float b) { return PackPair(a, b); });
      }
    }
    FenceAsync();
    SyncPartners();
  }

  static KVFOLD_DEVICE float Peak(const Scores& scores, int row) {
    float peak = scores[0][2 * row];
#pragma unroll
    for (int i = 1; i < kKeys / 4; ++i) peak = fmaxf(peak, scores[i / 2][2 * row + i % 2]);
    return peak;
  }

  // Of a key (side 0) or a value, counted from this lane's first. Volatile, as the rare code that
  // asks has no registers to keep it in.
  static KVFOLD_DEVICE float RangeFactorOf(const Stages& stage, int side, int key) {
    return __int_as_float(Shared<volatile uint8_t>(stage.Exponents(side) + key + 2 * LaneInRow())
                          << 23);
  }

  KVFOLD_DEVICE void Attend(const Stages& stage, int token, int phase, bool masked) {
    const uint32_t four_exponents =
        Shared<uint32_t>(stage.Exponents(0) + 4 * (Lane() % (kKeys / 2)));
    Scores scores;
    Product::Score(QueriesOf(FirstPartner()), stage.Matrix(0), scores);
    float factors[2] = {factors_[0], factors_[1]};
    const bool scaled = Any(four_exponents != 127 * 0x01010101U);
    bool needs_cap = call_.softcap > 0;
    if (needs_cap && !scaled) [[unlikely]]
      needs_cap = !CapSmallLogits(scores, factors);
    float peaks[2] = {Peak(scores, 0) * factors[0], Peak(scores, 1) * factors[1]};
    const bool huge = !(fmaxf(fabsf(peaks[0]), fabsf(peaks[1])) < kLargestPlainLogit);
    const bool special = AnyOf(needs_cap, call_.alibi != nullptr, masked, scaled, huge);
    const auto rises = [&] {
      return fmaxf(peaks[0] - references_[0], peaks[1] - references_[1]) > kCeiling;
    };
    if (Any(AnyOf(special, rises()))) [[unlikely]] {
      if (Any(special)) {
        MakeLogits(stage, token, segment_.phases[phase].keys, factors, needs_cap, scaled, masked,
                   scores);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          factors[row] = 1;
          peaks[row] = Peak(scores, row);
        }
      }
      if (Any(rises())) RaiseReferences(peaks);
    }

    typename Product::Weights weights;
    const auto weigh = [&](auto share_of) {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int row = i % 2;
        const float low = Exp2(fmaf(scores[i / 2][2 * row], factors[row], -references_[row]));
        const float high = Exp2(fmaf(scores[i / 2][2 * row + 1], factors[row], -references_[row]));
        weights_[row] += low * share_of(i / 2 * 8) + high * share_of(i / 2 * 8 + 1);
        weights[i / 4][i % 4] = PackPair(low, high);
      }
    };
    if (scaled) [[unlikely]] {
      weigh([&](int key) { return Inverse(RangeFactorOf(stage, 1, key)); });
    } else {
      weigh([](int) { return 1.0F; });
    }
    Product::AddValues(weights, stage.Matrix(1), sums_);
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
      shifts[row] = __fdividef(Shift(8 * row + LaneRow()), cap);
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
  KVFOLD_DEVICE void MakeLogits(const Stages& stage, int token, KeyRange keys,
                                const float (&factors)[2], bool needs_cap, bool scaled, bool masked,
                                Scores& scores) const {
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
      const ColumnOwner owner = OwnerOf(params_, segment_.columns, Column(row));
      const int query = segment_.sequence.Position(owner.query);
      change([&](float dot, int) { return __fmul_rn(dot, factors[row]); });
      if (scaled)
        change([&](float logit, int key) { return logit * RangeFactorOf(stage, 0, key); });
      if (needs_cap) {
        const float shift = Shift(8 * row + LaneRow());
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
        const KeyRange visible = VisibleFrom(call_, query, keys, first_key);
        change([&](float logit, int key) { return Mask(logit, key, visible); });
      }
      if (scaled)
        change([&](float logit, int key) { return logit + Log2(RangeFactorOf(stage, 1, key)); });
    }
  }

  KVFOLD_DEVICE void RaiseReferences(const float (&peaks)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float reference = fmaxf(references_[row], __fadd_ru(Max(peaks[row], 1, 4), -kPeak));
      const float factor = Exp2(references_[row] - reference);
      references_[row] = reference;
      weights_[row] *= factor;
#pragma unroll
      for (int i = 0; i < kDim / 4; ++i) sums_[i / 2][2 * row + i % 2] *= factor;
    }
  }

  // Undoes what the producers left in the values: a rotation or an FP8 scale.
  KVFOLD_DEVICE void LeaveValueCodec() {
    const Side& side = call_.cache.value;
    float factor = side.Scale(segment_.columns.kv_head);
    if constexpr (kDim >= kTurboBlockDim) {
      if (side.layout.family == Family::kTurbo) {
        Unrolled<2 * kDim / kTurboBlockDim>(
            [&](auto i) { RotateOut(sums_ + i / 2 * (kTurboBlockDim / 8), i % 2); });
        factor = rsqrtf(kTurboBlockDim);
      }
    }
    if (factor == 1) return;
    // The references must go on following the largest weight times value, as the tail may come
    // next.
    const float power = RangeFactor(factor);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      references_[row] += Log2(power);
      weights_[row] *= Inverse(power);
    }
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums_[i / 4][i % 4] *= factor * Inverse(power);
  }

  // One block of eight rows goes through the place of the warp's queries, where a row can have the
  // whole warp.
  // oracle[turbo-unrotate]: ggml-turbo-quant.c:251-272
  KVFOLD_DEVICE void RotateOut(float (*octets)[4], int half) const {
    const auto address = [&](int row, int dim) {
      return QueriesOf(warp_) + 4 * (row * kTurboBlockDim + (dim ^ 8 * row));
    };
    const auto pair = [&](int i) -> float2& {
      return Shared<float2>(address(LaneRow(), 8 * i + 2 * LaneInRow()));
    };
    SyncPartners();
#pragma unroll
    for (int i = 0; i < kTurboBlockDim / 8; ++i)
      pair(i) = {octets[i][2 * half], octets[i][2 * half + 1]};
    __syncwarp();
#pragma unroll 1
    for (int row = 0; row < 8; ++row) {
      auto& four = Shared<float4>(address(row, DimInSpan(0, 0)));
      float x[4] = {four.x, four.y, four.z, four.w};
      Rotate(x, Family::kTurbo, kLanes, Direction::kOutOfCodec);
      four = {x[0], x[1], x[2], x[3]};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTurboBlockDim / 8; ++i) {
      const float2 rotated = pair(i);
      octets[i][2 * half] = rotated.x;
      octets[i][2 * half + 1] = rotated.y;
    }
  }

  KVFOLD_DEVICE void Finish() {
    const uint32_t scale_faults = ScaleFaults(call_.cache, segment_.columns.kv_head);
    if (Lane() == 0) ReportFaults(params_.health, scale_faults);
    const bool poisoned = (scale_faults | segment_.sequence.faults) != 0;
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      weights_[row] = Sum(poisoned ? NAN : weights_[row], 1, 4);
      references_[row] += LateShift(call_, Shift(8 * row + LaneRow()));
    }
    if (segment_.opens_item && segment_.closes_item && params_.out_aligned) {
      return call_.out.dtype == DType::kBf16 ? WriteOctets<Operand::kBf16>()
                                             : WriteOctets<Operand::kF16>();
    }
#pragma unroll 1
    for (int row = 0; row < 2; ++row) {
      if (Column(row) < segment_.columns.count) WriteFirstRow(Column(row), weights_[0]);
      // The second row moves up, as registers cannot be indexed.
      references_[0] = references_[1];
      weights_[0] = weights_[1];
#pragma unroll
      for (int i = 0; i < kDim / 4; ++i) sums_[i / 2][i % 2] = sums_[i / 2][2 + i % 2];
    }
  }

  // The output passes through the place of the warp's queries, so that a lane writes 16 bytes at
  // once.
  template <Operand kType>
  KVFOLD_DEVICE void WriteOctets() const {
    constexpr float kLimit = kType == Operand::kBf16 ? kBf16Max : kF16Max;
    const int count = segment_.columns.count;
    SyncPartners();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float factor =
          Normalize(call_, OwnerOf(params_, segment_.columns, Column(row)), references_[row],
                    weights_[row], LaneInRow() == 0 && Column(row) < count);
      const uint32_t place =
          QueriesOf(warp_) + RowOffset<kDim>(8 * row + LaneRow()) + 4 * LaneInRow();
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        Shared<uint32_t>(place + i * kOctetStride) =
            PackPair<kType>(Saturate(sums_[i][2 * row] * factor, kLimit),
                            Saturate(sums_[i][2 * row + 1] * factor, kLimit));
      }
    }
    __syncwarp();
#pragma unroll 1
    for (int row = Lane() % 8; row < min(kConsumerColumns, count - FirstColumn(warp_)); row += 8) {
      const ColumnOwner owner = OwnerOf(params_, segment_.columns, FirstColumn(warp_) + row);
      auto* octets = reinterpret_cast<uint4*>(call_.out.Row(owner.token, owner.query_head));
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) {
        const int octet = 4 * i + Quarter();
        if (8 * octet < call_.cache.head_dim) {
          octets[octet] =
              Shared<uint4>(QueriesOf(warp_) + RowOffset<kDim>(row) + octet * kOctetStride);
        }
      }
    }
  }

  KVFOLD_DEVICE void WriteFirstRow(int column, float weights) const {
    const auto write_all = [&](float factor, auto write_pair) {
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i)
        write_pair(8 * i + 2 * LaneInRow(), sums_[i][0] * factor, sums_[i][1] * factor);
    };
    if (segment_.opens_item && segment_.closes_item) {
      const ColumnOwner owner = OwnerOf(params_, segment_.columns, column);
      const float factor = Normalize(call_, owner, references_[0], weights, LaneInRow() == 0);
      WriteRow(call_, owner, [&](auto write_pair) { write_all(factor, write_pair); });
    } else {
      float* partial = params_.PartialOf(0, RangeOf<kShape>(), segment_.opens_item) +
                       PartialFloats(column, kDim);
      const auto write_pair = [&](int dim, float a, float b) {
        *reinterpret_cast<float2*>(partial + dim) = {a, b};
      };
      write_all(1, write_pair);
      if (LaneInRow() == 0) write_pair(kDim, references_[0], weights);
    }
  }

  const PrefillParams& params_;
  const AttendCall& call_;
  const PrefillSegment& segment_;  // In shared memory.
  uint32_t shared_;
  int warp_;
  float factors_[2] = {};
  float references_[2] = {kNoLogit, kNoLogit};
  float weights_[2] = {};  // Over this lane's keys.
  typename Product::Sums sums_ = {};
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_CONSUMER_CUH_
