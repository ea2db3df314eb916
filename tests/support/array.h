// A strided tensor on the device under test, with a copy on the host.
#ifndef TESTS_SUPPORT_ARRAY_H_
#define TESTS_SUPPORT_ARRAY_H_

#include <array>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "kvfold/buffer.h"
#include "kvfold/tensor.h"

namespace kvfold::test {

inline constexpr std::array kFloatTypes = {DType::kF16, DType::kBf16, DType::kF32};

// What every byte holds until it is written. It is a NaN in each float type that has one, and -1.
inline constexpr uint8_t kPoison = 0xFF;

bool IsPoison(std::span<const uint8_t> bytes);
// Whether every element is a NaN other than poison.
bool IsWrittenNan(std::span<const float> row);

// How an array differs from a dense one, in elements.
struct Spacing {
  int offset = 0;     // Before the first element.
  int row_gap = 0;    // After each row.
  int outer_gap = 0;  // After each step of every other axis.
  // The axes before the last, outermost in memory first.
  std::array<int, kMaxRank - 1> order = {0, 1, 2};
};

// Leaves rows of every element size with no alignment but their element's.
inline constexpr Spacing kUnaligned = {.offset = 1, .row_gap = 3, .outer_gap = 1};

// Its buffer ends with its last element, so that sanitizers see an overrun. A row is a run along
// the last axis, and rows are numbered as in a dense array.
class Array {
 public:
  Array(DType dtype, const std::vector<int64_t>& shape, const Spacing& spacing = {});
  static Array OfFloats(const std::vector<float>& values);
  static Array OfInts(const std::vector<int64_t>& values, DType dtype = DType::kI32);

  const Tensor& tensor() const { return tensor_; }
  int64_t rows() const { return rows_; }

  // These use the host's copy alone.
  std::span<uint8_t> bytes() { return host_; }
  std::span<uint8_t> Row(int64_t row);
  std::span<const uint8_t> Row(int64_t row) const;
  std::vector<float> Floats(int64_t row) const;
  void SetFloats(int64_t row, std::span<const float> values);
  bool GapsArePoison() const;

  void Upload();
  void Download();

  // These change both copies.
  void Fill(uint8_t byte);
  void WriteFloats(const std::vector<float>& values);
  void WriteInts(const std::vector<int64_t>& values);

 private:
  int64_t row_size() const { return tensor_.shape[tensor_.rank - 1]; }
  int64_t ByteOffset(int64_t row) const;

  Tensor tensor_;
  int64_t rows_ = 1;
  std::vector<uint8_t> host_;
  Buffer buffer_;
};

template <typename Void>
Void* Advance(Void* data, int64_t bytes) {
  return static_cast<std::conditional_t<std::is_const_v<Void>, const char, char>*>(data) + bytes;
}

// `size` steps of one axis, from `begin`.
template <typename Void>
BasicTensor<Void> Slice(BasicTensor<Void> tensor, int axis, int64_t begin, int64_t size) {
  tensor.data = Advance(tensor.data, begin * tensor.strides[axis] * SizeOf(tensor.dtype));
  tensor.shape[axis] = size;
  return tensor;
}

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_ARRAY_H_
