// Adds tiles of the exact tail to a warp's partial result, straight from global memory. Tensor
// cores take them as tf32, which has f16's precision and f32's range, so one path serves every
// type.
#ifndef SRC_CUDA_DECODE_TAIL_CUH_
#define SRC_CUDA_DECODE_TAIL_CUH_

#include <cstddef>
#include <cstdint>

#include "src/cuda/decode/keys.cuh"
#include "src/cuda/decode/octets.cuh"
#include "src/cuda/decode/params.h"
#include "src/cuda/decode/schedule.cuh"
#include "src/cuda/device/async.cuh"
#include "src/cuda/device/balance.cuh"
#include "src/cuda/device/row_part.cuh"
#include "src/cuda/softmax/state.cuh"

namespace kvfold::cuda {

// Columns are the rows of its products: lane 4g + t has columns g and g + 8, and of each half of a
// tile tokens 2t and 2t + 1.
template <int kDim, int kColumnTiles>
class TailReader {
 public:
  // `partial` is in shared memory, and its values are out of their codec's basis.
  KVFOLD_DEVICE TailReader(const DecodeParams& params, const Segment& segment,
                           const TeamQueries<kDim, kColumnTiles>& queries,
                           StagedBalance<kDim> balance, uint32_t partial)
      : params_(params),
        call_(params.call),
        segment_(segment),
        queries_(queries),
        balance_(balance),
        partial_(partial),
        keys_(segment.sequence.Keys(call_, 0, segment.sequence.queries.size() - 1,
                                    /*in_tail=*/true)) {}

  // A team's crews take the segment's tiles in turn.
  KVFOLD_DEVICE void Run(int crew) const {
    const int step = params_.team_crews * kTileTokens;
    const int first = Uniform(keys_.begin + (segment_.first_tail_tile + crew) * kTileTokens);
    const int end = Uniform(keys_.begin + segment_.end_tail_tile * kTileTokens);
#pragma unroll 1
    for (int token = first - step; token < end; token += step) {
      if (token + step < end) Prefetch(token + step);
      if (token < first) continue;
      PerKey weights = {};
      float kept[kColumnTiles];
      Score(token, weights);
      Weigh(token, weights, kept);
      AddValues(token, weights, kept);
    }
  }

 private:
  // Queries saturate at 2^57 and are scaled down, and so are keys, so that nothing overflows.
  static constexpr float kQueryFactor = 0x1p-68F;
  static constexpr float kQueryLimit = 0x1p-11F;
  static constexpr float kKeyFactor = 0.25F;
  using PerKey = float[2][4];  // An MMA's c for each half of the tile.

  static KVFOLD_DEVICE int Column(int row) { return row * kTileColumns + LaneRow(); }
  KVFOLD_DEVICE bool IsUsed(int row) const { return Column(row) < segment_.columns.count; }
  KVFOLD_DEVICE uint32_t PartialAt(int row, int dim) const {
    return partial_ + 4 * (PartialFloats(Column(row), kDim) + dim);
  }

  // The last key stands in for those after it.
  KVFOLD_DEVICE const std::byte* VectorOf(const ConstRows& rows, int key) const {
    return rows.Row(segment_.sequence.TailRow(min(key, keys_.end - 1)), segment_.columns.kv_head);
  }

  KVFOLD_DEVICE void Prefetch(int token) const {
    PrefetchRow(VectorOf(Lane() < kTileTokens ? call_.tail_keys : call_.tail_values,
                         token + Lane() % kTileTokens),
                RowBytes(call_.tail_keys.dtype, call_.cache.head_dim));
  }

  KVFOLD_DEVICE void Score(int token, PerKey& dots) const {
    const DType dtype = call_.tail_keys.dtype;
    const int head_dim = call_.cache.head_dim;
    const std::byte* key_rows[2] = {VectorOf(call_.tail_keys, token + LaneRow()),
                                    VectorOf(call_.tail_keys, token + LaneRow() + 8)};
    const std::byte* query_rows[kColumnTiles];
#pragma unroll
    for (int row = 0; row < kColumnTiles; ++row) {
      const ColumnOwner owner = OwnerOf(params_, segment_.columns, Column(row));
      query_rows[row] = call_.queries.Row(owner.token, owner.query_head);
    }
#pragma unroll 1
    for (int done = 0; done < head_dim; done += 4 * kOctet) {
      const int first = done + LaneInRow() * kOctet;
      const Octets<2> keys(key_rows, dtype, first, head_dim, params_.tail_aligned);
      const Octets<kColumnTiles> queries(query_rows, call_.queries.dtype, first, head_dim,
                                         params_.tail_aligned);
      float4 quads[2] = {};
      if (call_.cache.balance.IsPresent()) {
        quads[0] = balance_.From(first).Offsets(0);
        quads[1] = balance_.From(first).Offsets(4);
      }
      float offsets[kOctet];
      memcpy(offsets, quads, sizeof(offsets));
      float q[kColumnTiles][kOctet];
      float k[2][kOctet];
      queries.Convert(call_.queries.dtype, q, [](float x) { return x; });
      keys.Convert(dtype, k, [](float x) { return x; });
      const auto query = [&](int row, int i) {
        return row < kColumnTiles
                   ? Saturate(q[row % kColumnTiles][i] * (kQueryFactor * kTf32Rounding),
                              kQueryLimit)
                   : 0;
      };
      const auto key = [&](int half, int i) {
        constexpr float kFactor = kKeyFactor * kTf32Rounding;
        return fmaf(k[half][i], kFactor, offsets[i] * -kFactor);
      };
#pragma unroll
      for (int i = 0; i < kOctet; i += 2) {
        const float a[4] = {query(0, i), query(1, i), query(0, i + 1), query(1, i + 1)};
        MmaTf32(dots[0], a, key(0, i), key(0, i + 1));
        MmaTf32(dots[1], a, key(1, i), key(1, i + 1));
      }
    }
  }

  // Turns dot products into weights. `kept` is what the sums so far must be multiplied by.
  // oracle[attend-score-order]: triton_unified_attention.py:536-554
  KVFOLD_DEVICE void Weigh(int token, PerKey& x, float (&kept)[kColumnTiles]) const {
    const int first_key = token + 2 * LaneInRow();
#pragma unroll
    for (int row = 0; row < kColumnTiles; ++row) {
      // Keys count from this lane's first.
      const auto change = [&](auto changed) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& element = x[i / 2][2 * row + i % 2];
          element = changed(element, i / 2 * 8 + i % 2);
        }
      };
      const ColumnOwner owner = OwnerOf(params_, segment_.columns, Column(row));
      const int query = segment_.sequence.Position(owner.query);
      const float slope = AlibiSlope(call_, owner.query_head);
      const KeyRange visible = VisibleFrom(call_, query, keys_, first_key);
      change(
          [&](float dot, int) { return dot * call_.scale * (kLog2E / kQueryFactor / kKeyFactor); });
      if (call_.softcap > 0) {
        change(
            [&](float logit, int) { return Softcap(call_, logit, queries_.Shift(Column(row))); });
      }
      float peak = kNoLogit;
      change([&](float logit, int key) {
        logit = Alibi(logit, slope, static_cast<float>(first_key + key - query));
        logit = Mask(Saturate(logit, kLogitLimit), key, visible);
        peak = fmaxf(peak, logit);
        return logit;
      });

      auto& softmax = Shared<float2>(PartialAt(row, kDim));
      const float2 before = IsUsed(row) ? softmax : float2{};
      // The margin leaves room to add up values as large as f32 holds.
      const float reference = fmaxf(before.x, Max(peak, 1, 4) + kValueHeadroom);
      kept[row] = Exp2(before.x - reference);
      float total = 0;
      change([&](float logit, int) {
        const float weight = Exp2(logit - reference);
        total += weight;
        return weight * kTf32Rounding;
      });
      total = Sum(total, 1, 4);
      __syncwarp();
      if (IsUsed(row) && LaneInRow() == 0) softmax = {reference, before.y * kept[row] + total};
    }
    __syncwarp();
  }

  // Lane 4g + t reads octet g of a run of elements, and gets the sums of octets 2t and 2t + 1.
  KVFOLD_DEVICE void AddValues(int token, const PerKey& weights,
                               const float (&kept)[kColumnTiles]) const {
    const DType dtype = call_.tail_keys.dtype;
    const std::byte* value_rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      value_rows[i] = VectorOf(call_.tail_values, token + i / 2 * 8 + 2 * LaneInRow() + i % 2);
#pragma unroll 1
    for (int done = 0; done < call_.cache.head_dim; done += 8 * kOctet) {
      float v[4][kOctet];
      Octets<4>(value_rows, dtype, done + LaneRow() * kOctet, call_.cache.head_dim,
                params_.tail_aligned)
          .Convert(dtype, v, [](float x) { return Saturate(x * kTf32Rounding, kF32Max); });
      float sums[kOctet][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* own = weights[half];
        const float a[4] = {own[0], kColumnTiles > 1 ? own[2] : 0, own[1],
                            kColumnTiles > 1 ? own[3] : 0};
#pragma unroll
        for (int i = 0; i < kOctet; ++i) MmaTf32(sums[i], a, v[2 * half][i], v[2 * half + 1][i]);
      }
#pragma unroll
      for (int row = 0; row < kColumnTiles; ++row) {
        if (!IsUsed(row)) continue;
#pragma unroll
        for (int i = 0; i < 2 * kOctet; i += 4) {
          auto& four = Shared<float4>(PartialAt(row, done + 2 * kOctet * LaneInRow() + i));
          const auto add = [&](float before, int j) {
            return Saturate(fmaf(before, kept[row], sums[(i + j) % kOctet][2 * row + i / kOctet]),
                            kF32Max);
          };
          const float4 before = four;
          four = {add(before.x, 0), add(before.y, 1), add(before.z, 2), add(before.w, 3)};
        }
      }
    }
  }

  const DecodeParams& params_;
  const AttendCall& call_;
  const Segment& segment_;
  const TeamQueries<kDim, kColumnTiles>& queries_;
  StagedBalance<kDim> balance_;
  uint32_t partial_;
  KeyRange keys_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DECODE_TAIL_CUH_
