// Seeded draws that are cheap, and the same with every standard library.
#ifndef TESTS_SUPPORT_RANDOM_H_
#define TESTS_SUPPORT_RANDOM_H_

#include <cstdint>
#include <iterator>
#include <numbers>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

namespace kvfold::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  // SplitMix64.
  uint64_t Bits() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }

  // Both ends are included.
  int Int(int least, int most) { return least + static_cast<int>(Bits() % (most - least + 1)); }
  bool OneIn(int n) { return Int(1, n) == 1; }
  float Uniform(float least, float most) {
    return least + (most - least) * static_cast<float>(Bits() >> 40) * 0x1p-24F;
  }

  // Nearly Gaussian elements of mean zero: each is the sum of four uniform numbers.
  void Fill(std::span<float> vector, float deviation = 1) {
    for (float& element : vector) {
      const uint64_t bits = Bits();
      const auto sum = static_cast<float>((bits & 0xFFFF) + (bits >> 16 & 0xFFFF) +
                                          (bits >> 32 & 0xFFFF) + (bits >> 48));
      element = (sum * 0x1p-16F - 2) * std::numbers::sqrt3_v<float> * deviation;
    }
  }

  template <typename Choices>
  auto Pick(const Choices& choices) {
    return std::data(choices)[Int(0, static_cast<int>(std::size(choices)) - 1)];
  }

  std::vector<int64_t> Permutation(int size) {
    std::vector<int64_t> order(size);
    std::iota(order.begin(), order.end(), 0);
    for (int i = size - 1; i > 0; --i) std::swap(order[i], order[Int(0, i)]);
    return order;
  }

 private:
  uint64_t state_;
};

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_RANDOM_H_
