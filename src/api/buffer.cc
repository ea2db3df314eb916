#include "kvfold/buffer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <string>

#include "absl/strings/str_cat.h"
#include "src/api/tensor_checks.h"
#include "src/core/status_macros.h"
#include "src/cpu/backend.h"
#include "src/cuda/backend.h"

namespace kvfold {
namespace {

constexpr std::align_val_t kAlignment{256};

absl::StatusOr<std::byte*> AllocateZeroed(Device device, int64_t bytes) {
  if (device.is_cuda()) return cuda::AllocateZeroed(device.index(), bytes);
  auto* memory = static_cast<std::byte*>(::operator new(bytes, kAlignment, std::nothrow));
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat("out of memory for ", bytes, " bytes"));
  }
  std::fill_n(memory, bytes, std::byte{0});
  return memory;
}

absl::Status CheckRange(int64_t offset, size_t bytes, int64_t size) {
  if (offset >= 0 && offset <= size && bytes <= static_cast<size_t>(size - offset)) {
    return absl::OkStatus();
  }
  return BadArgument("offset", bytes, " bytes from ", offset, " do not fit a buffer of ", size);
}

}  // namespace

absl::StatusOr<std::string> DeviceName(Device device) {
  if (device.is_cuda()) return cuda::DeviceName(device.index());
  return cpu::ProcessorName();
}

absl::StatusOr<Buffer> Buffer::Allocate(Device device, int64_t bytes) {
  if (bytes < 0) return BadArgument("bytes", "is ", bytes, ", but must not be negative");
  KVFOLD_ASSIGN_OR_RETURN(std::byte* const memory, AllocateZeroed(device, bytes));
  return Buffer({memory, Free{device}}, bytes);
}

absl::Status Buffer::CopyFromHost(absl::Span<const std::byte> source, int64_t offset) {
  KVFOLD_RETURN_IF_ERROR(CheckRange(offset, source.size(), size_));
  return Copy(data() + offset, source.data(), source.size());
}

absl::Status Buffer::CopyToHost(absl::Span<std::byte> destination, int64_t offset) const {
  KVFOLD_RETURN_IF_ERROR(CheckRange(offset, destination.size(), size_));
  return Copy(destination.data(), data() + offset, destination.size());
}

absl::Status Buffer::Copy(void* destination, const void* source, size_t bytes) const {
  if (bytes == 0) return absl::OkStatus();
  if (device().is_cuda()) return cuda::Copy(device().index(), destination, source, bytes);
  std::memcpy(destination, source, bytes);
  return absl::OkStatus();
}

void Buffer::Free::operator()(std::byte* memory) const {
  if (device.is_cuda()) {
    cuda::Free(memory);
  } else {
    ::operator delete(memory, kAlignment);
  }
}

}  // namespace kvfold
