// Expands a strip's vectors to rows of f16, still in their codec's basis. The lanes that share a
// vector are a strip apart, so that eight neighbouring lanes write one block of octets.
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

// The compiler has x ready at this point, and starts nothing that needs it any earlier. Left alone,
// it moves work to where it fills the registers.
template <typename T>
KVFOLD_DEVICE T Pinned(T x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Brings a peak just into the range where f16 is precise. The factor stays above 2^-80, so that
// sums of its inverse stay finite.
KVFOLD_DEVICE float RangeFactor(float peak) {
  const int exponent = static_cast<int>(__float_as_uint(peak) >> 23) - 127;
  const int excess = max(exponent - min(max(exponent, -10), 14), -80);
  return peak == 0 ? 1.0F : __int_as_float((127 + excess) << 23);
}

// A lane's elements of a row.
template <PrefillShape kShape>
struct Expanded {
  static constexpr int kPairs = kShape.LaneDim() / 2;

  int part;  // Which of its row's lanes this one is.
  uint32_t pairs[kPairs] = {};

  static KVFOLD_DEVICE float RowMax(float x) { return Max(x, kShape.StripRows(), kLanes); }

  // Replaces pair i by change(pair, i).
  template <typename Change>
  KVFOLD_DEVICE void Map(Change change) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = change(pairs[i], i);
  }

  KVFOLD_DEVICE void Pin() {
    Map([](uint32_t pair, int) { return Pinned(pair); });
  }

  // Of the whole row, whose pairs are of this type.
  template <typename Pair>
  KVFOLD_DEVICE float Peak() const {
    Pair peaks[2] = {};
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      peaks[i % 2] = __hmax2(peaks[i % 2], __habs2(BitCast<Pair>(pairs[i])));
    const Pair both = __hmax2(peaks[0], peaks[1]);
    return RowMax(fmaxf(__low2float(both), __high2float(both)));
  }

  KVFOLD_DEVICE float FromBf16() {
    const float factor = RangeFactor(Peak<__nv_bfloat162>());
    const __nv_bfloat162 inverse = __float2bfloat162_rn(Inverse(factor));
    Map([&](uint32_t pair, int) {
      const float2 scaled = UnpackPair<Operand::kBf16>(
          BitCast<uint32_t>(__hmul2(BitCast<__nv_bfloat162>(pair), inverse)));
      return PackPair(scaled.x, scaled.y);
    });
    return factor;
  }

  // Of the row's first `dim` elements, a multiple of 32, if each lane holds a run. Tensor cores are
  // busy with the consumers, so every 32 are summed in f16, in short chains.
  KVFOLD_DEVICE float SumOfSquares(int dim) const {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < kPairs; first += 16) {
      __half2 chains[4] = {};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const auto pair = BitCast<__half2>(pairs[first + i]);
        chains[i % 4] = __hfma2(pair, pair, chains[i % 4]);
      }
      const __half2 all = __hadd2(__hadd2(chains[0], chains[1]), __hadd2(chains[2], chains[3]));
      const float counts = 2 * (part * kPairs + first) < dim ? 1.0F : 0.0F;
      sum = fmaf(__low2float(all) + __high2float(all), counts, sum);
    }
    return Sum(sum, kShape.StripRows(), kLanes);
  }

  // A row's lanes hold either one run of its octets each, or its octets in turn.
  KVFOLD_DEVICE void WriteRun(uint32_t row) const { Write<1>(row, part * kPairs / 4); }
  KVFOLD_DEVICE void WriteInTurns(uint32_t row) const { Write<kShape.RowLanes()>(row, part); }

 private:
  template <int kStep>
  KVFOLD_DEVICE void Write(uint32_t row, int first_octet) const {
    row += first_octet * kOctetStride;
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      Shared<uint4>(row + i / 4 * kStep * kOctetStride) = {pairs[i], pairs[i + 1], pairs[i + 2],
                                                           pairs[i + 3]};
    }
  }
};

// A lane reads its run in spans of this many elements, each under one scale.
constexpr int ExpandSpan(Family family) { return family == Family::kBlockInt ? kIntBlockDim : 64; }

// Reads the span from element `first` on, and gives its scales. In place of a span past the end it
// reads the first: the queries are zeros there, and sums unused, so it need only be finite.
template <typename VectorReader>
KVFOLD_DEVICE __half2 ReadSpan(const Source& source, Place vector, int first, uint32_t* pairs) {
  constexpr Family kFamily = VectorReader::kFamily;
  constexpr uint32_t kChunk = ChunkDim(kFamily, kTurboBlockDim);
  // The halves of a q4_0 block lie in the same bytes.
  constexpr int kCount = kFamily == Family::kBlockInt ? kIntBlockDim / 2 : ExpandSpan(kFamily);
  const uint32_t start = first < source.coded_dim ? first : 0;
  const auto chunk = static_cast<int>(start / kChunk);
#pragma unroll
  for (int done = 0; done < ExpandSpan(kFamily); done += kCount) {
    const int within = kFamily == Family::kBlockInt ? done : static_cast<int>(start % kChunk);
    auto codes = VectorReader::template Load<kCount>(source, vector, chunk, within);
    if constexpr (IsFloat(kFamily)) {
      if (source.coded_dim % kCount != 0) [[unlikely]]
        VectorReader::template KeepFirst<kCount>(codes, Pinned(source.coded_dim - first));
    }
    VectorReader::template Along<kCount>(
        source, codes, *reinterpret_cast<uint32_t (*)[kCount / 2]>(pairs + done / 2));
  }
  if constexpr (IsFloat(kFamily)) return {};
  const bool has_blocks = kFamily == Family::kBlockInt || kFamily == Family::kTurbo;
  return source.Scales(vector, has_blocks ? chunk : 0);
}

// oracle[mse-read]: triton_turboquant_decode.py:178-223
// oracle[minmax-read]: triton_turboquant_decode.py:236-299
template <Family kFamily, int kBits, PrefillShape kShape, int kSpans>
KVFOLD_DEVICE float ApplyScales(const __half2 (&scales)[kSpans], float squares,
                                Expanded<kShape>& x) {
  constexpr bool kManyScales =
      kFamily == Family::kBlockInt || (kFamily == Family::kTurbo && kShape.dim > kTurboBlockDim);
  constexpr int kGains = kManyScales ? kSpans : 1;
  float gains[kGains];
  float peak = 0;
#pragma unroll
  for (int i = 0; i < kGains; ++i) {
    gains[i] = __low2float(scales[i]);
    if constexpr (kFamily == Family::kMse) gains[i] *= InverseSqrt(squares);
    peak = fmaxf(peak, fabsf(gains[i]));
  }
  if constexpr (kManyScales) peak = x.RowMax(peak);
  constexpr auto kMiddle = static_cast<float>(MiddleCode(kBits));
  if constexpr (!IsRotated(kFamily)) peak *= kMiddle;
  float bias = 0;
  if constexpr (kFamily == Family::kMinmax) {
    bias = fmaf(gains[0], kMiddle, __high2float(scales[0]));
    peak += fabsf(bias);
  }
  const float factor = RangeFactor(peak);
  const __half2 offset = __float2half2_rn(bias * Inverse(factor));
  __half2 rounded[kGains];
#pragma unroll
  for (int i = 0; i < kGains; ++i) rounded[i] = __float2half2_rn(gains[i] * Inverse(factor));
  // Other gains are f16 already. Rounding that of mse would scale a whole logit.
  const __half2 remainder = __float2half2_rn(gains[0] * Inverse(factor) - __low2float(rounded[0]));
  x.Map([&](uint32_t pair, int i) {
    const auto levels = BitCast<__half2>(pair);
    const __half2 rest = kFamily == Family::kMse ? __hmul2(levels, remainder) : offset;
    return BitCast<uint32_t>(__hfma2(levels, rounded[i * kGains / x.kPairs], rest));
  });
  return factor;
}

// Leaves each lane a run.
template <int kRow, PrefillShape kShape>
KVFOLD_DEVICE float ExpandPacked(const Source& source, Place vector, Expanded<kShape>& x) {
  constexpr Family kFamily = kCodecTable[kRow].family;
  constexpr int kBits = kCodecTable[kRow].bits;
  constexpr int kSpan = ExpandSpan(kFamily);
  __half2 scales[kShape.LaneDim() / kSpan];
#pragma unroll
  for (int done = 0; done < kShape.LaneDim(); done += kSpan) {
    scales[done / kSpan] = ReadSpan<Reader<kRow>>(source, vector, x.part * kShape.LaneDim() + done,
                                                  x.pairs + done / 2);
  }
  const float squares = kFamily == Family::kMse ? x.SumOfSquares(source.coded_dim) : 0;
  if constexpr (IsFloat(kFamily)) {
    return kFamily == Family::kBf16 ? x.FromBf16() : 1;
  } else {
    return ApplyScales<kFamily, kBits>(scales, squares, x);
  }
}

// Takes a key's offsets off in f32. Gives whether the warp's differences all need no factor.
template <Operand kType, PrefillShape kShape>
KVFOLD_DEVICE bool Centre(StagedBalance<kShape.dim> balance, Expanded<kShape>& x) {
  const auto own = balance.From(8 * x.part);
  const auto centre = [&](uint32_t& pair, float low, float high) {
    const float2 given = UnpackPair<kType>(pair);
    pair = PackPair(given.x - low, given.y - high);
  };
#pragma unroll
  for (int quad = 0; quad < x.kPairs / 2; ++quad) {
    const float4 four = own.Offsets(quad / 2 * 8 * kShape.RowLanes() + quad % 2 * 4);
    centre(x.pairs[2 * quad], four.x, four.y);
    centre(x.pairs[2 * quad + 1], four.z, four.w);
  }
  const float peak = x.template Peak<__half2>();
  return !Any(peak == 0 || RangeFactor(peak) != 1);
}

// A vector of the exact tail, if it is of 16-bit elements in whole aligned octets, which the lanes
// take in turn. `balance` is the address of a StagedBalance, or 0. With one it may give false, and
// leave the work to ExpandAny.
template <PrefillShape kShape>
KVFOLD_DEVICE bool ExpandAligned(const std::byte* vector, DType dtype, int head_dim,
                                 uint32_t balance, Expanded<kShape>& x, float& factor) {
  const int dims = Pinned(head_dim - 8 * x.part);
#pragma unroll
  for (int i = 0; i < x.kPairs / 4; ++i) {
    const int octet = i * kShape.RowLanes();
    const uint4 pairs =
        8 * octet < dims ? (reinterpret_cast<const uint4*>(vector) + x.part)[octet] : uint4{};
    memcpy(x.pairs + 4 * i, &pairs, sizeof(pairs));
  }
  if (balance != 0) {
    const StagedBalance<kShape.dim> staged(balance);
    return dtype == DType::kBf16 ? Centre<Operand::kBf16>(staged, x)
                                 : Centre<Operand::kF16>(staged, x);
  }
  if (dtype == DType::kBf16) factor = x.FromBf16();
  return true;
}

// Any vector of the exact tail, straight into its row.
template <PrefillShape kShape>
KVFOLD_DEVICE float ExpandAny(const std::byte* vector, DType dtype, int head_dim, uint32_t balance,
                              uint32_t row, int part) {
  const auto read = [&](int dim) {
    const float given = ReadFloat(vector, dtype, dim);
    return balance == 0 ? given
                        : Saturate(given - StagedBalance<kShape.dim>(balance).Offset(dim), kF32Max);
  };
  float peak = 0;
#pragma unroll 1
  for (int dim = part; dim < head_dim; dim += kShape.RowLanes())
    peak = fmaxf(peak, fabsf(read(dim)));
  const float factor = RangeFactor(Expanded<kShape>::RowMax(peak));
  const auto element = [&](int dim) { return dim < head_dim ? read(dim) * Inverse(factor) : 0; };
#pragma unroll 1
  for (int dim = 2 * part; dim < kShape.dim; dim += 2 * kShape.RowLanes()) {
    Shared<uint32_t>(row + dim / 8 * kOctetStride + dim % 8 * 2) =
        PackPair(element(dim), element(dim + 1));
  }
  return factor;
}

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_EXPAND_CUH_
