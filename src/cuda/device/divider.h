// Division by a number that the host knows, as a multiplication.
#ifndef SRC_CUDA_DEVICE_DIVIDER_H_
#define SRC_CUDA_DEVICE_DIVIDER_H_

#include <bit>
#include <cstdint>

namespace kvfold::cuda {

class Divider {
 public:
  Divider() = default;
  explicit constexpr Divider(int divisor)
      : shift_(31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(divisor) - 1))),
        multiplier_(static_cast<uint32_t>(((uint64_t{1} << shift_) + divisor - 1) / divisor)) {}

  // Exact for every dividend that is not negative.
  constexpr int Divide(int dividend) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * multiplier_ >> shift_);
  }

 private:
  int shift_;
  uint32_t multiplier_;
};

}  // namespace kvfold::cuda

#endif  // SRC_CUDA_DEVICE_DIVIDER_H_
