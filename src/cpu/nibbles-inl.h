// Widens codes of 2 and 3 bits to nibbles, so that one set of readers serves every narrow codec.
#if defined(SRC_CPU_NIBBLES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_NIBBLES_INL_H_
#undef SRC_CPU_NIBBLES_INL_H_
#else
#define SRC_CPU_NIBBLES_INL_H_
#endif

#include <array>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/sizes.h"
#include "src/cpu/vectors-inl.h"
#include "src/format/codec_table.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

inline constexpr int kChunksPerVector = kLanes * sizeof(float) / kBlockBytes;

// Reads a bit field of kWidth bits from the codes of kChunksPerVector chunks, one to a nibble.
template <int kWidth>
class PlaneReader {
 public:
  PlaneReader(const BitPlane& plane, int first_chunk)
      : shuffle_(hn::LoadU(kU8, &plane.shuffle[first_chunk * kBlockBytes])) {
    for (int i = 0; i < kChunksPerVector; ++i) offset_[i] = plane.offset[first_chunk + i];
  }

  HWY_INLINE U16s operator()(const uint8_t* vector) const {
    constexpr uint16_t kOne = (1 << kWidth) - 1;
    constexpr uint16_t kTwo = (1 << 2 * kWidth) - 1;
    const U8s bytes = LoadBlocks(kU8, [&](int block) { return vector + offset_[block]; });
    U16s x = hn::BitCast(kU16, hn::TableLookupBytes(bytes, shuffle_));
    // At odd widths every second lane starts in the middle of a byte. Make them all start there.
    x = hn::Mul(x, hn::OddEven(hn::Set(kU16, kWidth % 2 == 1 ? 1 : 16), hn::Set(kU16, 16)));
    x = hn::OrAnd(hn::And(hn::ShiftRight<4>(x), hn::Set(kU16, kTwo)), Shifted<4 - 2 * kWidth>(x),
                  hn::Set(kU16, kTwo << 8));
    if constexpr (kWidth == 3) return hn::Add(x, hn::And(x, hn::Set(kU16, 0x3838)));
    return hn::And(hn::Or(x, hn::ShiftLeft<4 - kWidth>(x)), hn::Set(kU16, kOne * 0x1111));
  }

 private:
  template <int kLeft>
  static HWY_INLINE U16s Shifted(U16s x) {
    if constexpr (kLeft < 0) {
      return hn::ShiftRight<-kLeft>(x);
    } else {
      return hn::ShiftLeft<kLeft>(x);
    }
  }

  U8s shuffle_;
  std::array<int64_t, kChunksPerVector> offset_;
};

template <int kLowWidth, int kHighWidth>
HWY_INLINE void WidenPlanes(const ChunkFormat& format, const uint8_t* const* vectors, int count,
                            int stride, uint8_t* nibbles) {
  for (int chunk = 0; chunk < format.chunks; chunk += kChunksPerVector) {
    const PlaneReader<kLowWidth> low(format.low_plane, chunk);
    const PlaneReader<kHighWidth> high(format.high_plane, chunk);
    uint8_t* target = nibbles + chunk * kBlockBytes;
    HWY_UNROLL(2)
    for (int i = 0; i < count; ++i, target += stride) {
      U16s codes = low(vectors[i]);
      if constexpr (kHighWidth > 0) {
        codes = hn::Or(codes, hn::ShiftLeft<kLowWidth>(high(vectors[i])));
      }
      StoreBytes(codes, target);
    }
  }
}

// Gives the addresses that ChunkFormat::offset counts from, for up to kTileTokens vectors.
class CodeLocator {
 public:
  // `nibbles` holds kMaxHeadDim / 2 bytes for each vector of a call.
  CodeLocator(const ChunkFormat& format, uint8_t* nibbles, int most_vectors)
      : format_(format),
        nibbles_(nibbles),
        stride_(RoundUp(format.chunks, kChunksPerVector) * kBlockBytes) {
    if (!format.IsNarrow()) return;
    for (int i = 0; i < most_vectors; ++i) widened_[i] = nibbles + i * stride_;
  }

  // The result is valid until the next call.
  const uint8_t* const* operator()(const uint8_t* const* vectors, int count) const {
    if (!format_.IsNarrow()) return vectors;
    if (format_.layout.bytes >= kBlockBytes) {
      Widen(vectors, count);
    } else {
      // Too short for a 128-bit load. Such a vector has one chunk, which widens in place.
      for (int i = 0; i < count; ++i) {
        std::memcpy(nibbles_ + i * stride_, vectors[i], format_.layout.bytes);
      }
      Widen(widened_.data(), count);
    }
    return widened_.data();
  }

 private:
  HWY_NOINLINE void Widen(const uint8_t* const* vectors, int count) const {
    if (format_.layout.bits == 2) {
      WidenPlanes<2, 0>(format_, vectors, count, stride_, nibbles_);
    } else if (format_.layout.family == Family::kTurbo) {
      WidenPlanes<2, 1>(format_, vectors, count, stride_, nibbles_);
    } else {
      WidenPlanes<3, 0>(format_, vectors, count, stride_, nibbles_);
    }
  }

  const ChunkFormat& format_;
  uint8_t* nibbles_;
  int stride_;
  std::array<const uint8_t*, kTileTokens> widened_;
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_NIBBLES_INL_H_
