#include "src/io/safetensors.h"

#include <array>
#include <cstdint>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace kvfold::io {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;
using ::testing::StartsWith;

template <typename T>
std::string BytesOf(const std::vector<T>& elements) {
  return {reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(T)};
}

std::string File(std::string_view header, std::string_view data = "") {
  return absl::StrCat(BytesOf<uint64_t>({header.size()}), header, data);
}

std::string FileOfTwo(std::string_view dtype, const std::string& data) {
  return File(absl::StrCat(R"({"x":{"dtype":")", dtype, R"(","shape":[2],"data_offsets":[0,)",
                           data.size(), "]}}"),
              data);
}

std::string Refusal(const std::string& bytes) {
  return std::string(Safetensors::Parse(bytes).status().message());
}

TEST(Safetensors, ReadsTensorsAndMetadataFromAFile) {
  const std::string path = testing::TempDir() + "/two.safetensors";
  std::ofstream(path) << File(R"({"__metadata__":{"model":"née"},
      "a":{"dtype":"U8","shape":[],"data_offsets":[0,1]},
      "none":{"dtype":"F32","shape":[0,4],"data_offsets":[1,1]},
      "b":{"dtype":"I32","shape":[2,1],"data_offsets":[1,9]}}  )",
                              "\x07" + BytesOf<int32_t>({-5, 6}));
  const auto file = Safetensors::Open(path);
  ASSERT_TRUE(file.ok()) << file.status();
  EXPECT_THAT(file->metadata(), ElementsAre(Pair("model", "née")));
  EXPECT_THAT(file->Get("a")->bytes, ElementsAre(7));
  EXPECT_EQ(file->Get("none")->num_elements(), 0);
  EXPECT_EQ(file->Get("b")->Describe(), "I32 [2, 1]");
  EXPECT_THAT(file->Get("b")->CopyAs<int32_t>(), ElementsAre(-5, 6));
  EXPECT_THAT(file->Get("c").status().message(), HasSubstr(R"(holds "a", "b", "none")"));
}

TEST(Safetensors, ConvertsEachDtype) {
  for (const std::string& bytes : {
           FileOfTwo("F16", BytesOf<uint16_t>({0x3C00, 0xC000})),
           FileOfTwo("BF16", BytesOf<uint16_t>({0x3F80, 0xC000})),
           FileOfTwo("F32", BytesOf<float>({1, -2})),
           FileOfTwo("F64", BytesOf<double>({1, -2})),
           FileOfTwo("F8_E4M3", "\x38\xC0"),
           FileOfTwo("F8_E5M2", "\x3C\xC0"),
           FileOfTwo("I8", BytesOf<int8_t>({1, -2})),
           FileOfTwo("I16", BytesOf<int16_t>({1, -2})),
           FileOfTwo("I64", BytesOf<int64_t>({1, -2})),
       }) {
    const StoredTensor tensor = *Safetensors::Parse(bytes)->Get("x");
    EXPECT_THAT(*tensor.Floats(), ElementsAre(1, -2)) << tensor.dtype;
    std::array<float, 1> one = {};
    EXPECT_TRUE(tensor.ReadFloats(1, absl::MakeSpan(one)).ok());
    EXPECT_EQ(one[0], -2);
    EXPECT_FALSE(tensor.ReadFloats(2, absl::MakeSpan(one)).ok());
  }
}

TEST(Safetensors, KeepsAnUnknownDtypeUntilItIsConverted) {
  const std::string bytes = FileOfTwo("F4", "\x11");
  EXPECT_THAT(Safetensors::Parse(bytes)->Get("x")->Floats().status().message(), HasSubstr("F4"));
}

TEST(Safetensors, CallsEveryPrefixOfAFileTruncated) {
  const std::string whole = FileOfTwo("F32", BytesOf<float>({1, 2}));
  EXPECT_EQ(Refusal(""), "is empty");
  for (size_t size = 1; size < whole.size(); ++size) {
    EXPECT_THAT(Refusal(whole.substr(0, size)), StartsWith("is truncated")) << size;
  }
}

TEST(Safetensors, NamesOtherFormats) {
  EXPECT_THAT(Refusal("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("git lfs pull"));
  EXPECT_THAT(Refusal("\x93NUMPY\x01 v {'descr'"), HasSubstr(".npy"));
  EXPECT_THAT(Refusal("PK\x03\x04 archive/data.pkl"), HasSubstr("torch.save"));
  EXPECT_THAT(Refusal("\x80\x04\x95 builtins"), HasSubstr("pickle"));
  EXPECT_THAT(Refusal("q,k,v\n1,2,3\n"), HasSubstr("not a safetensors file"));
}

TEST(Safetensors, AcceptsALengthThatLooksLikeASignature) {
  for (const char first_byte : {'\x80', '<', '{'}) {
    EXPECT_EQ(Refusal(File("{}" + std::string(static_cast<uint8_t>(first_byte) - 2, ' '))), "");
  }
}

TEST(Safetensors, NamesTheFaultInAHeader) {
  const auto with_entry = [](std::string_view entry) {
    return Refusal(File(absl::StrCat(R"({"x":)", entry, "}"), "1234"));
  };
  EXPECT_THAT(Refusal(BytesOf<uint64_t>({1ULL << 40}) + "{}"), HasSubstr("oversized header"));
  EXPECT_THAT(Refusal(File("{\"x\":")), HasSubstr("not valid JSON"));
  EXPECT_THAT(Refusal(File(R"({"__metadata__":{"layer":3}})")), HasSubstr("to strings"));
  EXPECT_THAT(with_entry(R"({},"x":{})"), HasSubstr("two tensors named \"x\""));
  EXPECT_THAT(with_entry("3"), HasSubstr("no dtype"));
  EXPECT_THAT(with_entry(R"({"dtype":"U8","shape":[-4],"data_offsets":[0,4]})"),
              HasSubstr("needs a shape"));
  EXPECT_THAT(with_entry(R"({"dtype":"U8","shape":[4],"data_offsets":[4,0]})"),
              HasSubstr("needs data_offsets"));
  EXPECT_THAT(with_entry(R"({"dtype":"F32","shape":[4],"data_offsets":[0,4]})"),
              HasSubstr("does not match its 4 bytes"));
  EXPECT_THAT(with_entry(R"({"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]})"),
              HasSubstr("does not match its 0 bytes"));
}

TEST(Safetensors, NamesAPathThatIsNoFile) {
  EXPECT_THAT(Safetensors::Open("missing.safetensors").status().message(),
              StartsWith("missing.safetensors: cannot open it: No such file"));
  EXPECT_THAT(Safetensors::Open(testing::TempDir()).status().message(), HasSubstr("directory"));
}

}  // namespace
}  // namespace kvfold::io
