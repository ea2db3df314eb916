// Brings queries into a key codec's basis and into the range of a 16-bit float.
#ifndef SRC_CUDA_SOFTMAX_QUERY_CUH_
#define SRC_CUDA_SOFTMAX_QUERY_CUH_

#include <cstdint>

#include "src/core/calls.h"
#include "src/cuda/codecs/rotation.cuh"
#include "src/cuda/device/balance.cuh"
#include "src/cuda/device/row_part.cuh"
#include "src/cuda/softmax/columns.cuh"
#include "src/cuda/softmax/logits.cuh"

namespace kvfold::cuda {

// A lane's part of one query. A warp does kPerWarp consecutive columns at once.
template <int kDim, int kCount = kPartDim>
struct Query {
  static constexpr int kQueryLanes = kDim / kCount;
  static constexpr int kPerWarp = kLanes / kQueryLanes;

  float x[kCount] = {};
  float factor = 0;  // Never negative. It turns a dot product with x into a logit in base 2.
  // What such a logit lacks because keys come without their offset.
  float shift = 0;

  static KVFOLD_DEVICE int Column() { return Lane() / kQueryLanes; }
  static KVFOLD_DEVICE int FirstDim() { return Lane() % kQueryLanes * kCount; }

  static KVFOLD_DEVICE RowPart<4, kCount> Load(const AttendParams& params, const Columns& columns,
                                               int first_column) {
    const ConstRows& queries = params.call.queries;
    const ColumnOwner owner = OwnerOf(params, columns, first_column + Column());
    const std::byte* row = queries.Row(owner.token, owner.query_head);
    return {row, queries.dtype, FirstDim(), params.call.cache.head_dim,
            BitCast<uint64_t>(row) % 16 == 0};
  }

  // For the keys in the cache, or else for those of the tail, which lose only their offset.
  KVFOLD_DEVICE void Prepare(const AttendCall& call, const RowPart<4, kCount>& loaded,
                             StagedBalance<kDim> balance, bool in_tail, float key_scale,
                             Operand operand) {
    const Layout& basis = call.cache.key.layout;
    loaded.Convert(call.queries.dtype, x);
    if (call.cache.balance.IsPresent()) ApplyBalance(call, balance.From(FirstDim()), in_tail);
    float peak = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) peak = fmaxf(peak, fabsf(x[i]));

    // The peak becomes 16 to 64, which the widest rotation cannot take past f16. bf16 keys may be
    // huge themselves, so against them it is small enough to keep the dot product finite.
    const uint32_t exponent = min(max(__float_as_uint(Max(peak, 1, kQueryLanes)) >> 23, 1U), 253U);
    const float magnitude = __uint_as_float(exponent << 23);
    const float target = copysignf(operand == Operand::kBf16 ? 0x1p-12F : 16.0F, call.scale);
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = x[i] * Inverse(magnitude) * target;
    factor = __fdividef(kLog2E, target) * call.scale * key_scale;
    if (!in_tail && IsRotated(basis.family)) {
      Rotate(x, basis.family, basis.block_dim / kCount, Direction::kIntoCodec);
      factor *= InverseSqrt(static_cast<float>(basis.block_dim));
    }
    factor = Saturate(factor * magnitude, 0x1p124F);
  }

  // Four pairs, made by pack(first, second), from element 8 * index.
  template <typename Pack>
  KVFOLD_DEVICE uint4 Octet(int index, Pack pack) const {
    const float* from = x + 8 * index;
    return {pack(from[0], from[1]), pack(from[2], from[3]), pack(from[4], from[5]),
            pack(from[6], from[7])};
  }

 private:
  KVFOLD_DEVICE void ApplyBalance(const AttendCall& call, StagedBalance<kDim> balance,
                                  bool in_tail) {
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 offsets = balance.Offsets(i);
      dot += x[i] * offsets.x + x[i + 1] * offsets.y + x[i + 2] * offsets.z + x[i + 3] * offsets.w;
    }
    // Unlike Saturate, this also makes a number of an overflow in both directions.
    shift = fminf(fmaxf(Sum(dot, 1, kQueryLanes) * call.scale * kLog2E, -kLogitLimit), kLogitLimit);
    if (in_tail) return;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = balance.InverseGains(i);
      const float inverses[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) x[i + j] = Saturate(x[i + j] * inverses[j], kF32Max);
    }
  }
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_QUERY_CUH_
