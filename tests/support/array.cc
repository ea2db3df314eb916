#include "tests/support/array.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "src/core/rows.h"
#include "src/format/floats.h"
#include "tests/support/harness.h"

namespace kvfold::test {
namespace {

Tensor Arrange(DType dtype, const std::vector<int64_t>& shape, const Spacing& spacing) {
  Tensor tensor = {.dtype = dtype, .device = TestDevice(), .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  tensor.strides[tensor.rank - 1] = 1;
  int64_t stride = shape.back() + spacing.row_gap;
  for (int place = tensor.rank - 2; place >= 0; --place) {
    const int axis = spacing.order[place];
    tensor.strides[axis] = stride;
    stride = stride * shape[axis] + spacing.outer_gap;
  }
  return tensor;
}

// From the first element to the end of the last.
int64_t Extent(const Tensor& tensor) {
  int64_t extent = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return 0;
    extent += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return extent;
}

int64_t CountWritten(std::span<const uint8_t> bytes) {
  return std::ssize(bytes) - std::ranges::count(bytes, kPoison);
}

}  // namespace

bool IsPoison(std::span<const uint8_t> bytes) { return CountWritten(bytes) == 0; }

bool IsWrittenNan(std::span<const float> row) {
  return std::ranges::all_of(
      row, [](float x) { return std::isnan(x) && BitCast<uint32_t>(x) >> 16 != 0xFFFF; });
}

Array::Array(DType dtype, const std::vector<int64_t>& shape, const Spacing& spacing)
    : tensor_(Arrange(dtype, shape, spacing)),
      host_((spacing.offset + Extent(tensor_)) * SizeOf(dtype), kPoison),
      buffer_(Buffer::Allocate(TestDevice(), std::ssize(host_)).value()) {
  tensor_.data = buffer_.data() + spacing.offset * SizeOf(dtype);
  for (int axis = 0; axis + 1 < tensor_.rank; ++axis) rows_ *= shape[axis];
  if (row_size() == 0) rows_ = 0;
  Upload();
}

Array Array::OfFloats(const std::vector<float>& values) {
  Array array(DType::kF32, {std::ssize(values)});
  array.WriteFloats(values);
  return array;
}

Array Array::OfInts(const std::vector<int64_t>& values, DType dtype) {
  Array array(dtype, {std::ssize(values)});
  array.WriteInts(values);
  return array;
}

int64_t Array::ByteOffset(int64_t row) const {
  int64_t offset = static_cast<std::byte*>(tensor_.data) - buffer_.data();
  for (int axis = tensor_.rank - 2; axis >= 0; --axis) {
    offset += row % tensor_.shape[axis] * tensor_.strides[axis] * SizeOf(tensor_.dtype);
    row /= tensor_.shape[axis];
  }
  return offset;
}

std::span<uint8_t> Array::Row(int64_t row) {
  return std::span(host_).subspan(ByteOffset(row), row_size() * SizeOf(tensor_.dtype));
}

std::span<const uint8_t> Array::Row(int64_t row) const {
  return const_cast<Array*>(this)->Row(row);
}

std::vector<float> Array::Floats(int64_t row) const {
  const std::byte* source = std::as_bytes(Row(row)).data();
  std::vector<float> values(row_size());
  for (int64_t i = 0; i < row_size(); ++i) values[i] = ReadFloat(source, tensor_.dtype, i);
  return values;
}

void Array::SetFloats(int64_t row, std::span<const float> values) {
  std::byte* target = std::as_writable_bytes(Row(row)).data();
  for (int64_t i = 0; i < row_size(); ++i) WriteFloat(target, tensor_.dtype, i, values[i]);
}

bool Array::GapsArePoison() const {
  int64_t written_in_rows = 0;
  for (int64_t row = 0; row < rows_; ++row) written_in_rows += CountWritten(Row(row));
  return written_in_rows == CountWritten(host_);
}

void Array::Upload() {
  RequireOk(buffer_.CopyFromHost({reinterpret_cast<const std::byte*>(host_.data()), host_.size()}));
}

void Array::Download() {
  RequireOk(buffer_.CopyToHost({reinterpret_cast<std::byte*>(host_.data()), host_.size()}));
}

void Array::Fill(uint8_t byte) {
  std::ranges::fill(host_, byte);
  Upload();
}

void Array::WriteFloats(const std::vector<float>& values) {
  for (int64_t row = 0; row < rows_; ++row) {
    SetFloats(row, std::span(values).subspan(row * row_size(), row_size()));
  }
  Upload();
}

void Array::WriteInts(const std::vector<int64_t>& values) {
  const int size = SizeOf(tensor_.dtype);
  for (int64_t row = 0; row < rows_; ++row) {
    uint8_t* target = Row(row).data();
    for (int64_t i = 0; i < row_size(); ++i) {
      // Little-endian, so a narrower integer is the first bytes.
      std::memcpy(target + i * size, &values.at(row * row_size() + i), size);
    }
  }
  Upload();
}

}  // namespace kvfold::test
