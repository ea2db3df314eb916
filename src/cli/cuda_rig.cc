// Times replays of a CUDA graph that holds many calls.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "src/cli/rig.h"
#include "src/cli/rig_kernels.h"
#include "src/core/arithmetic.h"

namespace kvfold::cli {
namespace {

// A replay costs a few microseconds of its own, so it should last hundreds of times that.
constexpr double kShortestReplayMicroseconds = 1000;
constexpr double kLongestReplayMicroseconds = 4000;  // Unless one rotation takes more.
constexpr double kReplaysWanted = 10;
constexpr double kMostCallsPerReplay = 400;  // Unless one rotation takes more.
constexpr double kMostReplays = 10000;

absl::Status Check(cudaError_t error, std::string_view action) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or the next launch would report it again.
  return absl::InternalError(
      absl::StrCat("CUDA failed to ", action, ": ", cudaGetErrorString(error)));
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

absl::StatusOr<Owned<cudaEvent_t>> RecordEvent(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  KVFOLD_RETURN_IF_ERROR(Check(cudaEventCreate(&event), "create an event"));
  Owned<cudaEvent_t> owned(event, cudaEventDestroy);
  KVFOLD_RETURN_IF_ERROR(Check(cudaEventRecord(event, stream), "record an event"));
  return owned;
}

class CudaRig final : public Rig {
 public:
  CudaRig(Device device, const Context& context, Owned<cudaStream_t> stream, int l2_bytes)
      : Rig(device, context), stream_(std::move(stream)), l2_bytes_(l2_bytes) {}

  absl::StatusOr<int64_t> FreeBytes() const override {
    size_t free = 0;
    size_t total = 0;
    KVFOLD_RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total), "count free memory"));
    return static_cast<int64_t>(free);
  }

  int64_t LastLevelCacheBytes() const override { return l2_bytes_; }

  absl::Status Read(const std::byte* source, int64_t bytes) override {
    return Check(LaunchRead(source, bytes, stream_.get()), "launch the read kernel");
  }

  absl::Status Copy(std::byte* destination, const std::byte* source, int64_t bytes) override {
    return Check(LaunchCopy(destination, source, bytes, stream_.get()), "launch the copy kernel");
  }

  absl::Status Wait() override {
    return Check(cudaStreamSynchronize(stream_.get()), "run the kernels");
  }

 private:
  absl::Status FillNoise(uint16_t* elements, int64_t count, uint64_t first_index) override {
    return Check(LaunchNoise(elements, count, first_index, stream_.get()),
                 "launch the noise kernel");
  }

  absl::StatusOr<std::vector<double>> Sample(int copies, double seconds, Call call) override {
    // Plain calls first: they load the kernels, and bound a call's time from above.
    KVFOLD_ASSIGN_OR_RETURN(const std::vector<double> plain, TimeEach(1, [&] { return call(0); }));
    const double replay_microseconds = std::clamp(
        seconds * 1e6 / kReplaysWanted, kShortestReplayMicroseconds, kLongestReplayMicroseconds);
    const double wanted = std::clamp(replay_microseconds / plain[0], 1.0, kMostCallsPerReplay);
    const int calls = RoundUp(static_cast<int>(wanted), copies);

    KVFOLD_ASSIGN_OR_RETURN(const Owned<cudaGraphExec_t> graph, Capture(calls, copies, call));
    const auto replay = [&] {
      return Check(cudaGraphLaunch(graph.get(), stream_.get()), "replay");
    };
    KVFOLD_ASSIGN_OR_RETURN(std::vector<double> samples, TimeEach(kLeastSamples, replay));
    const double replays = std::min(seconds * 1e6 / samples.back(), kMostReplays);
    if (const int missing = static_cast<int>(replays) - kLeastSamples; missing > 0) {
      KVFOLD_ASSIGN_OR_RETURN(const std::vector<double> more, TimeEach(missing, replay));
      samples.append_range(more);
    }
    for (double& sample : samples) sample /= calls;
    return samples;
  }

  absl::StatusOr<Owned<cudaGraphExec_t>> Capture(int calls, int copies, Call call) {
    KVFOLD_RETURN_IF_ERROR(
        Check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal),
              "begin a capture"));
    absl::Status status;
    for (int i = 0; i < calls && status.ok(); ++i) status = call(i % copies);
    // The capture must end even after a failure, or the stream would stay unusable.
    cudaGraph_t graph = nullptr;
    status.Update(Check(cudaStreamEndCapture(stream_.get(), &graph), "capture a graph"));
    const Owned<cudaGraph_t> owned(graph, cudaGraphDestroy);
    KVFOLD_RETURN_IF_ERROR(status);

    cudaGraphExec_t executable = nullptr;
    KVFOLD_RETURN_IF_ERROR(Check(cudaGraphInstantiate(&executable, graph), "instantiate a graph"));
    return Owned<cudaGraphExec_t>(executable, cudaGraphExecDestroy);
  }

  // The microseconds of each of several runs. One more run goes first, untimed: it warms up, and
  // lets the host get ahead of the device.
  absl::StatusOr<std::vector<double>> TimeEach(int runs, absl::FunctionRef<absl::Status()> run) {
    std::vector<Owned<cudaEvent_t>> ends;
    for (int i = 0; i <= runs; ++i) {
      KVFOLD_RETURN_IF_ERROR(run());
      KVFOLD_ASSIGN_OR_RETURN(Owned<cudaEvent_t> end, RecordEvent(stream_.get()));
      ends.push_back(std::move(end));
    }
    KVFOLD_RETURN_IF_ERROR(Wait());
    std::vector<double> microseconds;
    for (int i = 0; i < runs; ++i) {
      float milliseconds = 0;
      KVFOLD_RETURN_IF_ERROR(Check(
          cudaEventElapsedTime(&milliseconds, ends[i].get(), ends[i + 1].get()), "read the time"));
      microseconds.push_back(milliseconds * 1e3);
    }
    return microseconds;
  }

  Owned<cudaStream_t> stream_;
  int l2_bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Rig>> MakeCudaRig(Device device, const Context& context) {
  KVFOLD_RETURN_IF_ERROR(Check(cudaSetDevice(device.index()), "select the device"));
  int l2_bytes = 0;
  KVFOLD_RETURN_IF_ERROR(
      Check(cudaDeviceGetAttribute(&l2_bytes, cudaDevAttrL2CacheSize, device.index()),
            "describe the device"));
  // A blocking stream, so that its work follows Buffer's zeroing and copies.
  cudaStream_t stream = nullptr;
  KVFOLD_RETURN_IF_ERROR(Check(cudaStreamCreate(&stream), "create a stream"));
  Context on_stream = context;
  on_stream.stream = stream;
  return std::make_unique<CudaRig>(device, on_stream,
                                   Owned<cudaStream_t>(stream, cudaStreamDestroy), l2_bytes);
}

}  // namespace kvfold::cli
