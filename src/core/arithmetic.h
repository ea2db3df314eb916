#ifndef SRC_CORE_ARITHMETIC_H_
#define SRC_CORE_ARITHMETIC_H_

namespace kvfold {

template <typename T>
constexpr T CeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
constexpr T RoundUp(T a, T multiple) {
  return CeilDiv(a, multiple) * multiple;
}

}  // namespace kvfold

#endif  // SRC_CORE_ARITHMETIC_H_
