// Encodes a vector that a group of lanes holds, 16 consecutive elements to a lane, into shared
// memory. Elements past the head's size are zeros. Every lane of the warp must take part.
#ifndef SRC_CUDA_STORE_ENCODER_CUH_
#define SRC_CUDA_STORE_ENCODER_CUH_

#include <cuda_fp8.h>

#include <cstdint>

#include "src/cuda/codecs/rotation.cuh"
#include "src/cuda/device/shared_memory.cuh"
#include "src/cuda/device/warp.cuh"
#include "src/cuda/store/params.h"
#include "src/format/quantize.h"

namespace kvfold::cuda {

// kDim is the head size, if it is a whole rotation and known at compile time, or else 0.
template <int kDim>
class Encoder {
 public:
  static constexpr int kCount = kStoreLaneDim;
  using Elements = float[kCount];

  // `staging` is a multiple of 16, with room for the group's elements at 16 bits each. `family` is
  // the layout's, which the caller may know at compile time.
  KVFOLD_DEVICE Encoder(const Layout& layout, Family family, int group_lanes, uint32_t staging)
      : layout_(layout),
        family_(family),
        lanes_(group_lanes),
        first_((Lane() & (group_lanes - 1)) * kCount),
        staging_(staging) {}

  // Gives whether this lane had to saturate.
  KVFOLD_DEVICE bool Encode(Elements& x, float scale, const CellGrid& cells) const {
    if (family_ == Family::kMinmax) return Minmax(x);
    if (IsRotated(family_)) return Codebook(x, cells);
    if (family_ == Family::kBlockInt) return BlockInt(x);
    return Floats(x, scale);
  }

 private:
  KVFOLD_DEVICE int CodedDim() const { return kDim > 0 ? kDim : layout_.coded_dim; }
  KVFOLD_DEVICE int RotationDim() const { return kDim > 0 ? kDim : layout_.block_dim; }

  using Codes = uint32_t[kCount];

  static KVFOLD_DEVICE float Peak(const Elements& x) {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) peak = fmaxf(peak, fabsf(x[i]));
    return peak;
  }

  static KVFOLD_DEVICE bool SaturateAll(Elements& x, float limit) {
    if (Peak(x) <= limit) [[likely]]
      return false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = Saturate(x[i], limit);
    return true;
  }

  template <int kBits>
  static KVFOLD_DEVICE Run<2 * kBits> Pack(const Codes& codes) {
    Run<2 * kBits> run = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int bit = i * kBits;
      run.words[bit / 32] += codes[i] << bit % 32;
      if (bit % 32 + kBits > 32) run.words[bit / 32 + 1] += codes[i] >> (32 - bit % 32);
    }
    return run;
  }

  // Blocks start at multiples of 2, and no more can be said of them.
  template <int kBytes>
  static KVFOLD_DEVICE void Put(uint32_t address, const Run<kBytes>& run) {
#pragma unroll
    for (int i = 0; i < kBytes / 2; ++i)
      Shared<uint16_t>(address + 2 * i) = run.words[i / 2] >> i % 2 * 16;
  }

  // Packs codes that follow each other, from element `first` of a block.
  KVFOLD_DEVICE void PutCodes(uint32_t codes_address, int first, const Codes& codes) const {
    const uint32_t address = codes_address + first / 8 * layout_.bits;
    if (layout_.bits == 4) {
      Put(address, Pack<4>(codes));
    } else if (layout_.bits == 3) {
      Put(address, Pack<3>(codes));
    } else {
      Put(address, Pack<2>(codes));
    }
  }

  KVFOLD_DEVICE bool Floats(Elements& x, float scale) const {
    if (scale != 1.0F) {
#pragma unroll
      // oracle[fp8-write]: quant_utils.cuh:496-503
      for (int i = 0; i < kCount; ++i) x[i] = __fdiv_rn(x[i], scale);
    }
    bool saturated = SaturateAll(x, FloatMax(family_));
    const auto put = [&](int piece, auto word) {
      Shared<uint4>(staging_ + first_ / 8 * layout_.bits + 16 * piece) = {
          word(4 * piece), word(4 * piece + 1), word(4 * piece + 2), word(4 * piece + 3)};
    };
    if (family_ == Family::kF16) {
      const auto word = [&](int i) { return PackPair(x[2 * i], x[2 * i + 1]); };
      put(0, word);
      put(1, word);
    } else if (family_ == Family::kBf16) {
      const auto word = [&](int i) { return PackPair<Operand::kBf16>(x[2 * i], x[2 * i + 1]); };
      put(0, word);
      put(1, word);
    } else if (family_ == Family::kE4m3) {
      put(0, [&](int i) { return Fp8Word<Family::kE4m3>(x + 4 * i); });
    } else if (family_ == Family::kE5m2) {
      put(0, [&](int i) { return Fp8Word<Family::kE5m2>(x + 4 * i); });
    } else {
      put(0, [&](int i) { return Fp8Word<Family::kE4b15>(x + 4 * i); });
#pragma unroll
      for (int i = 0; i < kCount; ++i) saturated = saturated || isnan(x[i]);
    }
    return saturated;
  }

  // sm_89 brought the conversion in hardware. Before it, the same bytes come from FloatToFp8.
  // oracle[k8v4-key-write]: triton_turboquant_store.py:189-194
  template <Family kFamily>
  static KVFOLD_DEVICE uint32_t Fp8Word(const float* x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if constexpr (kFamily != Family::kE4b15) {
      constexpr auto kKind = kFamily == Family::kE4m3 ? __NV_E4M3 : __NV_E5M2;
      const uint32_t low = __nv_cvt_float2_to_fp8x2({x[0], x[1]}, __NV_SATFINITE, kKind);
      const uint32_t high = __nv_cvt_float2_to_fp8x2({x[2], x[3]}, __NV_SATFINITE, kKind);
      return low | high << 16;
    }
#endif
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= uint32_t{FloatToFp8(kFamily, x[i])} << 8 * i;
    return word;
  }

  // oracle[minmax-write3]: triton_turboquant_store.py:45-95
  // oracle[minmax-write4]: triton_turboquant_store.py:98-136
  KVFOLD_DEVICE bool Minmax(Elements& x) const {
    float minimum = INFINITY;
    float maximum = -INFINITY;
    const auto include_first = [&](int count) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        minimum = i < count ? MinOrNan(minimum, x[i]) : minimum;
        maximum = i < count ? fmaxf(maximum, x[i]) : maximum;
      }
    };
    if (first_ + kCount <= CodedDim()) [[likely]] {
      include_first(kCount);
    } else {
      include_first(CodedDim() - first_);
    }
    for (int bit = 1; bit < lanes_; bit *= 2) {
      minimum = MinOrNan(minimum, __shfl_xor_sync(kAllLanes, minimum, bit));
      maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, bit));
    }
    bool saturated = false;
    if (!(minimum >= -kF16Max && maximum <= kF16Max)) [[unlikely]] {
      saturated = SaturateAll(x, kF16Max);
      minimum = Saturate(minimum, kF16Max);
      maximum = Saturate(maximum, kF16Max);
    }

    // Triton divides by a constant, which the assembler folds, so these must be constants too.
    const float step =
        layout_.bits == 4 ? MinmaxStep(minimum, maximum, 4) : MinmaxStep(minimum, maximum, 3);
    // MinmaxPosition as the assembler expands it, less a guard for steps that cannot occur here.
    const float inverse = TritonDivide(1, step);
    Codes codes;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      codes[i] =
          min(__float2uint_rz(fmaf(x[i] - minimum, inverse, 0.5F)), (1U << layout_.bits) - 1);
    }
    PutCodes(staging_, first_, codes);
    __syncwarp();  // The last codes of a ragged vector spill into the place of its scales.
    if (first_ == 0) {
      const uint32_t scales = PackPair(step, minimum);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        Shared<uint8_t>(staging_ + layout_.scale_offset + i) = scales >> 8 * i;
    }
    return saturated;
  }

  // Two lanes share a block.
  // oracle[q8-0-write]: ggml-quants.c:276-299
  // oracle[q4-0-write]: ggml-quants.c:113-148
  KVFOLD_DEVICE bool BlockInt(Elements& x) const {
    const int bits = layout_.bits;
    const bool saturated = SaturateAll(x, ElementLimit(Family::kBlockInt, bits));
    const auto larger = [](float earlier, float later) {
      return fabsf(later) > fabsf(earlier) || isnan(later) ? later : earlier;
    };
    float peak = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) peak = larger(peak, x[i]);
    const bool leads = first_ % kIntBlockDim == 0;
    const float other = __shfl_xor_sync(kAllLanes, peak, 1);
    const float step = BlockIntStep(leads ? larger(peak, other) : larger(other, peak), bits);
    const float inverse = BlockIntInverse(step);

    const uint32_t block = staging_ + first_ / kIntBlockDim * layout_.block_bytes;
    if (leads) Shared<uint16_t>(block) = FloatToHalf(step);
    const auto code_bytes = [&](int known_bits) {
      Codes codes;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        codes[i] = BlockIntCode(__fmul_rn(x[i], inverse), known_bits);
      return Pack<8>(codes);
    };
    if (bits == 8) {
      Put(block + kBlockHeaderBytes + first_ % kIntBlockDim, code_bytes(8));
    } else {
      Run<kCount> bytes = code_bytes(4);
#pragma unroll
      for (int i = 0; i < kCount / 4; ++i)
        bytes.words[i] |= __shfl_xor_sync(kAllLanes, bytes.words[i], 1) << 4;
      if (leads) Put(block + kBlockHeaderBytes, bytes);
    }
    return saturated;
  }

  static KVFOLD_DEVICE float SumOfSquares(const Elements& x, int lanes) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = fmaf(x[i], x[i], sum);
    return Sum(sum, 1, lanes);
  }

  // oracle[mse-bucketize]: triton_turboquant_store.py:281-293
  KVFOLD_DEVICE void Bucketize(const Elements& y, const CellGrid& cells, Codes& codes) const {
    const int below = __popc(cells.cells_with_threshold & ((1U << Lane()) - 1));
    const float next = layout_.codebook.thresholds[below];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto cell = static_cast<int>(CellOf(y[i], cells.gain));
      const int falls_short = __float_as_int(y[i] - __shfl_sync(kAllLanes, next, cell)) >> 31;
      codes[i] = __shfl_sync(kAllLanes, below + 1, cell) + falls_short;
    }
  }

  // oracle[mse-normalize]: triton_turboquant_store.py:414-417
  // oracle[turbo2-write]: ggml-turbo-quant.c:372-427
  // oracle[turbo3-write]: ggml-turbo-quant.c:276-337
  // oracle[turbo4-write]: ggml-turbo-quant.c:459-567
  KVFOLD_DEVICE bool Codebook(Elements& x, const CellGrid& cells) const {
    const int lanes = RotationDim() / kCount;
    constexpr float kLimit = ElementLimit(Family::kMse, 0);
    float squares = SumOfSquares(x, lanes);
    bool saturated = false;
    if (Any(!(squares < kLimit * kLimit))) [[unlikely]] {
      saturated = SaturateAll(x, kLimit);
      squares = SumOfSquares(x, lanes);
    }
    float scale = sqrtf(squares);
    const float gain = UnitGain(family_, scale) * __frsqrt_rn(static_cast<float>(RotationDim()));
    Rotate(x, family_, lanes, Direction::kIntoCodec);
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = fmaf(x[i], gain, 0);  // Adding 0 leaves no -0.
    Codes codes;
    Bucketize(x, cells, codes);

    const bool is_turbo = family_ == Family::kTurbo;
    if (is_turbo) {
      const float level = layout_.codebook.levels[Lane() % 16];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        x[i] = __shfl_sync(kAllLanes, level, static_cast<int>(codes[i]));
      scale /= sqrtf(SumOfSquares(x, lanes));
    }
    if (first_ >= CodedDim()) return false;
    const uint32_t block =
        staging_ + (is_turbo ? first_ / kTurboBlockDim * layout_.block_bytes : 0);
    const int first = first_ & (RotationDim() - 1);
    if (first == 0) Shared<uint16_t>(block + layout_.scale_offset) = FloatToHalf(scale);
    if (is_turbo && layout_.bits == 3) {
      PutPlanes(block + layout_.codes_offset, first, codes);
    } else {
      PutCodes(block + layout_.codes_offset, first, codes);
    }
    return saturated || scale > kF16Max;
  }

  static KVFOLD_DEVICE void PutPlanes(uint32_t codes_address, int first, const Codes& codes) {
    Codes low;
    Codes high;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      low[i] = codes[i] & 3;
      high[i] = codes[i] >> 2;
    }
    Put(codes_address + first / 4, Pack<2>(low));
    Put(codes_address + kTurboLowPlaneBytes + first / 8, Pack<1>(high));
  }

  const Layout& layout_;
  Family family_;
  int lanes_;
  int first_;  // This lane's first element.
  uint32_t staging_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_STORE_ENCODER_CUH_
