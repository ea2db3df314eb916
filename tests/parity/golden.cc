#include "tests/parity/golden.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace kvfold::test {

Golden::Golden(io::Safetensors file, std::string stem, std::string name)
    : file_(std::move(file)), stem_(std::move(stem)), name_(std::move(name)) {}

std::vector<Golden> Golden::With(std::string_view result) {
  const char* folder = std::getenv("KVFOLD_GOLDENS");
  const std::filesystem::directory_iterator listing(folder != nullptr ? folder : "tests/goldens");
  const std::set<std::filesystem::path> paths(begin(listing), end(listing));
  std::vector<Golden> cases;
  for (const std::filesystem::path& path : paths) {
    if (path.extension() != ".safetensors") continue;
    const io::Safetensors file = io::Safetensors::Open(path).value();
    for (const auto& [name, tensor] : file.tensors()) {
      if (name == result) cases.push_back({file, path.stem(), ""});
      if (name.ends_with(absl::StrCat(":", result))) {
        cases.push_back({file, path.stem(), name.substr(0, name.find(':'))});
      }
    }
  }
  return cases;
}

const io::StoredTensor* Golden::Find(std::string_view name) const {
  for (const std::string& prefix : {name_ + ":", format() + ":", std::string()}) {
    const auto found = file_.tensors().find(absl::StrCat(prefix, name));
    if (found != file_.tensors().end()) return &found->second;
  }
  return nullptr;
}

const io::StoredTensor& Golden::Get(std::string_view name) const {
  if (const io::StoredTensor* tensor = Find(name)) return *tensor;
  throw std::out_of_range(absl::StrCat(stem_, " has no ", name, " for ", name_));
}

std::vector<float> Golden::Floats(std::string_view name) const {
  return Find(name) == nullptr ? std::vector<float>() : Get(name).Floats().value();
}

TestCache Golden::Cache(int head_dim) const {
  const bool paged = Find("pages") != nullptr;
  const io::StoredTensor& stored = Get(paged ? "pages" : "streams");
  TestCache cache({.format = format(),
                   .head_dim = head_dim,
                   .kv_heads = static_cast<int>(stored.shape[paged ? 1 : 2]),
                   .page_size = static_cast<int>(stored.shape[paged ? 2 : 1]),
                   .arrangement = paged ? Arrangement::kHeadMajor : Arrangement::kSeparate,
                   .key_scales = Floats("key_scale"),
                   .value_scales = Floats("value_scale")},
                  paged ? static_cast<int>(stored.shape[0]) : 1);
  const int64_t row_bytes = cache.arrays().front().tensor().shape[3];
  if (row_bytes != stored.shape[3]) {
    throw std::length_error(absl::StrCat(row_bytes, " bytes where upstream has ", stored.shape[3]));
  }
  const uint8_t* source = stored.bytes.data();
  for (Array& array : cache.arrays()) {
    std::copy_n(source, array.bytes().size(), array.bytes().begin());
    source += array.bytes().size();
  }
  cache.Upload();
  return cache;
}

DType DTypeOf(const io::StoredTensor& tensor) {
  const std::map<std::string, DType> dtypes = {{"F16", DType::kF16},
                                               {"BF16", DType::kBf16},
                                               {"F32", DType::kF32},
                                               {"I32", DType::kI32},
                                               {"I64", DType::kI64}};
  return dtypes.at(tensor.dtype);
}

std::string GoldenTest::Name(const testing::TestParamInfo<Golden>& info) {
  std::string name = testing::PrintToString(info.param);
  std::ranges::replace_if(name, [](char c) { return !absl::ascii_isalnum(c); }, '_');
  return name;
}

Array& GoldenTest::Upload(std::string_view name) {
  const io::StoredTensor& stored = GetParam().Get(name);
  Array& array = uploads_.emplace_back(DTypeOf(stored), stored.shape);
  std::ranges::copy(stored.bytes, array.bytes().begin());
  array.Upload();
  return array;
}

std::optional<ConstTensor> GoldenTest::UploadIfPresent(std::string_view name) {
  if (GetParam().Find(name) == nullptr) return std::nullopt;
  return Upload(name).tensor();
}

}  // namespace kvfold::test
