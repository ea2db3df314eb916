#include "python/binding/arguments.h"

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>

#include "absl/strings/str_cat.h"

namespace kvfold::python {
namespace {

namespace ffi = tvm::ffi;

template <typename... Parts>
[[noreturn]] void Throw(const char* kind, const Parts&... message) {
  throw ffi::Error(kind, absl::StrCat(message...), /*backtrace=*/"");
}

DType ToDType(std::string_view name, DLDataType dtype) {
  constexpr auto kTypes = std::to_array<std::pair<DLDataType, DType>>({
      {{kDLFloat, 16, 1}, DType::kF16},
      {{kDLBfloat, 16, 1}, DType::kBf16},
      {{kDLFloat, 32, 1}, DType::kF32},
      {{kDLInt, 32, 1}, DType::kI32},
      {{kDLInt, 64, 1}, DType::kI64},
      {{kDLUInt, 8, 1}, DType::kU8},
  });
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == dtype) return ours;
  }
  // tvm-ffi cannot name every dtype.
  const std::string found =
      dtype.code <= kDLFloat ? ffi::DLDataTypeToString(dtype) : "another dtype";
  Throw("TypeError", name, ": has ", found,
        "; kvfold takes float16, bfloat16 or float32 numbers, int32 indices and uint8 pages");
}

Device ToDevice(std::string_view name, DLDevice device) {
  if (device.device_type == kDLCUDA) return Device::Cuda(device.device_id);
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::Cpu();
  Throw("ValueError", name, ": is neither on the CPU nor on a CUDA device");
}

}  // namespace

void Raise(const absl::Status& status, Renames renames) {
  if (status.ok()) return;
  if (!absl::IsInvalidArgument(status)) Throw("RuntimeError", status.message());
  const std::string_view message = status.message();
  const std::string_view name = message.substr(0, message.find(':'));
  for (const auto& [ours, theirs] : renames) {
    if (ours == name) Throw("ValueError", theirs, message.substr(name.size()));
  }
  Throw("ValueError", message);
}

template <typename T>
T Arguments::Take(std::string_view name, std::string_view expected) {
  if (rest_.empty()) Throw("TypeError", name, ": is missing");
  const ffi::AnyView value = rest_.front();
  rest_.remove_prefix(1);
  if (std::optional<T> taken = value.try_cast<T>()) return *std::move(taken);
  Throw("TypeError", name, ": must be ", expected);
}

bool Arguments::TakeNones(size_t count) {
  const auto is_none = [](const ffi::AnyView& value) { return value == nullptr; };
  if (rest_.size() < count || !std::ranges::all_of(rest_.first(count), is_none)) return false;
  rest_.remove_prefix(count);
  return true;
}

Tensor Arguments::Array(std::string_view name) {
  const DLTensor& array = *Take<DLTensor*>(name, "a NumPy array or a torch tensor");
  Tensor tensor = {.data = static_cast<std::byte*>(array.data) + array.byte_offset,
                   .dtype = ToDType(name, array.dtype),
                   .device = ToDevice(name, array.device),
                   .rank = array.ndim};
  int64_t dense_stride = 1;
  for (int axis = std::min(tensor.rank, kMaxRank) - 1; axis >= 0; --axis) {
    tensor.shape[axis] = array.shape[axis];
    tensor.strides[axis] = array.strides == nullptr ? dense_stride : array.strides[axis];
    dense_stride *= array.shape[axis];
  }
  return tensor;
}

std::optional<Tensor> Arguments::OptionalArray(std::string_view name) {
  return TakeNones(1) ? std::nullopt : std::optional(Array(name));
}

Format Arguments::FormatName() {
  const auto name = Take<ffi::String>("format", "a name such as 'turboquant_k8v4'");
  return ValueOrRaise(Format::Parse({name.data(), name.size()}));
}

bool Arguments::Flag(std::string_view name) { return Take<bool>(name, "True or False"); }

int Arguments::Integer(std::string_view name, int64_t least, int64_t most) {
  const auto value = Take<int64_t>(name, "an integer");
  if (value < least || value > most) {
    Throw("ValueError", name, ": is ", value, ", but must be from ", least, " to ", most);
  }
  return static_cast<int>(value);
}

std::optional<int> Arguments::OptionalInteger(std::string_view name) {
  return TakeNones(1) ? std::nullopt : std::optional(Integer(name));
}

std::optional<float> Arguments::OptionalNumber(std::string_view name) {
  if (TakeNones(1)) return std::nullopt;
  return static_cast<float>(Take<double>(name, "a number"));
}

}  // namespace kvfold::python
