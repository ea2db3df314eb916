// A device, with what it takes to measure work on it.
#ifndef SRC_CLI_RIG_H_
#define SRC_CLI_RIG_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvfold/buffer.h"
#include "kvfold/context.h"
#include "kvfold/tensor.h"
#include "src/cli/report.h"
#include "src/cli/tensors.h"
#include "src/core/status_macros.h"

namespace kvfold::cli {

struct DeviceOptions {
  std::string device;  // "cpu", "cuda" or "cuda:N". Empty means the GPU if there is one.
  int threads = 0;
  bool portable = false;
};

class Rig {
 public:
  // Regions given to Read and Copy start at, and may be rounded up to, a multiple of this.
  static constexpr int64_t kAlignment = 256;

  // Runs or enqueues one call on the given copy of its data.
  using Call = absl::FunctionRef<absl::Status(int copy)>;

  static absl::StatusOr<std::unique_ptr<Rig>> Open(const DeviceOptions& options);
  virtual ~Rig() = default;

  Device device() const { return device_; }
  // Has the stream and the options, but no workspace or health.
  const Context& context() const { return context_; }
  void Introduce(Report& report) const;

  virtual absl::StatusOr<int64_t> FreeBytes() const = 0;
  virtual int64_t LastLevelCacheBytes() const = 0;

  // These run in order with the library's calls.
  virtual absl::Status Read(const std::byte* source, int64_t bytes) = 0;
  virtual absl::Status Copy(std::byte* destination, const std::byte* source, int64_t bytes) = 0;
  virtual absl::Status Wait() = 0;

  // The median microseconds of a call that rotates through that many copies. It samples for about
  // that many seconds, but never fewer than kLeastSamples times.
  absl::StatusOr<double> Time(int copies, double seconds, Call call);

  // Fails if that much cannot be allocated.
  absl::Status CheckFits(double bytes) const;
  // Random bf16, different each time.
  absl::StatusOr<Buffer> AllocateNoise(int64_t elements);

  template <typename T>
  absl::StatusOr<Buffer> Upload(const std::vector<T>& elements) const {
    KVFOLD_ASSIGN_OR_RETURN(Buffer buffer,
                            Buffer::Allocate(device_, std::ssize(elements) * sizeof(T)));
    KVFOLD_RETURN_IF_ERROR(buffer.CopyFromHost(BytesOf(elements)));
    return buffer;
  }

 protected:
  static constexpr int kLeastSamples = 5;

  Rig(Device device, const Context& context) : device_(device), context_(context) {}

  virtual absl::StatusOr<std::vector<double>> Sample(int copies, double seconds, Call call) = 0;
  virtual absl::Status FillNoise(uint16_t* elements, int64_t count, uint64_t first_index) = 0;

 private:
  Device device_;
  Context context_;
  std::string processor_;
  std::string why_not_gpu_;
  uint64_t noise_used_ = 0;
};

std::unique_ptr<Rig> MakeCpuRig(Context context);
absl::StatusOr<std::unique_ptr<Rig>> MakeCudaRig(Device device, const Context& context);

}  // namespace kvfold::cli

#endif  // SRC_CLI_RIG_H_
