#include "src/io/safetensors.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"
#include "src/core/messages.h"
#include "src/core/status_macros.h"
#include "src/format/floats.h"
#include "src/io/mapped_file.h"

namespace kvfold::io {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

template <typename T>
T ReadUnaligned(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

template <typename T>
float ReadNumber(const uint8_t* bytes) {
  return static_cast<float>(ReadUnaligned<T>(bytes));
}

struct ElementType {
  std::string_view name;
  int bytes;
  float (*to_float)(const uint8_t*);
};

constexpr auto kElementTypes = std::to_array<ElementType>({
    {"F16", 2, [](const uint8_t* bytes) { return HalfToFloat(ReadUnaligned<uint16_t>(bytes)); }},
    {"BF16", 2, [](const uint8_t* bytes) { return Bf16ToFloat(ReadUnaligned<uint16_t>(bytes)); }},
    {"F32", 4, ReadNumber<float>},
    {"F64", 8, ReadNumber<double>},
    {"F8_E4M3", 1, [](const uint8_t* bytes) { return Fp8ToFloat(Family::kE4m3, *bytes); }},
    {"F8_E5M2", 1, [](const uint8_t* bytes) { return Fp8ToFloat(Family::kE5m2, *bytes); }},
    {"BOOL", 1, ReadNumber<uint8_t>},
    {"U8", 1, ReadNumber<uint8_t>},
    {"I8", 1, ReadNumber<int8_t>},
    {"U16", 2, ReadNumber<uint16_t>},
    {"I16", 2, ReadNumber<int16_t>},
    {"U32", 4, ReadNumber<uint32_t>},
    {"I32", 4, ReadNumber<int32_t>},
    {"U64", 8, ReadNumber<uint64_t>},
    {"I64", 8, ReadNumber<int64_t>},
});

const ElementType* FindElementType(std::string_view name) {
  const auto* found = std::ranges::find(kElementTypes, name, &ElementType::name);
  return found == kElementTypes.end() ? nullptr : found;
}

// Says what a file that does not start like safetensors is instead.
absl::Status NameOtherFormat(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs")) {
    return Invalid("is a Git LFS pointer, not the file it stands for. Run `git lfs pull`");
  }
  constexpr auto kSignatures = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"\x93NUMPY", "a NumPy .npy array"},
      {"PK\x03\x04", "a zip archive, as torch.save and numpy.savez write"},
      {"\x80", "a Python pickle"},
      {"GGUF", "a GGUF model"},
      {"\x1F\x8B", "compressed with gzip"},
      {"<", "an HTML or XML page"},
      {"{", "JSON text"},
  });
  for (const auto& [signature, kind] : kSignatures) {
    if (!bytes.starts_with(signature)) continue;
    return Invalid("is ", kind, ", not a safetensors file, which safetensors' save_file writes");
  }
  return Invalid("is not a safetensors file: it does not start with a length and a JSON header");
}

absl::StatusOr<std::string_view> FindHeader(std::string_view bytes) {
  if (bytes.empty()) return Invalid("is empty");
  if (bytes.size() <= kLengthBytes) {
    return Invalid("is truncated: ", bytes.size(), " bytes cannot hold a safetensors header");
  }
  if (bytes[kLengthBytes] != '{') return NameOtherFormat(bytes);
  const auto length = ReadUnaligned<uint64_t>(bytes.data());
  if (length > kMaxHeaderBytes) {
    return Invalid("has an oversized header: ", length, " bytes, where safetensors allows ",
                   kMaxHeaderBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    return Invalid("is truncated: its header ends at byte ", kLengthBytes + length,
                   ", but the file has ", bytes.size());
  }
  return bytes.substr(kLengthBytes, length);
}

absl::StatusOr<Json> ParseHeader(std::string_view text) {
  // A JSON object keeps only the last of two equal keys, which would hide a tensor.
  std::set<std::string> names;
  std::optional<std::string> repeated;
  const auto watch_names = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth == 1 && event == Json::parse_event_t::key &&
        !names.insert(parsed.get<std::string>()).second) {
      repeated = parsed.get<std::string>();
    }
    return true;
  };
  Json header = Json::parse(text, watch_names, /*allow_exceptions=*/false);
  if (!header.is_object()) return Invalid("has a header that is not valid JSON");
  if (repeated.has_value()) return Invalid("has two tensors named ", Quoted(*repeated));
  return header;
}

std::optional<std::vector<int64_t>> ParseSizes(const Json& entry, std::string_view field) {
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const Json& size : *list) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

// A double cannot overflow, and is exact for any tensor that fits in a file.
double CountElements(const std::vector<int64_t>& shape) {
  return std::ranges::fold_left(shape, 1.0, std::multiplies<double>());
}

absl::StatusOr<StoredTensor> ParseTensor(std::string_view name, const Json& entry,
                                         std::string_view data) {
  const auto dtype = entry.find("dtype");
  const auto shape = ParseSizes(entry, "shape");
  const auto offsets = ParseSizes(entry, "data_offsets");
  const auto malformed = [&](const auto&... cause) {
    return Invalid("has a malformed header: tensor ", Quoted(name), " ", cause...);
  };
  if (dtype == entry.end() || !dtype->is_string()) return malformed("has no dtype");
  if (!shape.has_value()) return malformed("needs a shape that is a list of sizes");
  if (!offsets.has_value() || offsets->size() != 2 || offsets->front() > offsets->back()) {
    return malformed("needs data_offsets of the form [begin, end]");
  }
  if (offsets->back() > std::ssize(data)) {
    return Invalid("is truncated: tensor ", Quoted(name), " ends at byte ", offsets->back(),
                   " of the data, but there are only ", data.size());
  }
  const int64_t size = offsets->back() - offsets->front();
  StoredTensor tensor{
      dtype->get<std::string>(), *shape,
      absl::MakeConstSpan(reinterpret_cast<const uint8_t*>(data.data()), data.size())
          .subspan(offsets->front(), size)};
  // A dtype that is unknown here matters only to whoever converts that tensor.
  const ElementType* const type = FindElementType(tensor.dtype);
  if (type != nullptr && CountElements(*shape) * type->bytes != static_cast<double>(size)) {
    return malformed("is ", tensor.Describe(), ", which does not match its ", size, " bytes");
  }
  return tensor;
}

absl::StatusOr<Safetensors::ByName<std::string>> ParseMetadata(const Json& entry) {
  Safetensors::ByName<std::string> metadata;
  if (entry.is_null()) return metadata;
  if (!entry.is_object() || !std::ranges::all_of(entry, &Json::is_string)) {
    return Invalid("has a malformed header: __metadata__ must map names to strings");
  }
  for (const auto& [name, text] : entry.items()) metadata[name] = text.get<std::string>();
  return metadata;
}

absl::StatusOr<const ElementType*> ConvertibleType(const StoredTensor& tensor) {
  const ElementType* const type = FindElementType(tensor.dtype);
  if (type == nullptr) return Invalid("cannot convert dtype ", Quoted(tensor.dtype), " to float");
  return type;
}

}  // namespace

int64_t StoredTensor::num_elements() const {
  constexpr double kBeyondAnyFile = 0x1p62;
  return static_cast<int64_t>(std::min(kBeyondAnyFile, CountElements(shape)));
}

std::string StoredTensor::Describe() const {
  return absl::StrCat(absl::Utf8SafeCEscape(dtype), " [", absl::StrJoin(shape, ", "), "]");
}

absl::Status StoredTensor::ReadFloats(int64_t first, absl::Span<float> out) const {
  KVFOLD_ASSIGN_OR_RETURN(const ElementType* const type, ConvertibleType(*this));
  if (first < 0 || std::ssize(out) > num_elements() - first) {
    return absl::OutOfRangeError(
        absl::StrCat(Describe(), " has no ", out.size(), " elements from ", first));
  }
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = type->to_float(&bytes[(first + i) * type->bytes]);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> StoredTensor::Floats() const {
  KVFOLD_RETURN_IF_ERROR(ConvertibleType(*this).status());
  std::vector<float> floats(num_elements());
  KVFOLD_RETURN_IF_ERROR(ReadFloats(0, absl::MakeSpan(floats)));
  return floats;
}

absl::StatusOr<Safetensors> Safetensors::Open(const std::string& path) {
  const absl::StatusOr<MappedFile> file = MapFile(path);
  absl::StatusOr<Safetensors> parsed = file.ok() ? Parse(file->bytes) : file.status();
  if (!parsed.ok()) return Within(path, parsed.status());
  parsed->mapping_ = file->mapping;
  return parsed;
}

absl::StatusOr<Safetensors> Safetensors::Parse(std::string_view bytes) {
  KVFOLD_ASSIGN_OR_RETURN(const std::string_view text, FindHeader(bytes));
  KVFOLD_ASSIGN_OR_RETURN(const Json header, ParseHeader(text));
  const std::string_view data = bytes.substr(kLengthBytes + text.size());
  Safetensors file;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") {
      KVFOLD_ASSIGN_OR_RETURN(file.metadata_, ParseMetadata(entry));
    } else {
      KVFOLD_ASSIGN_OR_RETURN(file.tensors_[name], ParseTensor(name, entry, data));
    }
  }
  return file;
}

absl::StatusOr<StoredTensor> Safetensors::Get(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found != tensors_.end()) return found->second;
  return absl::NotFoundError(
      absl::StrCat("has no tensor named ", Quoted(name), ". It holds ", ListNames()));
}

std::string Safetensors::ListNames() const {
  constexpr size_t kShown = 8;
  if (tensors_.empty()) return "no tensors";
  const auto names = tensors_ | std::views::keys | std::views::take(kShown) |
                     std::views::transform(Quoted) | std::ranges::to<std::vector>();
  std::string list = absl::StrJoin(names, ", ");
  if (tensors_.size() > kShown) absl::StrAppend(&list, " and ", tensors_.size() - kShown, " more");
  return list;
}

}  // namespace kvfold::io
