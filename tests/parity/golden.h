// Reads what the oracles wrote. tests/goldens/README.md describes the files.
#ifndef TESTS_PARITY_GOLDEN_H_
#define TESTS_PARITY_GOLDEN_H_

#include <deque>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "gtest/gtest.h"
#include "kvfold/tensor.h"
#include "src/io/safetensors.h"
#include "tests/support/array.h"
#include "tests/support/test_cache.h"

namespace kvfold::test {

// One case of one file.
class Golden {
 public:
  // Every case that has a tensor called `result`, in $KVFOLD_GOLDENS or else tests/goldens.
  static std::vector<Golden> With(std::string_view result);

  // The parts of "format@variant".
  std::string format() const { return name_.substr(0, name_.find('@')); }
  std::string variant() const { return name_.substr(name_.find('@') + 1); }

  // Looks in the case, then in its format, then among the file's shared tensors.
  const io::StoredTensor* Find(std::string_view name) const;
  const io::StoredTensor& Get(std::string_view name) const;
  // Empty if there is no such tensor.
  std::vector<float> Floats(std::string_view name) const;

  // A cache of upstream's shape and scales that holds upstream's bytes.
  TestCache Cache(int head_dim) const;

  friend void PrintTo(const Golden& golden, std::ostream* out) {
    *out << golden.stem_ << " " << golden.name_;
  }

 private:
  Golden(io::Safetensors file, std::string stem, std::string name);

  io::Safetensors file_;
  std::string stem_;
  std::string name_;
};

DType DTypeOf(const io::StoredTensor& tensor);

class GoldenTest : public testing::TestWithParam<Golden> {
 public:
  static std::string Name(const testing::TestParamInfo<Golden>& info);

 protected:
  // Copies a tensor of the case to the device under test, until the test ends.
  Array& Upload(std::string_view name);
  std::optional<ConstTensor> UploadIfPresent(std::string_view name);

 private:
  std::deque<Array> uploads_;
};

}  // namespace kvfold::test

#endif  // TESTS_PARITY_GOLDEN_H_
