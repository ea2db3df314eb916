// Decodes slots to f32, in the basis that they were stored from. A warp takes one token and head.
#include <cstdint>

#include "kvfold/limits.h"
#include "src/cuda/codecs/rotation.cuh"
#include "src/cuda/device/async.cuh"
#include "src/cuda/device/balance.cuh"
#include "src/cuda/store/params.h"
#include "src/cuda/store/slot.cuh"
#include "src/format/elements.h"

namespace kvfold::cuda {
namespace {

constexpr int kSpans = kMaxHeadDim / kSpanDim;

KVFOLD_DEVICE void RotateOut(float (&x)[kSpans][4], const Layout& layout) {
#pragma unroll
  for (int span = 0; span < kSpans; ++span)
    Rotate(x[span], layout.family, min(layout.block_dim / 4, kLanes), Direction::kOutOfCodec);
#pragma unroll
  for (int step = 1; step < kSpans; step *= 2) {
    if (layout.block_dim <= step * kSpanDim) break;
#pragma unroll
    for (int i = 0; i < 4 * kSpans; ++i) {
      if ((i / 4 & step) == 0) Butterfly(x[i / 4][i % 4], x[i / 4 + step][i % 4]);
    }
  }
}

KVFOLD_DEVICE void Decode(const Layout& layout, const uint8_t* vector, float scale,
                          float (&x)[kSpans][4]) {
  // A lane's four elements of a span lie in one block.
  const auto block_of = [&](int span) {
    return min(DimInSpan(span, 0), layout.coded_dim - 1) / layout.block_dim;
  };
  float squares = 0;
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    const int block = block_of(span);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int dim = DimInSpan(span, i);
      x[span][i] = dim < layout.coded_dim ? LevelAt(layout, vector + block * layout.block_bytes,
                                                    dim - block * layout.block_dim)
                                          : 0;
      squares += x[span][i] * x[span][i];
    }
  }
  squares = Sum(squares, 1, kLanes);
  if (IsRotated(layout.family)) {
    RotateOut(x, layout);
    scale = rsqrtf(static_cast<float>(layout.block_dim));
  }
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    if (span * kSpanDim >= layout.coded_dim) break;
    const BlockScale block = ScaleOf(layout, vector + block_of(span) * layout.block_bytes, squares);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[span][i] = layout.family == Family::kMinmax ? fmaf(x[span][i], block.gain, block.bias)
                                                    : x[span][i] * block.gain * scale;
    }
  }
}

// Values only check the balance. Gives whether it is valid.
KVFOLD_DEVICE bool UndoBalance(const Cache& cache, int head, bool is_key, float (&x)[kSpans][4]) {
  bool valid = true;
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    valid &= MapWithBalance(
        cache.BalanceOf(head), DimInSpan(span, 0), cache.head_dim, /*usual=*/false, x[span],
        [&](float element, float offset, float gain) {
          return is_key && isfinite(element) ? Saturate(element / gain + offset, kF32Max) : element;
        });
  }
  return !Any(!valid);
}

__global__ __launch_bounds__(kLoadWarps* kLanes) void LoadKernel(
    const __grid_constant__ LoadParams params) {
  const LoadCall& call = params.call;
  const Cache& cache = call.cache;
  const int vector = static_cast<int>(blockIdx.x) * kLoadWarps + Warp();
  const int token = vector / cache.kv_heads;
  const int head = vector % cache.kv_heads;
  AwaitPreviousKernel();
  if (token >= call.slots.count) return;
  const int64_t slot = call.slots[token];
  uint32_t faults = SlotFaults(cache, slot, head);

  const Side& side = blockIdx.y == 0 ? cache.key : cache.value;
  float x[kSpans][4] = {};
  if (slot >= 0 && faults == 0) {
    Decode(side.layout, side.Vector(slot / cache.page_size, head, slot % cache.page_size),
           side.Scale(head), x);
  }
  if (slot >= 0 && cache.balance.IsPresent() && !UndoBalance(cache, head, blockIdx.y == 0, x)) {
    faults |= Health::kBadScale;
  }
  if (Lane() == 0) ReportFaults(params.health, faults);
  std::byte* row = (blockIdx.y == 0 ? call.keys : call.values).Row(token, head);
#pragma unroll
  for (int i = 0; i < 4 * kSpans; ++i) {
    const int dim = DimInSpan(i / 4, i % 4);
    if (dim < cache.head_dim)
      WriteFloat(row, DType::kF32, dim, faults == 0 ? x[i / 4][i % 4] : NAN);
  }
}

}  // namespace

Kernel<LoadParams> GetLoadKernel() { return KernelOf<LoadParams, LoadKernel>(); }

}  // namespace kvfold::cuda
