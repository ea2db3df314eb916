#include "src/api/tensor_checks.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_join.h"
#include "kvfold/limits.h"
#include "src/core/status_macros.h"

namespace kvfold {
namespace {

// No address space is larger, and sums of a few such offsets cannot overflow.
constexpr int64_t kMaxSpan = int64_t{1} << 56;

std::string Describe(Device device) {
  return device.is_cuda() ? absl::StrCat("cuda:", device.index()) : "cpu";
}

std::string DescribeAxes(const std::array<int64_t, kMaxRank>& values, int rank) {
  return absl::StrCat("[", absl::StrJoin(values.begin(), values.begin() + rank, ", "), "]");
}

absl::Status CheckShape(std::string_view name, const ConstTensor& tensor,
                        std::initializer_list<Axis> axes) {
  if (tensor.rank != std::ssize(axes)) {
    const auto append_name = [](std::string* out, const Axis& axis) { out->append(axis.name); };
    return BadArgument(name, "has ", tensor.rank, " dimensions, but must be [",
                       absl::StrJoin(axes, ", ", append_name), "]");
  }
  for (int i = 0; i < tensor.rank; ++i) {
    const Axis& axis = axes.begin()[i];
    if (tensor.shape[i] >= axis.least && tensor.shape[i] <= axis.most) continue;
    return BadArgument(name, "has shape ", DescribeAxes(tensor.shape, tensor.rank), ", but ",
                       axis.name, " (dimension ", i, ") must be ",
                       axis.least == axis.most
                           ? absl::StrCat(axis.least)
                           : absl::StrCat("from ", axis.least, " to the limit of ", axis.most));
  }
  return absl::OkStatus();
}

bool IsEmpty(const ConstTensor& tensor) {
  return std::count(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, 0) > 0;
}

absl::Status BadStrides(std::string_view name, const ConstTensor& tensor, std::string_view cause) {
  return BadArgument(name, "has strides ", DescribeAxes(tensor.strides, tensor.rank), ", ", cause);
}

absl::Status CheckMemory(std::string_view name, const ConstTensor& tensor) {
  if (tensor.data == nullptr) return BadArgument(name, "has a null pointer");
  if ((reinterpret_cast<uintptr_t>(tensor.data) & (SizeOf(tensor.dtype) - 1)) != 0) {
    return BadArgument(name, "is not aligned to its ", SizeOf(tensor.dtype), "-byte elements");
  }
  for (int i = 0; i < tensor.rank; ++i) {
    if (tensor.shape[i] == 1) continue;
    if (tensor.strides[i] < 0) return BadStrides(name, tensor, "but none may be negative");
    int64_t span = 0;
    if (__builtin_mul_overflow(tensor.strides[i], tensor.shape[i], &span) || span > kMaxSpan) {
      return BadStrides(name, tensor, "which reach beyond any memory");
    }
    if (i == tensor.rank - 1 && tensor.strides[i] != 1) {
      return BadStrides(name, tensor, "but the last must be 1");
    }
  }
  return absl::OkStatus();
}

// Each axis must step over everything that the axes of smaller strides span.
bool Overlaps(const ConstTensor& tensor) {
  for (int outer = 0; outer < tensor.rank; ++outer) {
    if (tensor.shape[outer] == 1) continue;
    int64_t span = 1;
    for (int inner = 0; inner < tensor.rank; ++inner) {
      if (inner != outer && tensor.strides[inner] <= tensor.strides[outer]) {
        span += (tensor.shape[inner] - 1) * tensor.strides[inner];
      }
    }
    if (tensor.strides[outer] < span) return true;
  }
  return false;
}

}  // namespace

absl::Status CheckTensor(std::string_view name, const ConstTensor& tensor, Device device,
                         absl::Span<const DType> dtypes, std::initializer_list<Axis> axes) {
  if (tensor.device != device) {
    return BadArgument(name, "is on device ", Describe(tensor.device), ", but the call runs on ",
                       Describe(device));
  }
  if (!std::ranges::contains(dtypes, tensor.dtype)) {
    const auto append_name = [](std::string* out, DType dtype) { out->append(NameOf(dtype)); };
    return BadArgument(name, "has dtype ", NameOf(tensor.dtype), ", but must be ",
                       absl::StrJoin(dtypes, " or ", append_name));
  }
  KVFOLD_RETURN_IF_ERROR(CheckShape(name, tensor, axes));
  return IsEmpty(tensor) ? absl::OkStatus() : CheckMemory(name, tensor);
}

absl::Status CheckOutput(std::string_view name, const Tensor& tensor, Device device,
                         absl::Span<const DType> dtypes, std::initializer_list<Axis> axes) {
  KVFOLD_RETURN_IF_ERROR(CheckTensor(name, tensor, device, dtypes, axes));
  if (!IsEmpty(tensor) && Overlaps(tensor)) {
    return BadStrides(name, tensor, "so its elements overlap");
  }
  return absl::OkStatus();
}

absl::Status CheckHeadDim(int64_t head_dim) {
  if (head_dim >= kMinHeadDim && head_dim <= kMaxHeadDim) return absl::OkStatus();
  return BadArgument("head_dim", "is ", head_dim, ", but must be from ", kMinHeadDim,
                     " to the limit of ", kMaxHeadDim);
}

absl::Status CheckQueryHeads(int64_t query_heads, int64_t kv_heads) {
  if (query_heads % kv_heads == 0) return absl::OkStatus();
  return BadArgument("queries", "has ", query_heads, " heads, which is no multiple of the ",
                     kv_heads, " KV heads");
}

absl::Status CheckLogitScale(std::optional<float> scale) {
  if (!scale.has_value() || std::isfinite(*scale)) return absl::OkStatus();
  return BadArgument("scale", "is ", *scale, ", but must be finite");
}

}  // namespace kvfold
