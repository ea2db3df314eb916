#include "src/cpu/workspace.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kvfold/limits.h"
#include "src/core/calls.h"
#include "src/cpu/sizes.h"

namespace kvfold::cpu {
namespace {

// Enough that a thread which falls behind delays the call by little.
constexpr int kPartsPerThread = 16;

int64_t InWholeLines(int64_t bytes) { return RoundUp<int64_t>(bytes, kCacheLineBytes); }

std::byte* NextLine(std::byte* address) {
  return address + -reinterpret_cast<uintptr_t>(address) % kCacheLineBytes;
}

}  // namespace

// Hands out consecutive arrays. With no memory it only counts their bytes.
class Workspace::Carver {
 public:
  explicit Carver(std::byte* memory = nullptr) : memory_(memory) {}

  template <typename T>
  T* Take(int count) {
    T* array = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + used_);
    used_ += InWholeLines(count * int64_t{sizeof(T)});
    return array;
  }

  int64_t used() const { return used_; }

 private:
  std::byte* memory_;
  int64_t used_ = 0;
};

Workspace::Workspace(const AttendCall& call, int threads, std::byte* memory)
    : base_(NextLine(memory)),
      rows_(std::min(call.GroupSize() * (call.query_starts == nullptr ? 1 : call.tokens),
                     kBlockRows)),
      columns_(RoundUp(std::max(call.cache.key.layout.coded_dim, call.cache.value.layout.coded_dim),
                       kChunkDim)),
      table_bytes_(InWholeLines((call.batch + 1) * int64_t{sizeof(SequenceStart)})) {
  Carver scratch;
  CarveScratch(scratch);
  scratch_bytes_ = scratch.used();
  Carver partial;
  CarvePartial(partial);
  partial_bytes_ = partial.used();

  // Threads may take three quarters of the limit, and partial blocks what is left.
  const int64_t room = kMaxWorkspaceBytes - kCacheLineBytes - table_bytes_;
  threads_ = static_cast<int>(std::min<int64_t>(threads, room / 4 * 3 / scratch_bytes_));
  partial_blocks_ =
      static_cast<int>(std::min<int64_t>(threads_ == 1 ? 0 : threads_ * kPartsPerThread,
                                         (room - threads_ * scratch_bytes_) / partial_bytes_));
}

int64_t Workspace::bytes() const {
  return kCacheLineBytes + table_bytes_ + threads_ * scratch_bytes_ +
         partial_blocks_ * partial_bytes_;
}

SequenceStart* Workspace::sequence_starts() const {
  return reinterpret_cast<SequenceStart*>(base_);
}

Scratch Workspace::ScratchOf(int worker) const {
  Carver carver(base_ + table_bytes_ + worker * scratch_bytes_);
  return CarveScratch(carver);
}

PartialBlock Workspace::PartialAt(int index) const {
  Carver carver(base_ + table_bytes_ + threads_ * scratch_bytes_ + index * partial_bytes_);
  return CarvePartial(carver);
}

Scratch Workspace::CarveScratch(Carver& carver) const {
  constexpr int kWidestStrip = 2 * kMaxLanes;
  // An f32 tail has the longest vectors. Each may share a line at both ends.
  const int lines_per_vector = columns_ * static_cast<int>(sizeof(float)) / kCacheLineBytes + 2;
  Scratch scratch = {};
  scratch.columns = columns_;
  scratch.rows = carver.Take<RowState>(rows_);
  scratch.queries = carver.Take<float>(rows_ * kQueryStride);
  scratch.integer_queries = carver.Take<int16_t>(rows_ * kQueryStride);
  scratch.scores = carver.Take<float>(rows_ * kTileTokens);
  scratch.integer_weights = carver.Take<int16_t>(rows_ * kTileTokens);
  scratch.sums = carver.Take<float>(rows_ * scratch.SumsStride());
  scratch.key_words = carver.Take<int16_t>(kWidestStrip * 2 * columns_);
  scratch.ring = carver.Take<int16_t>(kWidestStrip * kStepsPerTick);
  scratch.panel = carver.Take<float>(kWidestStrip * std::max(columns_, kTileTokens));
  scratch.nibbles = carver.Take<uint8_t>(kTileTokens * kMaxHeadDim / 2);
  scratch.lines = carver.Take<const uint8_t*>(2 * kTileTokens * lines_per_vector + kMaxLanes);
  scratch.result = CarvePartial(carver);
  return scratch;
}

PartialBlock Workspace::CarvePartial(Carver& carver) const {
  return {.masses = carver.Take<Mass>(rows_),
          .means = carver.Take<float>(rows_ * columns_),
          .finished_parts = carver.Take<int>(1)};
}

}  // namespace kvfold::cpu
