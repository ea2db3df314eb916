// A producer warp: fills its strips of the keys or of the values, from packed pages or from the
// exact tail. It may be alone on its scheduler, so every branch in its loop delays the whole block.
#ifndef SRC_CUDA_PREFILL_PRODUCER_CUH_
#define SRC_CUDA_PREFILL_PRODUCER_CUH_

#include <cmath>
#include <cstdint>

#include "src/cuda/codecs/readers.cuh"
#include "src/cuda/device/health.cuh"
#include "src/cuda/prefill/expand.cuh"
#include "src/cuda/prefill/packed_ring.cuh"
#include "src/cuda/prefill/schedule.cuh"
#include "src/cuda/prefill/stages.cuh"

namespace kvfold::cuda {

template <PrefillShape kShape>
class Producer {
 public:
  KVFOLD_DEVICE Producer(const PrefillParams& params, uint32_t shared, uint32_t barriers, int warp)
      : params_(params),
        shared_(shared),
        side_(kShape.Blocks() > 1 ? RankOf<kShape>() : warp / kShape.Crew() % 2),
        member_(warp / kWarpgroupWarps * kShape.Crew() + warp % kShape.Crew()),
        delay_(member_ / kStrips * kKeys),
        place_{shared + params.packed[side_].rings_offset +
                   member_ * kPackedStrips * params.packed[side_].strip_bytes,
               barriers, 0},
        stages_(params, shared) {
    stages_.Advance(member_ / kStrips);
  }

  KVFOLD_DEVICE void FromCache(const PrefillSegment& segment) {
    const Phase phase = segment.phases[0].MadeUniform();
    if (phase.first_token == phase.end_token) return;
    PackedRing<kShape> packed(params_, params_.packed[side_], segment.columns, phase.keys,
                              phase.first_token + delay_ + FirstRow(), phase.end_token, place_, {});
    const Cache& cache = params_.call.cache;
    const SideReader<Sides::kBoth, kAnyCodec, kDim> reader(
        (side_ == 0 ? cache.key : cache.value).layout,
        side_ == 0 ? params_.tiles.key : params_.tiles.value, shared_);
    reader.With([&]<int kRow>(Reader<kRow>) { FromPacked<kRow>(packed, phase, reader.source()); });
    if (packed.MetBadPage()) ReportFaults(params_.health, Health::kBadPage);
  }

  KVFOLD_DEVICE void FromTail(const PrefillSegment& segment) {
    const AttendCall& call = params_.call;
    const Phase phase = segment.phases[1].MadeUniform();
    const ConstRows& tail = side_ == 0 ? call.tail_keys : call.tail_values;
    const uint32_t balance = side_ == 0 ? segment.balance : 0;
    const Seat<kShape> seat;
    ForEachStrip(phase, [&](int token) {
      const std::byte* vector =
          tail.Row(segment.sequence.TailRow(NearestKey(phase.keys, token + seat.Row())),
                   segment.columns.kv_head);
      Expanded<kShape> x = {seat.Part()};
      float factor = 1;
      const bool done = params_.tail_aligned &&
                        ExpandAligned(vector, tail.dtype, call.cache.head_dim, balance, x, factor);
      x.Pin();
      stages_.AwaitEmpty();
      if (done) {
        x.WriteInTurns(Row(seat));
      } else {
        factor =
            ExpandAny<kShape>(vector, tail.dtype, call.cache.head_dim, balance, Row(seat), x.part);
      }
      Publish(seat, factor);
    });
  }

 private:
  static constexpr int kDim = kShape.dim;
  static constexpr int kKeys = kShape.StageKeys();
  static constexpr int kStrips = kShape.StageStrips();

  KVFOLD_DEVICE int Strip() const { return member_ & (kStrips - 1); }
  KVFOLD_DEVICE int FirstRow() const { return Strip() * kShape.StripRows(); }
  // This lane's, in the stage.
  KVFOLD_DEVICE uint32_t Row(Seat<kShape> seat) const {
    return stages_.Matrix(side_) + RowOffset<kDim>(FirstRow() + seat.Row());
  }

  template <int kRow>
  KVFOLD_DEVICE void FromPacked(PackedRing<kShape>& packed, const Phase& phase,
                                const Source& source) {
    constexpr int kRowBytes = MakeGeometry(kCodecTable[kRow], kDim).bytes;
    const Seat<kShape> seat;
    ForEachStrip(phase, [&](int /*token*/) {
      const bool bad = packed.MetBadPage();
      Expanded<kShape> x = {seat.Part()};
      const float factor = ExpandPacked<kRow>(source, packed.Acquire(), x);
      x.Pin();
      stages_.AwaitEmpty();
      x.WriteRun(Row(seat));
      // An infinite factor makes NaN of every column that attends to the stage.
      Publish(seat, bad ? INFINITY : factor);
      packed.template Refill<kRowBytes, IsFloat(kCodecTable[kRow].family)>(seat);
    });
  }

  // Calls fill(token) with the first token of each of its strips.
  template <typename Fill>
  KVFOLD_DEVICE void ForEachStrip(const Phase& phase, Fill fill) {
    int first = phase.first_token + delay_;
#pragma unroll 1
    for (; first < phase.end_token; first += params_.period * kKeys) {
      fill(first + FirstRow());
      stages_.Advance(params_.period);
    }
    delay_ = first - phase.end_token;
  }

  KVFOLD_DEVICE void Publish(Seat<kShape> seat, float factor) const {
    if (seat.lane < kShape.StripExponents())
      Shared<uint8_t>(stages_.Exponents(side_, Strip()) + seat.lane) =
          __float_as_uint(factor) >> 23;
    stages_.Publish(side_, Strip());
  }

  const PrefillParams& params_;
  uint32_t shared_;
  int side_;
  int member_;  // Among its side's producers.
  int delay_;   // The tokens between the start of the next phase and its first stage there.
  PackedPlace place_;
  StageRing<kShape> stages_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_PREFILL_PRODUCER_CUH_
