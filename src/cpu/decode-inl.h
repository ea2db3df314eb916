// Decodes whole vectors to f32, exactly.
#if defined(SRC_CPU_DECODE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_DECODE_INL_H_
#undef SRC_CPU_DECODE_INL_H_
#else
#define SRC_CPU_DECODE_INL_H_
#endif

#include <array>
#include <cmath>
#include <cstdint>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/floats-inl.h"
#include "src/cpu/sizes.h"
#include "src/cpu/vectors-inl.h"
#include "src/format/elements.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

class Decoder {
 public:
  explicit Decoder(const ChunkFormat& format) : format_(format) {
    // Byte b of every level, for lookups in registers.
    const auto* level_bytes = reinterpret_cast<const uint8_t*>(format.levels.data());
    hn::LoadInterleaved4(kBlock, level_bytes, planes_[0], planes_[1], planes_[2], planes_[3]);
  }

  // Writes format.Columns() or fewer floats, in the codec's basis and before any FP8 scale. `codes`
  // comes from a CodeLocator.
  HWY_NOINLINE void operator()(const uint8_t* vector, const uint8_t* codes, float* out) const {
    for (int chunk = 0; chunk < format_.chunks; ++chunk) {
      ReadLevels(codes + format_.offset[chunk], out + format_.first_element[chunk]);
    }
    if (format_.IsFloat()) return;
    const Layout& layout = format_.layout;
    const int dim = format_.chunks_per_block * kChunkDim;
    for (int block = 0; block < layout.blocks; ++block, out += dim) {
      const float squares = layout.family == Family::kMse ? SumOfSquares(out, dim) : 0;
      const BlockScale scale = ScaleOf(layout, vector + block * layout.block_bytes, squares);
      const bool is_minmax = layout.family == Family::kMinmax;
      const F32s middle =
          hn::Set(kF32, is_minmax ? static_cast<float>(MiddleCode(layout.bits)) : 0);
      for (int i = 0; i < RoundUp(layout.block_dim, kLanes); i += kLanes) {
        const F32s level = hn::Add(hn::LoadU(kF32, out + i), middle);
        hn::StoreU(hn::MulAdd(level, hn::Set(kF32, scale.gain), hn::Set(kF32, scale.bias)), kF32,
                   out + i);
      }
    }
  }

 private:
  static constexpr hn::Full128<uint8_t> kBlock = {};
  using Block = hn::Vec128<uint8_t>;

  template <Coding kCoding>
  static HWY_INLINE void ReadElements(const uint8_t* bytes, float* out) {
    for (int i = 0; i < kChunkDim; i += kLanes) {
      F32s x;
      if constexpr (kCoding == Coding::kInt8) {
        x = hn::ConvertTo(kF32, LoadWidened<int8_t>(kI32, bytes + i));
      } else if constexpr (kCoding == Coding::kF16 || kCoding == Coding::kBf16) {
        x = LoadFloats<kCoding>(kF32, bytes + 2 * i);
      } else {
        const auto halves = LoadFp8AsHalves<kCoding>(hn::Rebind<int16_t, F32Tag>(), bytes + i);
        x = hn::PromoteTo(kF32, hn::BitCast(hn::Rebind<hwy::float16_t, F32Tag>(), halves));
        x = hn::Mul(x, hn::Set(kF32, GainOfReading(kCoding)));
      }
      hn::StoreU(x, kF32, out + i);
    }
  }

  HWY_INLINE void LookUp(Block codes, float* out) const {
    const auto bytes = [&](int plane)
                           HWY_ATTR { return hn::TableLookupBytes(planes_[plane], codes); };
    hn::StoreInterleaved4(bytes(0), bytes(1), bytes(2), bytes(3), kBlock,
                          reinterpret_cast<uint8_t*>(out));
  }

  HWY_INLINE void ReadNibbles(const uint8_t* bytes, float* out) const {
    const Block packed = hn::LoadU(kBlock, bytes);
    const Block low = hn::And(packed, hn::Set(kBlock, 0xF));
    const Block high = hn::ShiftRight<4>(packed);
    const bool in_order = format_.ElementOfCode(1) == 1;
    LookUp(in_order ? hn::InterleaveLower(kBlock, low, high) : low, out);
    LookUp(in_order ? hn::InterleaveUpper(kBlock, low, high) : high, out + kChunkDim / 2);
  }

  HWY_INLINE void ReadLevels(const uint8_t* bytes, float* out) const {
    switch (format_.coding) {
      case Coding::kF16:
        return ReadElements<Coding::kF16>(bytes, out);
      case Coding::kBf16:
        return ReadElements<Coding::kBf16>(bytes, out);
      case Coding::kE4m3:
        return ReadElements<Coding::kE4m3>(bytes, out);
      case Coding::kE5m2:
        return ReadElements<Coding::kE5m2>(bytes, out);
      case Coding::kE4b15:
        return ReadElements<Coding::kE4b15>(bytes, out);
      case Coding::kInt8:
        return ReadElements<Coding::kInt8>(bytes, out);
      default:
        return ReadNibbles(bytes, out);
    }
  }

  const ChunkFormat& format_;
  Block planes_[sizeof(float)];
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_DECODE_INL_H_
