// Chooses a side's reader from the codec table, at compile time or by a warp-uniform branch. Keys
// and values choose apart, so every pair works and code grows with the sum of the codecs.
#ifndef SRC_CUDA_CODECS_READERS_CUH_
#define SRC_CUDA_CODECS_READERS_CUH_

#include <cstdint>
#include <type_traits>

#include "kvfold/limits.h"
#include "src/core/calls.h"
#include "src/cuda/codecs/codebook_reader.cuh"
#include "src/cuda/codecs/float_reader.cuh"
#include "src/cuda/codecs/reader_shape.h"
#include "src/cuda/codecs/source.cuh"
#include "src/cuda/codecs/uniform_reader.cuh"
#include "src/format/codec_table.h"
#include "src/format/layout.h"

namespace kvfold::cuda {

template <Family kFamily, int kBits>
using ReaderOfFamily =
    std::conditional_t<IsFloat(kFamily), FloatReader<kFamily, kBits>,
                       std::conditional_t<IsRotated(kFamily), CodebookReader<kFamily, kBits>,
                                          UniformReader<kFamily, kBits>>>;

template <int kRow>
struct Reader : ReaderOfFamily<kCodecTable[kRow].family, kCodecTable[kRow].bits> {
  static constexpr Family kFamily = kCodecTable[kRow].family;
  static constexpr Operand kOperand = kFamily == Family::kBf16 ? Operand::kBf16 : Operand::kF16;
};

// One quarter of a chunk of a vector, as pairs of neighbouring elements.
template <typename VectorReader, int kChunk>
KVFOLD_DEVICE void ReadQuarter(const Source& source, Place vector, int chunk, int quarter,
                               uint32_t (&pairs)[kChunk / 8]) {
  constexpr int kCount = kChunk / 4;
  auto codes = VectorReader::template Load<kCount>(source, vector, chunk, quarter * kCount);
  if constexpr (IsFloat(VectorReader::kFamily)) {
    if ((chunk + 1) * kChunk > source.coded_dim) {
      VectorReader::template KeepFirst<kCount>(
          codes, source.coded_dim - chunk * kChunk - quarter * kCount);
    }
  }
  VectorReader::template Along<kCount>(source, codes, pairs);
}

// The whole block fills the tables of both sides.
KVFOLD_DEVICE void FillPairTables(uint32_t shared, const Cache& cache, int value_table_offset) {
  FillPairTable(shared, cache.key.layout);
  if (cache.value.codec != cache.key.codec)
    FillPairTable(shared + value_table_offset, cache.value.layout);
}

// kRow is a row of kCodecTable, for vectors of exactly kDim elements at even addresses, or
// kAnyCodec, for any vector of up to kDim elements.
template <Sides kSide, int kRow, int kDim>
class SideReader {
 public:
  KVFOLD_DEVICE SideReader(const Layout& layout, const ReaderParams& params, uint32_t shared)
      : layout_(layout), params_(params), table_(shared + params.table_offset + 4 * Lane()) {}

  KVFOLD_DEVICE Source source() const {
    if constexpr (kRow == kAnyCodec) {
      return SourceOf(layout_, /*even=*/false);
    } else {
      constexpr Layout kLayout = MakeGeometry(kCodecTable[kRow], kDim);
      return SourceOf(kLayout, /*even=*/true);
    }
  }

  // Calls use(Reader<row>()).
  template <typename Use>
  KVFOLD_DEVICE void With(Use use) const {
    if constexpr (kRow == kAnyCodec) {
      Bisect<0, static_cast<int>(kCodecTable.size())>(use);
    } else {
      use(Reader<kRow>());
    }
  }

 private:
  KVFOLD_DEVICE Source SourceOf(const Layout& layout, bool even) const {
    return {layout.family,
            layout.bits,
            layout.coded_dim,
            layout.blocks,
            layout.block_bytes,
            layout.scale_offset,
            params_.aligned,
            even,
            table_};
  }

  static constexpr bool AnyUsed(int begin, int end) {
    for (int row = begin; row < end; ++row) {
      const CodecRow& codec = kCodecTable[row];
      if ((kSide == Sides::kBoth || codec.sides == Sides::kBoth || codec.sides == kSide) &&
          MakeGeometry(codec, kMinHeadDim).coded_dim <= kDim) {
        return true;
      }
    }
    return false;
  }

  template <int kBegin, int kEnd>
  static constexpr bool kAnyUsed = AnyUsed(kBegin, kEnd);

  template <int kBegin, int kEnd, typename Use>
  KVFOLD_DEVICE void Bisect(Use& use) const {
    constexpr int kMiddle = (kBegin + kEnd) / 2;
    if constexpr (kEnd - kBegin == 1) {
      use(Reader<kBegin>());
    } else if constexpr (!kAnyUsed<kBegin, kMiddle> || !kAnyUsed<kMiddle, kEnd>) {
      constexpr bool kLower = kAnyUsed<kBegin, kMiddle>;
      Bisect<kLower ? kBegin : kMiddle, kLower ? kMiddle : kEnd>(use);
    } else if (params_.index < kMiddle) {
      Bisect<kBegin, kMiddle>(use);
    } else {
      Bisect<kMiddle, kEnd>(use);
    }
  }

  const Layout& layout_;
  const ReaderParams& params_;
  uint32_t table_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_CODECS_READERS_CUH_
