// Stores three tokens in a 4-bit cache and attends to them, on the CPU. On a GPU the calls are the
// same, with tensors on Device::Cuda().
#include <array>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <vector>

#include "kvfold/attend.h"
#include "kvfold/buffer.h"
#include "kvfold/store.h"

int main() {
  using kvfold::Buffer, kvfold::ConstTensor, kvfold::DType, kvfold::Tensor;
  constexpr kvfold::Device kCpu = kvfold::Device::Cpu();
  constexpr int kPages = 4, kPageSize = 16, kDim = 128, kTokens = 3;

  const kvfold::Format format = kvfold::Format::Parse("turboquant_4bit_nc").value();
  const int slot_bytes = format.SlotBytes(kDim);
  const Buffer pages = Buffer::Allocate(kCpu, kPages * kPageSize * slot_bytes).value();
  const kvfold::CacheView cache =
      kvfold::CacheView::Wrap(format, pages.As(DType::kU8, {kPages, 1, kPageSize, slot_bytes}),
                              kDim)
          .value();

  // Token i has the key 20 along axis i, and the value i + 1 everywhere. They go into page 2.
  std::vector<float> keys(kTokens * kDim), values(kTokens * kDim);
  for (int token = 0; token < kTokens; ++token) {
    keys[token * kDim + token] = 20;
    for (int i = 0; i < kDim; ++i) values[token * kDim + i] = static_cast<float>(token + 1);
  }
  const std::array<int32_t, kTokens> slots = {32, 33, 34};
  absl::Status status =
      kvfold::Store(cache, ConstTensor::Dense(keys.data(), DType::kF32, kCpu, {kTokens, 1, kDim}),
                    ConstTensor::Dense(values.data(), DType::kF32, kCpu, {kTokens, 1, kDim}),
                    ConstTensor::Dense(slots.data(), DType::kI32, kCpu, {kTokens}));

  // The query is the second key, so attention should find the second value.
  const int32_t page = 2, length = kTokens;
  std::vector<float> out(kDim);
  const kvfold::AttendArgs args = {
      .queries = ConstTensor::Dense(&keys[kDim], DType::kF32, kCpu, {1, 1, kDim}),
      .page_table = ConstTensor::Dense(&page, DType::kI32, kCpu, {1, 1}),
      .seq_lens = ConstTensor::Dense(&length, DType::kI32, kCpu, {1}),
      .out = Tensor::Dense(out.data(), DType::kF32, kCpu, {1, 1, kDim})};
  const kvfold::AttendPlan plan = kvfold::PlanAttend(cache, args).value();
  const Buffer workspace = Buffer::Allocate(kCpu, plan.workspace_bytes).value();
  status.Update(
      kvfold::Attend(cache, args, {.workspace = workspace.As(DType::kU8, {workspace.size()})}));

  std::cout << status << ": " << out[0] << ", by " << plan.kernel << "\n";
  return status.ok() && std::fabs(out[0] - 2) < 1e-3F ? 0 : 1;
}
