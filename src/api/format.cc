#include "kvfold/format.h"

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "src/core/messages.h"
#include "src/format/codec_table.h"
#include "src/format/layout.h"

namespace kvfold {
namespace {

std::string NamesOfCodecs(bool (Codec::*fits)() const) {
  std::vector<std::string_view> names;
  for (const Codec codec : Codec::All()) {
    if ((codec.*fits)()) names.push_back(codec.name());
  }
  return absl::StrJoin(names, ", ");
}

std::string ValidCodecs() {
  return absl::StrCat("Key codecs: ", NamesOfCodecs(&Codec::encodes_keys),
                      ". Value codecs: ", NamesOfCodecs(&Codec::encodes_values), ".");
}

absl::Status FormatError(std::string_view cause) {
  const std::string presets = absl::StrJoin(
      kPresetTable, ", ", [](std::string* out, const PresetRow& row) { out->append(row.name); });
  return Invalid("format: ", cause, ". Give a preset, a pair KEY/VALUE or one codec for both. ",
                 "Presets: ", presets, ". ", ValidCodecs());
}

absl::StatusOr<Format> ParsePair(std::string_view key_name, std::string_view value_name) {
  const absl::StatusOr<Codec> key = Codec::Parse(key_name);
  const absl::StatusOr<Codec> value = Codec::Parse(value_name);
  if (key.ok() && value.ok()) return Format::Of(*key, *value);
  return FormatError(absl::StrCat("unknown name ", Quoted(key.ok() ? value_name : key_name)));
}

}  // namespace

absl::StatusOr<Codec> Codec::Parse(std::string_view name) {
  for (int index = 0; index < std::ssize(kCodecTable); ++index) {
    if (kCodecTable[index].name == name) return Codec(index);
  }
  return Invalid("codec: unknown name ", Quoted(name), ". ", ValidCodecs());
}

std::vector<Codec> Codec::All() {
  std::vector<Codec> codecs;
  codecs.reserve(kCodecTable.size());
  for (int index = 0; index < std::ssize(kCodecTable); ++index) codecs.push_back(Codec(index));
  return codecs;
}

std::string_view Codec::name() const { return kCodecTable[index_].name; }
bool Codec::encodes_keys() const { return kCodecTable[index_].sides != Sides::kValues; }
bool Codec::encodes_values() const { return kCodecTable[index_].sides != Sides::kKeys; }
bool Codec::takes_scale() const { return IsFp8(kCodecTable[index_].family); }
int Codec::Bytes(int head_dim) const { return MakeGeometry(kCodecTable[index_], head_dim).bytes; }

absl::StatusOr<Format> Format::Parse(std::string_view name) {
  // oracle[fp8-kv-dtype]: dtype_fp8.cuh:15-19
  if (name == "auto") return FormatError("\"auto\" does not say what the cache's bytes are");
  for (const PresetRow& preset : kPresetTable) {
    if (preset.name == name) return ParsePair(preset.key, preset.value);
  }
  const size_t slash = name.find('/');
  if (slash == std::string_view::npos) return ParsePair(name, name);
  return ParsePair(name.substr(0, slash), name.substr(slash + 1));
}

absl::StatusOr<Format> Format::Of(Codec key, Codec value) {
  if (!key.encodes_keys()) return FormatError(absl::StrCat(key.name(), " does not encode keys"));
  if (!value.encodes_values()) {
    return FormatError(absl::StrCat(value.name(), " does not encode values"));
  }
  return Format(key, value);
}

std::vector<Format> Format::Presets() {
  std::vector<Format> formats;
  formats.reserve(kPresetTable.size());
  for (const PresetRow& preset : kPresetTable) formats.push_back(Parse(preset.name).value());
  return formats;
}

std::vector<Format> Format::All() {
  std::vector<Format> formats;
  for (const Codec key : Codec::All()) {
    for (const Codec value : Codec::All()) {
      if (key.encodes_keys() && value.encodes_values()) formats.push_back(Format(key, value));
    }
  }
  return formats;
}

std::string Format::Name() const {
  for (const PresetRow& preset : kPresetTable) {
    if (preset.key == key_.name() && preset.value == value_.name()) return std::string(preset.name);
  }
  return key_ == value_ ? std::string(key_.name()) : PairName();
}

std::string Format::PairName() const { return absl::StrCat(key_.name(), "/", value_.name()); }

// oracle[slot-layout]: config.py:158-174
int Format::SlotBytes(int head_dim) const {
  const int bytes = key_.Bytes(head_dim) + value_.Bytes(head_dim);
  return bytes + bytes % 2;
}

}  // namespace kvfold
