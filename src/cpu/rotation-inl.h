// The change of basis of the mse and turbo codecs.
#if defined(SRC_CPU_ROTATION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_ROTATION_INL_H_
#undef SRC_CPU_ROTATION_INL_H_
#else
#define SRC_CPU_ROTATION_INL_H_
#endif

#include <array>
#include <cmath>
#include <cstdint>

#include "hwy/highway.h"
#include "src/cpu/vectors-inl.h"
#include "src/format/codec_table.h"
#include "src/format/layout.h"
#include "src/format/quantize.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

// Multiplies by the orthonormal Sylvester Hadamard matrix, which is its own inverse.
// oracle[mse-rotation]: turboquant_attn.py:83-88
inline void Hadamard(float* block, int dim) {
  const I32s lane = hn::Iota(kI32, 0);
  for (int i = 0; i < dim; i += kLanes) {
    F32s x = hn::LoadU(kF32, block + i);
    HWY_UNROLL(4)
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const I32s bit = hn::Set(kI32, distance);
      const F32s partner = hn::TableLookupLanes(x, hn::IndicesFromVec(kF32, hn::Xor(lane, bit)));
      const auto is_second = hn::RebindMask(kF32, hn::TestBit(lane, bit));
      x = hn::Add(partner, hn::Xor(x, hn::IfThenElseZero(is_second, hn::SignBit(kF32))));
    }
    hn::StoreU(x, kF32, block + i);
  }
  for (int distance = kLanes; distance < dim; distance *= 2) {
    for (int pair = 0; pair < dim / 2; pair += kLanes) {
      float* first = block + pair + (pair & -distance);
      const F32s a = hn::LoadU(kF32, first);
      const F32s b = hn::LoadU(kF32, first + distance);
      hn::StoreU(hn::Add(a, b), kF32, first);
      hn::StoreU(hn::Sub(a, b), kF32, first + distance);
    }
  }
  Scale(block, dim, 1.0F / std::sqrt(static_cast<float>(dim)));
}

template <Flip kFlip>
HWY_INLINE void FlipTurboSigns(float* block) {
  static constexpr auto kSignBits = [] {
    std::array<uint32_t, kTurboBlockDim> bits = {};
    for (int i = 0; i < kTurboBlockDim; ++i) bits[i] = TurboSigns(kFlip, i / 32) >> i % 32 << 31;
    return bits;
  }();
  for (int i = 0; i < kTurboBlockDim; i += kLanes) {
    hn::StoreU(hn::Xor(hn::LoadU(kF32, block + i), LoadBytes(kF32, &kSignBits[i])), kF32,
               block + i);
  }
}

// Takes one block to a rotated codec's basis.
// oracle[turbo-rotate]: ggml-turbo-quant.c:220-241
inline void RotateBlock(const Layout& layout, float* block) {
  if (layout.family == Family::kTurbo) FlipTurboSigns<Flip::kInput>(block);
  Hadamard(block, layout.block_dim);
  if (layout.family == Family::kTurbo) FlipTurboSigns<Flip::kOutput>(block);
}

// Takes coded_dim elements to the basis of any codec.
inline void Rotate(const Layout& layout, float* vector) {
  if (!IsRotated(layout.family)) return;
  for (int i = 0; i < layout.coded_dim; i += layout.block_dim) RotateBlock(layout, vector + i);
}

// oracle[turbo-unrotate]: ggml-turbo-quant.c:251-272
inline void RotateBack(const Layout& layout, float* vector) {
  if (!IsRotated(layout.family)) return;
  for (int i = 0; i < layout.coded_dim; i += layout.block_dim) {
    if (layout.family == Family::kTurbo) FlipTurboSigns<Flip::kOutput>(vector + i);
    Hadamard(vector + i, layout.block_dim);
    if (layout.family == Family::kTurbo) FlipTurboSigns<Flip::kInput>(vector + i);
  }
}

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_ROTATION_INL_H_
