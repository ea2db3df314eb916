// The command's own GPU code. The Python tests cover the rest, on the CPU.
#include <cstdint>
#include <memory>
#include <vector>

#include "gtest/gtest.h"
#include "src/cli/activations.h"
#include "src/cli/exact_attention.h"
#include "src/cli/rig.h"
#include "src/cli/sample/sample.h"
#include "src/cli/tensors.h"
#include "src/cli/trial.h"

namespace kvfold::cli {
namespace {

std::unique_ptr<Rig> Open(const char* device) { return Rig::Open({.device = device}).value(); }

TEST(CudaRig, MakesAndCopiesTheSameNoiseAsTheCpu) {
  constexpr int64_t kElements = 100'008;
  const std::unique_ptr<Rig> gpu = Open("cuda");
  const Buffer noise = gpu->AllocateNoise(kElements).value();
  const Buffer copy = Buffer::Allocate(gpu->device(), noise.size()).value();
  ASSERT_EQ(gpu->Copy(copy.data(), noise.data(), noise.size()), absl::OkStatus());
  EXPECT_EQ(Download<uint16_t>(copy).value(),
            Download<uint16_t>(Open("cpu")->AllocateNoise(kElements).value()).value());
}

TEST(CudaRig, SurvivesACallThatFailsDuringCapture) {
  const std::unique_ptr<Rig> gpu = Open("cuda");
  const Buffer noise = gpu->AllocateNoise(1024).value();
  const auto read = [&](int /*copy*/) { return gpu->Read(noise.data(), noise.size()); };
  const auto fail = [&](int copy) { return copy == 0 ? read(copy) : absl::AbortedError("copy 1"); };
  EXPECT_EQ(gpu->Time(2, 0, fail).status(), absl::AbortedError("copy 1"));
  EXPECT_GT(gpu->Time(2, 0, read).value(), 0);
}

TEST(Eval, GivesTheSameErrorOnBothDevices) {
  constexpr int kQueries = 8;
  const io::Safetensors file = io::Safetensors::Parse(BuiltInSample()).value();
  const Activations layer = FindActivations(file, {}).value();
  const ExactAttention exact = ExactAttention::Compute(layer, kQueries).value();
  std::vector<double> errors;
  for (const char* device : {"cpu", "cuda"}) {
    const std::unique_ptr<Rig> rig = Open(device);
    Trial trial(*rig, layer, kQueries);
    ASSERT_EQ(trial.Upload(), absl::OkStatus());
    const TrialResult result = trial.Run(Format::Parse("turboquant_4bit_nc").value()).value();
    errors.push_back(exact.Compare(result.output).overall);
  }
  EXPECT_NEAR(errors[0], errors[1], 3e-3);  // The bound on a kernel's own error.
}

}  // namespace
}  // namespace kvfold::cli
