// A key balance of one head, from its definition.
#ifndef SRC_REFERENCE_BALANCE_H_
#define SRC_REFERENCE_BALANCE_H_

#include <cstddef>
#include <span>
#include <vector>

namespace kvfold::reference {

struct Balance {
  std::vector<float> offset;
  std::vector<float> gain;

  // To what the codec is given, in the f32 arithmetic that defines the bytes.
  void Apply(std::span<float> key) const {
    for (size_t i = 0; i < key.size(); ++i) key[i] = (key[i] - offset[i]) * gain[i];
  }

  void Undo(std::span<double> held) const {
    for (size_t i = 0; i < held.size(); ++i) held[i] = held[i] / gain[i] + offset[i];
  }
};

}  // namespace kvfold::reference

#endif  // SRC_REFERENCE_BALANCE_H_
