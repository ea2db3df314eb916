// Memory for programs that have no allocator of their own.
#ifndef KVFOLD_BUFFER_H_
#define KVFOLD_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvfold/tensor.h"

namespace kvfold {

// The processor's model name, or why kvfold cannot use the device (no driver, no GPU, too old).
absl::StatusOr<std::string> DeviceName(Device device);

// Zeroed bytes on a device, aligned to 256. Its copies wait for all work on the device.
class Buffer {
 public:
  static absl::StatusOr<Buffer> Allocate(Device device, int64_t bytes);

  absl::Status CopyFromHost(absl::Span<const std::byte> source, int64_t offset = 0);
  absl::Status CopyToHost(absl::Span<std::byte> destination, int64_t offset = 0) const;

  std::byte* data() const { return memory_.get(); }
  int64_t size() const { return size_; }
  Device device() const { return memory_.get_deleter().device; }
  Tensor As(DType dtype, std::initializer_list<int64_t> shape) const {
    return Tensor::Dense(data(), dtype, device(), shape);
  }

 private:
  struct Free {
    Device device;
    void operator()(std::byte* memory) const;
  };

  Buffer(std::unique_ptr<std::byte, Free> memory, int64_t size)
      : memory_(std::move(memory)), size_(size) {}

  absl::Status Copy(void* destination, const void* source, size_t bytes) const;

  std::unique_ptr<std::byte, Free> memory_;
  int64_t size_;
};

}  // namespace kvfold

#endif  // KVFOLD_BUFFER_H_
