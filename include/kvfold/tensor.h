// Non-owning descriptions of the arrays that calls read and write.
#ifndef KVFOLD_TENSOR_H_
#define KVFOLD_TENSOR_H_

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace kvfold {

enum class DType : uint8_t { kF16, kBf16, kF32, kI32, kI64, kU8 };

constexpr int SizeOf(DType dtype) {
  constexpr std::array kSizes = {2, 2, 4, 4, 8, 1};
  return kSizes[static_cast<int>(dtype)];
}

constexpr std::string_view NameOf(DType dtype) {
  constexpr std::array kNames = {"f16", "bf16", "f32", "int32", "int64", "uint8"};
  return kNames[static_cast<int>(dtype)];
}

class Device {
 public:
  static constexpr Device Cpu() { return {false, 0}; }
  static constexpr Device Cuda(int index = 0) { return {true, index}; }

  constexpr bool is_cuda() const { return is_cuda_; }
  constexpr int index() const { return index_; }
  constexpr bool operator==(const Device&) const = default;

 private:
  constexpr Device(bool is_cuda, int index) : is_cuda_(is_cuda), index_(index) {}

  bool is_cuda_;
  int index_;
};

inline constexpr int kMaxRank = 4;

template <typename Void>
struct BasicTensor {
  Void* data = nullptr;
  DType dtype = DType::kU8;
  Device device = Device::Cpu();
  int rank = 0;
  std::array<int64_t, kMaxRank> shape = {};
  std::array<int64_t, kMaxRank> strides = {};  // In elements.

  // A row-major tensor with no gaps. Calls refuse one of more than kMaxRank dimensions.
  static constexpr BasicTensor Dense(Void* data, DType dtype, Device device,
                                     std::initializer_list<int64_t> shape) {
    BasicTensor tensor{data, dtype, device, static_cast<int>(shape.size())};
    int64_t stride = 1;
    for (int axis = std::min(tensor.rank, kMaxRank) - 1; axis >= 0; --axis) {
      tensor.shape[axis] = shape.begin()[axis];
      tensor.strides[axis] = stride;
      stride *= tensor.shape[axis];
    }
    return tensor;
  }

  // A Tensor converts to a ConstTensor, as T* does to const T*.
  template <std::same_as<const void> Const>
  constexpr operator BasicTensor<Const>() const {  // NOLINT(google-explicit-constructor)
    return {data, dtype, device, rank, shape, strides};
  }
};

using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

}  // namespace kvfold

#endif  // KVFOLD_TENSOR_H_
