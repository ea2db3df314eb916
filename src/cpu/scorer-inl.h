// Queries times keys.
#if defined(SRC_CPU_SCORER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SRC_CPU_SCORER_INL_H_
#undef SRC_CPU_SCORER_INL_H_
#else
#define SRC_CPU_SCORER_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/key_readers-inl.h"
#include "src/cpu/multiply-inl.h"
#include "src/cpu/nibbles-inl.h"
#include "src/cpu/query-inl.h"
#include "src/cpu/reader_parts-inl.h"
#include "src/cpu/sizes.h"
#include "src/cpu/tile-inl.h"
#include "src/cpu/transpose-inl.h"
#include "src/cpu/vectors-inl.h"
#include "src/cpu/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace kvfold::cpu::HWY_NAMESPACE {

class Scorer {
 public:
  Scorer(const ChunkFormat& format, const Scratch& scratch, int rows)
      : format_(format),
        scratch_(scratch),
        rows_(rows),
        locate_codes_(format, scratch.nibbles, kTileTokens) {}

  // `scale` turns the query's products with the keys into logits.
  void SetQuery(int row, const std::byte* query, DType dtype, int dim, double scale) {
    const PreparedQuery prepared =
        PrepareQuery(format_, query, dtype, dim, scale, scratch_.queries + row * kQueryStride,
                     scratch_.integer_queries + row * kQueryStride);
    scratch_.rows[row].logit_scale = prepared.logit_scale;
    gain_limit_ = std::min(gain_limit_, prepared.gain_limit);
  }

  // Reads the scales of a tile. Returns whether its keys can be scored in integers.
  HWY_NOINLINE bool ChooseIntegers(const Tile& tile) {
    if (format_.IsFloat()) return false;
    auto is_accurate = hn::FirstN(kF32, kLanes);
    const F32s unit = hn::Set(kF32, format_.integers.unit);
    for (int block = 0; block < format_.layout.blocks; ++block) {
      GatherHalves<1>(tile.keys, format_.ScaleOffset(block), &gains_[block]);
      for (int i = 0; i < kTileTokens; i += kLanes) {
        const F32s gain = hn::Mul(hn::Load(kF32, gains_[block] + i), unit);
        hn::Store(gain, kF32, gains_[block] + i);
        is_accurate = hn::And(is_accurate, hn::Le(hn::Abs(gain), hn::Set(kF32, gain_limit_)));
      }
    }
    return hn::AllTrue(kF32, is_accurate);
  }

  // Sets the scores of at least tile.count tokens, after ChooseIntegers.
  void Score(const Tile& tile, bool in_integers, Prefetcher& prefetcher) {
    const int count = RoundUp(tile.count, kStripLanes);
    const uint8_t* const* codes = locate_codes_(tile.keys.data(), count);
    for (int token = 0; token < count; token += kStripLanes) {
      if (in_integers || format_.IsFloat()) {
        ScoreStrip(codes + token, token, prefetcher);
        continue;
      }
      if (format_.coding == Coding::kInt8) {
        DecodeExactly<Int8Keys>(codes + token, token);
      } else {
        DecodeExactly<NibbleKeys>(codes + token, token);
      }
      MultiplyStrip<Panel<float>>(scratch_.panel, token, prefetcher);
    }
    if (format_.layout.family == Family::kMse) CorrectNorms(count);
  }

 private:
  HWY_INLINE void ScoreStrip(const uint8_t* const* keys, int token, Prefetcher& prefetcher) {
    const auto score = [&]<class Reader>() HWY_ATTR {
      Reader::kTranspose(format_, keys, scratch_.key_words);
      ScoreTransposed<Reader>(token, prefetcher);
    };
    switch (format_.coding) {
      case Coding::kF32:
        return score.operator()<FloatKeys<Coding::kF32>>();
      case Coding::kF16:
        return score.operator()<FloatKeys<Coding::kF16>>();
      case Coding::kBf16:
        return score.operator()<FloatKeys<Coding::kBf16>>();
      case Coding::kE4m3:
        if (TransposeE4m3(format_, keys, scratch_.key_words)) {
          return ScoreTransposed<Fp8Keys<Coding::kE4m3>>(token, prefetcher);
        }
        return ScoreTransposed<Fp8Keys<Coding::kE4b15>>(token, prefetcher);
      case Coding::kE5m2:
        return score.operator()<Fp8Keys<Coding::kE5m2>>();
      case Coding::kE4b15:
        return score.operator()<Fp8Keys<Coding::kE4b15>>();
      case Coding::kInt8:
        return score.operator()<Int8Keys>();
      case Coding::kNibbles:
        if (format_.layout.family == Family::kMse) return score.operator()<MeasuredNibbleKeys>();
        return score.operator()<NibbleKeys>();
    }
  }

  template <class Reader>
  HWY_INLINE void ScoreTransposed(int token, Prefetcher& prefetcher) {
    const KeyStrip strip = {format_.integers.rounded, scratch_.key_words, scratch_.ring};
    if constexpr (kFusedRowsOf<Reader> > 0) {
      if (rows_ <= kFusedRowsOf<Reader>) return MultiplyStrip<Reader>(strip, token, prefetcher);
    }
    DecodeStrip<Reader>(strip, token);
    MultiplyStrip<Panel<typename Reader::Term>>(scratch_.panel, token, prefetcher);
  }

  template <class Reader>
  HWY_INLINE void EndChunk(Reader& reader, int token, int chunk) {
    if constexpr (std::is_same_v<Reader, MeasuredNibbleKeys>) {
      if (chunk == 0) std::fill_n(half_squares_ + token, kStripLanes, 0.0F);
      reader.AddHalfSquares(half_squares_ + token);
    }
  }

  template <class Reader>
  HWY_NOINLINE void DecodeStrip(const KeyStrip& strip, int token) {
    constexpr int kSteps = kChunkDim / kTermsPerStep<typename Reader::Term>;
    Reader reader(strip);
    for (int chunk = 0; chunk < format_.chunks; ++chunk) {
      WritePanel(reader, kSteps, scratch_.panel + chunk * kSteps * kStripLanes);
      EndChunk(reader, token, chunk);
    }
  }

  template <class Reader, class Input>
  HWY_INLINE void MultiplyStrip(const Input& input, int token, Prefetcher& prefetcher) {
    ForEachRowGroup(rows_, [&](int first_row, auto count) HWY_ATTR {
      MultiplyGroup<Reader, count()>(input, first_row, token, prefetcher);
    });
  }

  template <class Reader, int kRows, class Input>
  HWY_NOINLINE void MultiplyGroup(const Input& input, int first_row, int token,
                                  Prefetcher& shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;  // A copy can stay in registers.
    Reader reader(input);
    float* scores = scratch_.scores + first_row * kTileTokens + token;
    const auto set = [&](int row, Strip<F32s> sums) HWY_ATTR {
      hn::Store(sums.first, kF32, scores + row * kTileTokens);
      hn::Store(sums.second, kF32, scores + row * kTileTokens + kLanes);
    };
    if constexpr (std::is_same_v<typename Reader::Term, float>) {
      Multiply<kRows, kQueryStride>(scratch_.queries + first_row * kQueryStride, reader,
                                    format_.Columns(), prefetcher, set);
    } else {
      HWY_UNROLL(8)
      for (int row = 0; row < kRows; ++row) set(row, {hn::Zero(kF32), hn::Zero(kF32)});
      const int16_t* queries = scratch_.integer_queries + first_row * kQueryStride;
      for (int chunk = 0; chunk < format_.chunks; ++chunk, queries += kChunkDim) {
        const float* gains = gains_[format_.block[chunk]] + token;
        const auto add = [&](int row, Strip<I32s> sums) HWY_ATTR {
          AddScaled(sums.first, hn::Load(kF32, gains), scores + row * kTileTokens);
          AddScaled(sums.second, hn::Load(kF32, gains + kLanes),
                    scores + row * kTileTokens + kLanes);
        };
        Multiply<kRows, kQueryStride>(queries, reader, kChunkDim / 2, prefetcher, add);
        EndChunk(reader, token, chunk);
      }
    }
    shared_prefetcher = prefetcher;
  }

  // The gains took the chosen levels for a unit vector, which they only nearly are.
  // oracle[mse-read]: triton_turboquant_decode.py:178-223
  HWY_INLINE void CorrectNorms(int count) const {
    const F32s factor = hn::Set(kF32, std::sqrt(0.5F) / format_.integers.unit);
    for (int i = 0; i < count; i += kLanes) {
      const F32s correction = hn::Div(factor, hn::Sqrt(hn::Load(kF32, half_squares_ + i)));
      float* scores = scratch_.scores + i;
      for (int row = 0; row < rows_; ++row, scores += kTileTokens) {
        hn::Store(hn::Mul(hn::Load(kF32, scores), correction), kF32, scores);
      }
    }
  }

  // Writes a panel of f32 from codes, with the levels' remainders and the gains.
  template <class Reader>
  HWY_NOINLINE void DecodeExactly(const uint8_t* const* keys, int token) {
    Reader::kTranspose(format_, keys, scratch_.key_words);
    Reader rounded({format_.integers.rounded, scratch_.key_words, nullptr});
    NibbleKeys remainders({format_.integers.remainders, scratch_.key_words, nullptr});
    Strip<F32s> squares = {hn::Zero(kF32), hn::Zero(kF32)};
    const auto write = [](I16s pairs, I16s rest, const float* gains, F32s& sum,
                          float* out) HWY_ATTR {
      Strip<F32s> terms = SplitPairs(pairs);
      if constexpr (std::is_same_v<Reader, NibbleKeys>) {
        const Strip<F32s> small = SplitPairs(rest);
        const F32s unit = hn::Set(kF32, kRemainderUnit);
        terms = {hn::MulAdd(small.first, unit, terms.first),
                 hn::MulAdd(small.second, unit, terms.second)};
        sum =
            hn::Add(sum, hn::MulAdd(terms.first, terms.first, hn::Mul(terms.second, terms.second)));
      }
      hn::Store(hn::Mul(terms.first, hn::Load(kF32, gains)), kF32, out);
      hn::Store(hn::Mul(terms.second, hn::Load(kF32, gains)), kF32, out + kStripLanes);
    };
    float* panel = scratch_.panel;
    for (int chunk = 0; chunk < format_.chunks; ++chunk) {
      const float* gains = gains_[format_.block[chunk]] + token;
      for (int step = 0; step < kChunkDim / 2; ++step, panel += 2 * kStripLanes) {
        const Strip<I16s> pairs = rounded.Read(0);
        const Strip<I16s> rest = remainders.Read(0);
        write(pairs.first, rest.first, gains, squares.first, panel);
        write(pairs.second, rest.second, gains + kLanes, squares.second, panel + kLanes);
      }
    }
    const F32s half = hn::Set(kF32, 0.5F);
    hn::Store(hn::Mul(squares.first, half), kF32, half_squares_ + token);
    hn::Store(hn::Mul(squares.second, half), kF32, half_squares_ + token + kLanes);
  }

  static HWY_INLINE Strip<F32s> SplitPairs(I16s pairs) {
    return {hn::ConvertTo(kF32, hn::PromoteEvenTo(kI32, pairs)),
            hn::ConvertTo(kF32, hn::PromoteOddTo(kI32, pairs))};
  }

  const ChunkFormat& format_;
  const Scratch& scratch_;
  int rows_;
  CodeLocator locate_codes_;
  float gain_limit_ = kF32Max;  // The least of the rows'.
  HWY_ALIGN float half_squares_[kTileTokens];
  HWY_ALIGN float gains_[kMaxChunks][kTileTokens];
};

}  // namespace kvfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SRC_CPU_SCORER_INL_H_
