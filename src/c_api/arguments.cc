#include "src/c_api/arguments.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <string_view>

#include "src/api/tensor_checks.h"

namespace kvfold::c_api {
namespace {

// Far beyond any release's structs, so that a struct_size that was never set is not believed.
constexpr size_t kMaxStructSize = 4096;

size_t StructSize(const void* given) { return *static_cast<const size_t*>(given); }

absl::StatusOr<DType> ToDType(std::string_view name, kvfold_dtype dtype) {
  constexpr std::array kTypes = {DType::kF16, DType::kBf16, DType::kF32,
                                 DType::kI32, DType::kI64,  DType::kU8};
  if (dtype >= KVFOLD_F16 && dtype <= KVFOLD_U8) return kTypes[dtype - KVFOLD_F16];
  return BadArgument(name, "has dtype ", dtype, ", which is no kvfold_dtype");
}

bool IsLeftOut(const kvfold_tensor& tensor) {
  return tensor.data == nullptr && tensor.dtype == 0 && tensor.rank == 0;
}

}  // namespace

absl::Status CheckNotNull(std::string_view name, const void* pointer) {
  return pointer == nullptr ? BadArgument(name, "is a null pointer") : absl::OkStatus();
}

absl::StatusOr<Format> ToFormat(const char* format) {
  KVFOLD_RETURN_IF_ERROR(CheckNotNull("format", format));
  return Format::Parse(format);
}

absl::StatusOr<Device> ToDevice(std::string_view name, kvfold_device device) {
  if (device == KVFOLD_CPU) return Device::Cpu();
  if (device >= 0) return Device::Cuda(device);
  return BadArgument(name, "names device ", device, ", which is neither KVFOLD_CPU nor a GPU");
}

absl::StatusOr<Tensor> ToTensor(std::string_view name, const kvfold_tensor* tensor) {
  if (tensor == nullptr || IsLeftOut(*tensor)) return BadArgument(name, "is missing");
  if (tensor->rank < 1 || tensor->rank > kMaxRank) {
    return BadArgument(name, "has rank ", tensor->rank, ", but must have from 1 to ", kMaxRank);
  }
  Tensor result = {.data = tensor->data, .rank = static_cast<int>(tensor->rank)};
  KVFOLD_ASSIGN_OR_RETURN(result.dtype, ToDType(name, tensor->dtype));
  KVFOLD_ASSIGN_OR_RETURN(result.device, ToDevice(name, tensor->device));
  std::copy_n(tensor->shape, result.rank, result.shape.begin());
  std::copy_n(tensor->strides, result.rank, result.strides.begin());
  return result;
}

absl::StatusOr<std::optional<Tensor>> ToOptional(std::string_view name,
                                                 const kvfold_tensor& tensor) {
  if (IsLeftOut(tensor)) return std::nullopt;
  KVFOLD_ASSIGN_OR_RETURN(const Tensor given, ToTensor(name, &tensor));
  return given;
}

absl::StatusOr<std::optional<KeyBalance>> ToBalance(const kvfold_tensor& offset,
                                                    const kvfold_tensor& gain) {
  if (IsLeftOut(offset) && IsLeftOut(gain)) return std::nullopt;
  KeyBalance balance;
  KVFOLD_ASSIGN_OR_RETURN(balance.offset, ToTensor("key_offset", &offset));
  KVFOLD_ASSIGN_OR_RETURN(balance.gain, ToTensor("key_gain", &gain));
  return balance;
}

absl::StatusOr<Context> ToContext(const kvfold_context* context) {
  if (context == nullptr) return Context{};
  KVFOLD_RETURN_IF_ERROR(CheckInputStruct("context", context));
  Context result = {.stream = context->stream, .threads = context->threads};
  result.portable |= context->portable != 0;
  KVFOLD_ASSIGN_OR_RETURN(result.workspace, ToOptional("workspace", context->workspace));
  KVFOLD_ASSIGN_OR_RETURN(result.health, ToOptional("health", context->health));
  return result;
}

absl::Status CheckStructSize(std::string_view name, const void* given, size_t known_size) {
  KVFOLD_RETURN_IF_ERROR(CheckNotNull(name, given));
  const size_t size = StructSize(given);
  if (size >= known_size && size <= kMaxStructSize) return absl::OkStatus();
  return BadArgument(name, "has struct_size ", size, "; set it to the struct's sizeof");
}

absl::Status CheckInputStruct(std::string_view name, const void* given, size_t known_size) {
  KVFOLD_RETURN_IF_ERROR(CheckStructSize(name, given, known_size));
  const std::string_view bytes(static_cast<const char*>(given), StructSize(given));
  if (bytes.find_first_not_of('\0', known_size) == std::string_view::npos) return absl::OkStatus();
  return BadArgument(name, "sets a field that kvfold " KVFOLD_VERSION " does not have");
}

}  // namespace kvfold::c_api
