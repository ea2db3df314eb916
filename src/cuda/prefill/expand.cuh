// Expands one vector to a row of f16, still in its codec's basis. Lanes r, r + 8, r + 16 and r + 24
// share a vector, so that eight neighbouring lanes write one block of octets.
//
// Each function gives the power of two that the row must be multiplied by: 1, unless the vector is
// too large or too small for f16.
#ifndef SRC_CUDA_PREFILL_EXPAND_CUH_
#define SRC_CUDA_PREFILL_EXPAND_CUH_

#include <cstddef>
#include <cstdint>

#include "src/core/rows.h"
#include "src/cuda/codecs/readers.cuh"
#include "src/cuda/device/balance.cuh"
#include "src/cuda/prefill/stages.cuh"

namespace kvfold::cuda {

KVFOLD_DEVICE int Quarter() { return Lane() / 8; }

// Brings a peak just into the range where f16 is precise. The factor stays above 2^-80, so that
// sums of its inverse stay finite.
KVFOLD_DEVICE float RangeFactor(float peak) {
  const int exponent = static_cast<int>(__float_as_uint(peak) >> 23) - 127;
  const int excess = max(exponent - min(max(exponent, -10), 14), -80);
  return peak == 0 ? 1.0F : __int_as_float((127 + excess) << 23);
}

// A lane's elements: a quarter of each chunk.
template <int kDim, int kChunk>
struct Quarters {
  static constexpr int kChunks = kDim / kChunk;
  static constexpr int kPairs = kChunk / 8;

  uint32_t pairs[kChunks][kPairs] = {};

  template <typename Change>
  KVFOLD_DEVICE void Map(Change change) {
#pragma unroll
    for (int i = 0; i < kChunks * kPairs; ++i) {
      pairs[i / kPairs][i % kPairs] = change(pairs[i / kPairs][i % kPairs], i / kPairs, i);
    }
  }

  KVFOLD_DEVICE float FromBf16() {
    __nv_bfloat162 peaks = {};
    Map([&](uint32_t pair, int, int) {
      peaks = __hmax2(peaks, __habs2(BitCast<__nv_bfloat162>(pair)));
      return pair;
    });
    const float factor =
        RangeFactor(Max(fmaxf(__low2float(peaks), __high2float(peaks)), 8, kLanes));
    const __nv_bfloat162 inverse = __float2bfloat162_rn(Inverse(factor));
    Map([&](uint32_t pair, int, int) {
      const float2 scaled = UnpackPair<Operand::kBf16>(
          BitCast<uint32_t>(__hmul2(BitCast<__nv_bfloat162>(pair), inverse)));
      return PackPair(scaled.x, scaled.y);
    });
    return factor;
  }

  // Of this lane's elements. Tensor cores are busy with the consumers, so it is summed in f16, in
  // short chains.
  KVFOLD_DEVICE float SumOfSquares() {
    constexpr int kChains = kChunks * kPairs / 4;
    __half2 chains[kChains] = {};
    Map([&](uint32_t pair, int, int i) {
      chains[i % kChains] =
          __hfma2(BitCast<__half2>(pair), BitCast<__half2>(pair), chains[i % kChains]);
      return pair;
    });
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChains; ++i) sum += __low2float(chains[i]) + __high2float(chains[i]);
    return sum;
  }

  KVFOLD_DEVICE void Write(uint32_t row) const {
    row += (FreshLane() >> 3) * (kPairs / 4) * kOctetStride;
#pragma unroll
    for (int i = 0; i < kChunks * kPairs; i += 4) {
      const uint32_t* octet = pairs[i / kPairs] + i % kPairs;
      const int index = i / kPairs * kPairs + i % kPairs / 4;
      Shared<uint4>(row + index * kOctetStride) = {octet[0], octet[1], octet[2], octet[3]};
    }
  }
};

// oracle[mse-read]: triton_turboquant_decode.py:178-223
// oracle[minmax-read]: triton_turboquant_decode.py:236-299
template <Family kFamily, int kDim, int kChunk>
KVFOLD_DEVICE float ApplyScales(const Source& source, Place vector, float squares,
                                Quarters<kDim, kChunk>& x) {
  constexpr bool kScaledByChunk = kFamily == Family::kBlockInt || kFamily == Family::kTurbo;
  constexpr int kBlocks = kScaledByChunk ? kDim / kChunk : 1;
  float gains[kBlocks];
  float peak = 0;
  float bias = 0;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    gains[block] = source.Scale(vector, block == 0 ? 0 : min(block, source.blocks - 1));
    if constexpr (kFamily == Family::kMse) {
      // The reader repeats a short vector to fill a chunk.
      const float share = static_cast<float>(min(source.coded_dim, kChunk)) / kChunk;
      gains[block] *= InverseSqrt(squares * share);
    }
    peak = fmaxf(peak, fabsf(gains[block]));
  }
  if constexpr (!IsRotated(kFamily)) peak *= static_cast<float>(MiddleCode(source.bits));
  if constexpr (kFamily == Family::kMinmax) {
    bias = MiddleValue(source, vector);
    peak += fabsf(bias);
  }
  const float factor = RangeFactor(peak);
  const __half2 offset = __float2half2_rn(bias * Inverse(factor));
  x.Map([&](uint32_t pair, int chunk, int) {
    const float gain = gains[kScaledByChunk ? chunk : 0] * Inverse(factor);
    const __half2 rounded = __float2half2_rn(gain);
    const auto levels = BitCast<__half2>(pair);
    // Other gains are f16 already. Rounding this one would scale a whole logit.
    const __half2 rest = kFamily == Family::kMse
                             ? __hmul2(levels, __float2half2_rn(gain - __low2float(rounded)))
                             : offset;
    return BitCast<uint32_t>(__hfma2(levels, rounded, rest));
  });
  return factor;
}

// Several vectors go step by step together, as a producer has no other warp to hide its latencies.
template <typename VectorReader, int kDim, int kCount>
KVFOLD_DEVICE void ExpandPacked(const Source& source, const Place (&vectors)[kCount],
                                const uint32_t (&rows)[kCount], float (&factors)[kCount]) {
  constexpr Family kFamily = VectorReader::kFamily;
  constexpr int kChunk = ChunkDim(kFamily, kDim);
  Quarters<kDim, kChunk> x[kCount];
#pragma unroll
  for (int chunk = 0; chunk < kDim / kChunk; ++chunk) {
    if (chunk > 0 && chunk * kChunk >= source.coded_dim) break;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ReadQuarter<VectorReader, kChunk>(source, vectors[i], chunk, Quarter(), x[i].pairs[chunk]);
  }
  float squares[kCount] = {};
  if constexpr (kFamily == Family::kMse) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) squares[i] = x[i].SumOfSquares();
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i)
      squares[i % kCount] += __shfl_xor_sync(kAllLanes, squares[i % kCount], 8 << i / kCount);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    factors[i] = 1;
    if constexpr (kFamily == Family::kBf16) factors[i] = x[i].FromBf16();
    if constexpr (!IsFloat(kFamily))
      factors[i] = ApplyScales<kFamily>(source, vectors[i], squares[i], x[i]);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i].Write(rows[i]);
}

// Calls expand(vectors, rows, factors) on both vectors at once, or if registers are short on one at
// a time.
template <bool kAtOnce, typename Vector, typename Expand>
KVFOLD_DEVICE void ExpandBoth(const Vector (&vectors)[2], const uint32_t (&rows)[2],
                              float (&factors)[2], Expand expand) {
  if constexpr (kAtOnce) {
    expand(vectors, rows, factors);
  } else {
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const Vector vector[1] = {i == 0 ? vectors[0] : vectors[1]};
      const uint32_t row[1] = {i == 0 ? rows[0] : rows[1]};
      float factor[1];
      expand(vector, row, factor);
      factors[0] = factors[1];
      factors[1] = factor[0];
    }
  }
}

// Takes a key's offsets off in f32. Gives whether the warp's differences all need no factor.
template <Operand kType, int kDim>
KVFOLD_DEVICE bool Centre(StagedBalance<kDim> balance, Quarters<kDim, 32>& x) {
  const StagedBalance<kDim> own = balance.From(FreshLane() & -8);
  __half2 peaks = {};
  const auto centre = [&](uint32_t& pair, float low, float high) {
    const float2 given = UnpackPair<kType>(pair);
    pair = PackPair(given.x - low, given.y - high);
    peaks = __hmax2(peaks, __habs2(BitCast<__half2>(pair)));
  };
#pragma unroll
  for (int quad = 0; quad < kDim / 16; ++quad) {
    const float4 four = own.Offsets(quad / 2 * 32 + quad % 2 * 4);
    centre(x.pairs[quad / 2][quad % 2 * 2], four.x, four.y);
    centre(x.pairs[quad / 2][quad % 2 * 2 + 1], four.z, four.w);
  }
  const float peak = Max(fmaxf(__low2float(peaks), __high2float(peaks)), 8, kLanes);
  return !Any(peak == 0 || RangeFactor(peak) != 1);
}

// Vectors of the exact tail, if they are of 16-bit elements in whole aligned octets. `balance` is
// the address of a StagedBalance, or 0. With one it may give false, and leave the work to
// ExpandAny.
template <int kDim, int kCount>
KVFOLD_DEVICE bool ExpandAligned(DType dtype, int head_dim, uint32_t balance,
                                 const std::byte* const (&vectors)[kCount],
                                 const uint32_t (&rows)[kCount], float (&factors)[kCount]) {
  const int quarter = FreshLane() >> 3;
  Quarters<kDim, 32> x[kCount];
#pragma unroll
  for (int i = 0; i < kCount * kDim / 32; ++i) {
    const int octet = i / kCount * 4 + quarter;
    const uint4 pairs =
        8 * octet < head_dim ? reinterpret_cast<const uint4*>(vectors[i % kCount])[octet] : uint4{};
    memcpy(x[i % kCount].pairs[i / kCount], &pairs, sizeof(pairs));
  }
  bool fits = true;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    factors[i] = 1;
    if (balance != 0) {
      fits &= dtype == DType::kBf16 ? Centre<Operand::kBf16>(StagedBalance<kDim>(balance), x[i])
                                    : Centre<Operand::kF16>(StagedBalance<kDim>(balance), x[i]);
    } else if (dtype == DType::kBf16) {
      factors[i] = x[i].FromBf16();
    }
    x[i].Write(rows[i]);
  }
  return fits;
}

// Any vector of the exact tail.
template <int kDim>
KVFOLD_DEVICE float ExpandAny(const std::byte* vector, DType dtype, int head_dim, uint32_t balance,
                              uint32_t row) {
  const auto read = [&](int dim) {
    const float given = ReadFloat(vector, dtype, dim);
    return balance == 0 ? given
                        : Saturate(given - StagedBalance<kDim>(balance).Offset(dim), kF32Max);
  };
  float peak = 0;
#pragma unroll 1
  for (int dim = Quarter(); dim < head_dim; dim += 4) peak = fmaxf(peak, fabsf(read(dim)));
  const float factor = RangeFactor(Max(peak, 8, kLanes));
  const auto element = [&](int dim) { return dim < head_dim ? read(dim) * Inverse(factor) : 0; };
#pragma unroll 1
  for (int octet = 0; octet < kDim / 8; ++octet) {
    const int dim = 8 * octet + 2 * Quarter();
    Shared<uint32_t>(row + octet * kOctetStride + 4 * Quarter()) =
        PackPair(element(dim), element(dim + 1));
  }
  return factor;
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_EXPAND_CUH_
