// The arithmetic that defines the codecs with a scale, shared by host and device.
#ifndef SRC_FORMAT_QUANTIZE_H_
#define SRC_FORMAT_QUANTIZE_H_

#include <cmath>
#include <cstdint>

#include "src/format/codec_table.h"
#include "src/format/floats.h"
#include "src/format/host_device.h"

namespace kvfold {

// Elements are saturated at this magnitude first, so that the f16 scale stays finite. The rotated
// families instead saturate their scale; their limit only keeps the sum of squares finite.
constexpr float ElementLimit(Family family, int bits) {
  if (family == Family::kMinmax) return kF16Max;
  if (family == Family::kBlockInt) return kF16Max * (bits == 8 ? 127.0F : 8.0F);
  return IsRotated(family) ? 0x1p56F : FloatMax(family);
}

// The division that Triton emits. On a GPU it is approximate, and byte parity needs the same one.
KVFOLD_HOST_DEVICE float TritonDivide(float a, float b) {
#ifdef __CUDA_ARCH__
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
#else
  return a / b;
#endif
}

// oracle[minmax-write3]: triton_turboquant_store.py:45-95
// oracle[minmax-write4]: triton_turboquant_store.py:98-136
KVFOLD_HOST_DEVICE float MinmaxStep(float minimum, float maximum, int bits) {
  const float step = TritonDivide(maximum - minimum, static_cast<float>((1 << bits) - 1));
  return step < 1e-8F ? 1e-8F : step;
}

// The code is this, truncated and limited to the code range.
KVFOLD_HOST_DEVICE float MinmaxPosition(float x, float minimum, float step) {
  return TritonDivide(x - minimum, step) + 0.5F;
}

// `peak` is the block's first element of the largest magnitude.
// oracle[q8-0-write]: ggml-quants.c:276-299
// oracle[q4-0-write]: ggml-quants.c:113-148
KVFOLD_HOST_DEVICE float BlockIntStep(float peak, int bits) {
  return bits == 8 ? fabsf(peak) / 127.0F : peak / -8.0F;
}

// Zero where the inverse would overflow: such a step is stored as zero anyway.
KVFOLD_HOST_DEVICE float BlockIntInverse(float step) {
  return fabsf(step) > 0x1p-128F ? 1.0F / step : 0.0F;
}

// `steps` is the element times the inverse step, rounded to f32.
KVFOLD_HOST_DEVICE uint32_t BlockIntCode(float steps, int bits) {
  if (bits == 8) return static_cast<uint32_t>(static_cast<int>(roundf(steps))) & 0xFFU;
  return static_cast<uint32_t>(fminf(steps + 8.5F, 15.0F));
}

// What makes a block of this norm a unit vector.
// oracle[mse-normalize]: triton_turboquant_store.py:414-417
KVFOLD_HOST_DEVICE float UnitGain(Family family, float norm) {
  if (family == Family::kMse) return 1.0F / (norm + 1e-8F);
  return norm > 1e-10F ? 1.0F / norm : 0.0F;
}

// The turbo rotation is: flip the input's signs, apply the Hadamard transform, flip the output's.
enum class Flip : uint8_t { kInput, kOutput };

// Bit j is set if element 32 * word + j of a block changes sign.
// oracle[turbo-signs]: ggml-turbo-quant.c:204-209
constexpr uint32_t TurboSigns(Flip flip, int word) {
  const uint64_t low = flip == Flip::kInput ? 0x42f85949e46a0359 : 0x3f628fdc16acee90;
  const uint64_t high = flip == Flip::kInput ? 0x49f250a9a4c63bbb : 0xbea56562b7a5357a;
  return static_cast<uint32_t>((word < 2 ? low : high) >> (word % 2 * 32));
}

}  // namespace kvfold

#endif  // SRC_FORMAT_QUANTIZE_H_
