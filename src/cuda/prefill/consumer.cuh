// A consumer warp: prepares the queries of 16 columns, and takes them through the stages.
#ifndef SRC_CUDA_PREFILL_CONSUMER_CUH_
#define SRC_CUDA_PREFILL_CONSUMER_CUH_

#include <cstdint>

#include "src/cuda/prefill/finisher.cuh"
#include "src/cuda/prefill/products.cuh"
#include "src/cuda/prefill/warp_columns.cuh"
#include "src/cuda/prefill/weigher.cuh"
#include "src/cuda/softmax/query.cuh"

namespace kvfold::cuda {

// Lives for one segment.
template <PrefillShape kShape>
class Consumer {
 public:
  KVFOLD_DEVICE Consumer(const PrefillParams& params, const PrefillSegment& segment,
                         uint32_t shared, int warp)
      : params_(params),
        call_(params.call),
        segment_(segment),
        columns_(params, segment, shared, warp) {}

  KVFOLD_DEVICE void Run(StageRing<kShape>& stages) {
    const auto tokens_of = [&](int phase) {
      return Uniform(segment_.phases[phase].end_token - segment_.phases[phase].first_token);
    };
    if (columns_.AreSpare()) return Skip(stages, tokens_of(0) + tokens_of(1));
    const int first_phase = tokens_of(0) == 0 ? 1 : 0;
    if constexpr (kShape.warpgroups) WriteQueries</*kRoomy=*/true>(/*in_tail=*/first_phase == 1);
    Finisher<kShape> finisher(columns_, totals_);
#pragma unroll 1
    for (int i = first_phase; i < 2; ++i) {
      if (i > first_phase && tokens_of(i) == 0) break;
      if (i > first_phase || !kShape.warpgroups) WriteQueries</*kRoomy=*/false>(/*in_tail=*/i == 1);
      const Phase& phase = segment_.phases[i];
      const KeyRange seen = columns_.SeenStages(phase);
      Skip(stages, Uniform(seen.begin - phase.first_token));
      if (seen.begin < seen.end) Attend(stages, phase, seen);
      Skip(stages, Uniform(phase.end_token - seen.end));
      if (i == 0) finisher.LeaveValueCodec();
    }
    finisher.Finish();
  }

 private:
  using Stages = StageRing<kShape>;
  using Product = Products<kShape>;
  using Scores = typename Product::Scores;
  using Weights = typename Product::Weights;
  static constexpr int kDim = kShape.dim;
  static constexpr int kKeys = kShape.StageKeys();

  // Before there are sums, it has registers for longer parts, which need fewer shuffles, and for
  // loading one round ahead.
  template <bool kRoomy>
  KVFOLD_DEVICE void WriteQueries(bool in_tail) {
    constexpr int kCount = kRoomy ? 2 * kPartDim : kPartDim;
    using OneQuery = Query<kDim, kCount>;
    constexpr int kStep = kShape.Shares() * OneQuery::kPerWarp;
    const float key_scale = in_tail ? 1.0F : call_.cache.key.Scale(segment_.columns.kv_head);
    const auto load = [&](int first) {
      return OneQuery::Load(params_, segment_.columns, columns_.First() + first);
    };
    int first = columns_.share() * OneQuery::kPerWarp;
    RowPart<4, kCount> next;
    if constexpr (kRoomy) next = load(first);
    columns_.SyncPartners();
#pragma unroll 1
    for (; first < kConsumerColumns; first += kStep) {
      const auto loaded = kRoomy ? next : load(first);
      if (kRoomy && first + kStep < kConsumerColumns) next = load(first + kStep);
      OneQuery query;
      query.Prepare(call_, loaded, StagedBalance<kDim>(segment_.balance), in_tail, key_scale,
                    Operand::kF16);
      if (OneQuery::FirstDim() == 0)
        columns_.Terms(first + OneQuery::Column()) = {query.factor, query.shift};
      const uint32_t row = columns_.Queries() + RowOffset<kDim>(first + OneQuery::Column());
#pragma unroll
      for (int i = 0; i < kCount / 8; ++i) {
        Shared<uint4>(row + (OneQuery::FirstDim() / 8 + i) * kOctetStride) =
            query.Octet(i, [](float a, float b) { return PackPair(a, b); });
      }
    }
    FenceAsync();
    columns_.SyncPartners();
  }

  static KVFOLD_DEVICE void Skip(Stages& stages, int tokens) {
#pragma unroll 1
    for (; tokens > 0; tokens -= kKeys, stages.Advance()) {
      stages.AwaitFull();
      stages.Release();
    }
  }

  // Starts the product. Gives whether any vector of the stage has a range factor.
  KVFOLD_DEVICE bool Score(const Stages& stage, uint32_t word, Scores& scores) const {
    stage.AwaitFull();
    const uint32_t four_exponents = Shared<uint32_t>(stage.Exponents(0, 0) + word);
    Product::Score(columns_.PartnersQueries(), stage.Matrix(0), scores);
    return Any(four_exponents != 127 * 0x01010101U);
  }

  KVFOLD_DEVICE void Attend(Stages& stages, const Phase& phase, KeyRange tokens) {
    Weigher<kShape> weigher(columns_, phase, totals_);
    const uint32_t word = Kept(4 * Lane() % Stages::kExponentBytes);
    Scores scores;
    bool scaled = Score(stages, word, scores);
    Product::template Await<0>(scores);
#pragma unroll 1
    for (int token = tokens.begin;; token += kKeys) {
      Weights weights;
      weigher.Weigh(stages, token, scaled, scores, weights);
      const Stages stage = stages;
      stages.Advance();
      // The last stage is apart, so that no branch lies between the two products below.
      if (token + kKeys >= tokens.end) {
        Product::AddValues(weights, stage.Matrix(1) + columns_.FirstOctetOffset(), totals_.sums);
        Product::template Await<0>(totals_.sums);
        stage.Release();
        break;
      }
      Product::AddValues(weights, stage.Matrix(1) + columns_.FirstOctetOffset(), totals_.sums);
      if constexpr (!kShape.warpgroups) stage.Release();
      scaled = Score(stages, word, scores);
      Product::template Await<1>(totals_.sums);
      if constexpr (kShape.warpgroups) stage.Release();
      Product::template Await<0>(scores);
    }
  }

  const PrefillParams& params_;
  const AttendCall& call_;
  const PrefillSegment& segment_;  // In shared memory.
  WarpColumns<kShape> columns_;
  RowTotals<kShape> totals_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_CONSUMER_CUH_
