// Brings a query into a key codec's basis and into the range of a 16-bit float.
#ifndef SRC_CUDA_SOFTMAX_QUERY_CUH_
#define SRC_CUDA_SOFTMAX_QUERY_CUH_

#include <cstdint>

#include "src/core/calls.h"
#include "src/cuda/codecs/rotation.cuh"
#include "src/cuda/softmax/logits.cuh"

namespace kvfold::cuda {

// A query as a warp holds it. A dot product with it, times `factor`, which is not negative, is a logit in base 2.
template <int kSpans>
struct Query {
  float x[kSpans][4];
  float factor;
};

// A query's bits as they were loaded. Nothing waits for them until they are prepared.
template <int kSpans>
struct RawQuery {
  uint32_t bits[kSpans][4];
};

template <int kSpans>
KVFOLD_DEVICE RawQuery<kSpans> LoadQuery(const AttendCall& call, int token, int query_head) {
  RawQuery<kSpans> raw = {};
  const auto load = [&](const auto* row) {
#pragma unroll
    for (int i = 0; i < 4 * kSpans; ++i) {
      const int dim = DimInSpan(i / 4, i % 4);
      if (dim < call.cache.head_dim) raw.bits[i / 4][i % 4] = row[dim];
    }
  };
  const std::byte* row = call.queries.Row(token, query_head);
  if (call.queries.dtype == DType::kF32) {
    load(reinterpret_cast<const uint32_t*>(row));
  } else {
    load(reinterpret_cast<const uint16_t*>(row));
  }
  return raw;
}

// `basis` is the layout of the keys, or null for keys as they were given.
template <int kSpans>
KVFOLD_DEVICE Query<kSpans> PrepareQuery(const AttendCall& call, const RawQuery<kSpans>& raw, const Layout* basis,
                                         float key_scale, Operand operand) {
  const DType dtype = call.queries.dtype;
  Query<kSpans> query;
  float peak = 0;
#pragma unroll
  for (int i = 0; i < 4 * kSpans; ++i) {
    const uint32_t bits = raw.bits[i / 4][i % 4];
    float& x = query.x[i / 4][i % 4];
    x = dtype == DType::kF16 ? HalfToFloat(bits) : __uint_as_float(bits << (dtype == DType::kBf16 ? 16 : 0));
    peak = fmaxf(peak, fabsf(x));
  }

  // The peak becomes 16 to 64, which the widest rotation cannot take past f16. bf16 keys may be
  // huge themselves, so against them it is small enough to keep the dot product finite.
  const uint32_t exponent =
      min(max(__reduce_max_sync(kAllLanes, __float_as_uint(peak)) >> 23, 1U), 253U);
  const float normaliser = __uint_as_float((254 - exponent) << 23);
  const float target = copysignf(operand == Operand::kBf16 ? 0x1p-12F : 16.0F, call.scale);
#pragma unroll
  for (int i = 0; i < 4 * kSpans; ++i) {
    float& x = query.x[i / 4][i % 4];
    x = x * normaliser * target;
  }
  float factor = __fdividef(kLog2E, target) * call.scale * key_scale;
  if (basis != nullptr && IsRotated(basis->family)) {
    RotateSpans(query.x, *basis, Direction::kIntoCodec);
    factor *= InverseSqrt(static_cast<float>(basis->block_dim));
  }
  query.factor = Saturate(factor * __uint_as_float(exponent << 23), 0x1p124F);
  return query;
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_SOFTMAX_QUERY_CUH_
