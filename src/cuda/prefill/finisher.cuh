// Takes a consumer warp's sums out of the values' basis, and then to the output or the workspace.
#ifndef SRC_CUDA_PREFILL_FINISHER_CUH_
#define SRC_CUDA_PREFILL_FINISHER_CUH_

#include <cmath>
#include <cstdint>

#include "src/cuda/device/health.cuh"
#include "src/cuda/prefill/expand.cuh"
#include "src/cuda/prefill/warp_columns.cuh"
#include "src/cuda/prefill/weigher.cuh"
#include "src/cuda/softmax/output.cuh"

namespace kvfold::cuda {

template <PrefillShape kShape>
class Finisher {
 public:
  KVFOLD_DEVICE Finisher(const WarpColumns<kShape>& columns, RowTotals<kShape>& totals)
      : columns_(columns),
        params_(columns.params()),
        call_(params_.call),
        segment_(columns.segment()),
        totals_(totals) {}

  // Undoes what the producers left in the values: a rotation or an FP8 scale.
  KVFOLD_DEVICE void LeaveValueCodec() {
    const Side& side = call_.cache.value;
    float factor = side.Scale(segment_.columns.kv_head);
    if constexpr (kDim >= kTurboBlockDim) {
      if (side.layout.family == Family::kTurbo) {
        Unrolled<2 * kSumDim / kTurboBlockDim>(
            [&](auto i) { RotateOut(totals_.sums + i / 2 * (kTurboBlockDim / 8), i % 2); });
        factor = rsqrtf(kTurboBlockDim);
      }
    }
    if (factor == 1) return;
    // The references must go on following the largest weight times value, as the tail may come
    // next.
    const float power = RangeFactor(factor);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      totals_.references[row] += Log2(power);
      totals_.weights[row] *= Inverse(power);
    }
#pragma unroll
    for (int i = 0; i < kSumDim / 2; ++i) totals_.sums[i / 4][i % 4] *= factor * Inverse(power);
  }

  KVFOLD_DEVICE void Finish() {
    const uint32_t scale_faults = ScaleFaults(call_.cache, segment_.columns.kv_head);
    if (Lane() == 0) ReportFaults(params_.health, scale_faults);
    const bool poisoned = (scale_faults | segment_.sequence.faults) != 0;
    columns_.SyncPartners();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      totals_.weights[row] = Sum(poisoned ? NAN : totals_.weights[row], 1, 4);
      totals_.references[row] += LateShift(call_, columns_.Shift(row));
    }
    if (segment_.opens_item && segment_.closes_item && params_.out_aligned) {
      return call_.out.dtype == DType::kBf16 ? WriteOctets<Operand::kBf16>()
                                             : WriteOctets<Operand::kF16>();
    }
#pragma unroll 1
    for (int row = 0; row < 2; ++row) {
      if (columns_.Column(row) < segment_.columns.count)
        WriteFirstRow(columns_.Column(row), totals_.weights[0]);
      // The second row moves up, as registers cannot be indexed.
      totals_.references[0] = totals_.references[1];
      totals_.weights[0] = totals_.weights[1];
#pragma unroll
      for (int i = 0; i < kSumDim / 4; ++i)
        totals_.sums[i / 2][i % 2] = totals_.sums[i / 2][2 + i % 2];
    }
  }

 private:
  static constexpr int kDim = kShape.dim;
  static constexpr int kSumDim = kShape.SumDim();

  // One block of eight rows goes through the place of the warp's queries, where a row can have the
  // whole warp.
  // oracle[turbo-unrotate]: ggml-turbo-quant.c:251-272
  KVFOLD_DEVICE void RotateOut(float (*octets)[4], int half) const {
    const auto address = [&](int row, int dim) {
      return columns_.Queries() +
             4 * ((8 * columns_.share() + row) * kTurboBlockDim + (dim ^ 8 * row));
    };
    const auto pair = [&](int i) -> float2& {
      return Shared<float2>(address(LaneRow(), i % 8 * 8 + 2 * LaneInRow()) + i / 8 * 64 * 4);
    };
    columns_.SyncPartners();
#pragma unroll
    for (int i = 0; i < kTurboBlockDim / 8; ++i)
      pair(i) = {octets[i][2 * half], octets[i][2 * half + 1]};
    __syncwarp();
#pragma unroll 1
    for (int row = 0; row < 8; ++row) {
      auto& four = Shared<float4>(address(row, DimInSpan(0, 0)));
      float x[4] = {four.x, four.y, four.z, four.w};
      Rotate(x, Family::kTurbo, Pinned(kLanes), Direction::kOutOfCodec);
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

  // The output passes through the place of the warp's queries, so that a lane writes 16 bytes at
  // once.
  template <Operand kType>
  KVFOLD_DEVICE void WriteOctets() const {
    constexpr float kLimit = kType == Operand::kBf16 ? kBf16Max : kF16Max;
    const int count = segment_.columns.count;
    const uint32_t rows = columns_.Queries() + columns_.FirstOctetOffset();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float factor =
          Normalize(call_, columns_.Owner(columns_.Column(row)), totals_.references[row],
                    totals_.weights[row], columns_.LeadsRow() && columns_.Column(row) < count);
      const uint32_t place = rows + RowOffset<kDim>(8 * row + LaneRow()) + 4 * LaneInRow();
#pragma unroll
      for (int i = 0; i < kSumDim / 8; ++i) {
        Shared<uint32_t>(place + i * kOctetStride) =
            PackPair<kType>(Saturate(totals_.sums[i][2 * row] * factor, kLimit),
                            Saturate(totals_.sums[i][2 * row + 1] * factor, kLimit));
      }
    }
    __syncwarp();
#pragma unroll 1
    for (int row = Lane() % 8; row < min(kConsumerColumns, count - columns_.First()); row += 8) {
      const ColumnOwner owner = columns_.Owner(columns_.First() + row);
      auto* octets = reinterpret_cast<uint4*>(call_.out.Row(owner.token, owner.query_head)) +
                     columns_.FirstDim() / 8;
#pragma unroll
      for (int i = 0; i < kSumDim / 32; ++i) {
        const int octet = 4 * i + Lane() / 8;
        if (columns_.FirstDim() + 8 * octet < call_.cache.head_dim) {
          octets[octet] = Shared<uint4>(rows + RowOffset<kDim>(row) + octet * kOctetStride);
        }
      }
    }
  }

  KVFOLD_DEVICE void WriteFirstRow(int column, float weights) const {
    const auto write_all = [&](float factor, auto write_pair) {
#pragma unroll
      for (int i = 0; i < kSumDim / 8; ++i)
        write_pair(columns_.FirstDim() + 8 * i + 2 * LaneInRow(), totals_.sums[i][0] * factor,
                   totals_.sums[i][1] * factor);
    };
    if (segment_.opens_item && segment_.closes_item) {
      const ColumnOwner owner = columns_.Owner(column);
      const float factor =
          Normalize(call_, owner, totals_.references[0], weights, columns_.LeadsRow());
      WriteRow(call_, owner, [&](auto write_pair) { write_all(factor, write_pair); });
    } else {
      AwaitPreviousKernel();
      float* partial = params_.PartialOf(0, RangeOf<kShape>(), segment_.opens_item) +
                       PartialFloats(column, kDim);
      const auto write_pair = [&](int dim, float a, float b) {
        *reinterpret_cast<float2*>(partial + dim) = {a, b};
      };
      write_all(1, write_pair);
      if (columns_.LeadsRow()) write_pair(kDim, totals_.references[0], weights);
    }
  }

  const WarpColumns<kShape>& columns_;
  const PrefillParams& params_;
  const AttendCall& call_;
  const PrefillSegment& segment_;
  RowTotals<kShape>& totals_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_FINISHER_CUH_
