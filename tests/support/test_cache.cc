#include "tests/support/test_cache.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "src/format/codec_table.h"
#include "src/reference/codec.h"
#include "tests/support/random.h"

namespace kvfold::test {
namespace {

struct ArrangementRow {
  const char* name;
  Spacing slots_or_keys;
  std::optional<Spacing> values = {};
};

constexpr Spacing kTokenMajor = {.order = {0, 2, 1}};

// In the order of Arrangement.
constexpr auto kArrangements = std::to_array<ArrangementRow>({
    {"head-major", {}},
    {"token-major", kTokenMajor},
    {"heads-outermost", {.order = {1, 0, 2}}},
    {"padded", {.row_gap = 12, .outer_gap = 48}},
    {"odd-base", {.offset = 1}},
    {"separate", kTokenMajor, kTokenMajor},
    {"separate-head-major", {}, Spacing{}},
    {"separate-odd", kUnaligned, Spacing{.offset = 7, .row_gap = 1, .order = {0, 2, 1}}},
});

const ArrangementRow& RowOf(Arrangement arrangement) {
  return kArrangements[static_cast<int>(arrangement)];
}

}  // namespace

std::vector<Arrangement> AllArrangements() {
  std::vector<Arrangement> all(kArrangements.size());
  for (int i = 0; i < std::ssize(all); ++i) all[i] = static_cast<Arrangement>(i);
  return all;
}

Layout LayoutOf(Codec codec, int head_dim) {
  return MakeLayout(kCodecTable[codec.index()], head_dim);
}

std::string Describe(const CacheSpec& spec) {
  std::string text = absl::StrCat(spec.format, " D=", spec.head_dim, " kv_heads=", spec.kv_heads,
                                  " page=", spec.page_size, " ", RowOf(spec.arrangement).name);
  if (!spec.key_scales.empty() || !spec.value_scales.empty()) {
    absl::StrAppend(&text, " scales=", absl::StrJoin(spec.key_scales, ","), "/",
                    absl::StrJoin(spec.value_scales, ","));
  }
  if (spec.key_offset.has_value()) absl::StrAppend(&text, " key_offset=", *spec.key_offset);
  return text;
}

TestCache::TestCache(const CacheSpec& spec, int pages)
    : spec_(spec), format_(Format::Parse(spec.format).value()) {
  const auto make_side = [&](Codec codec, const std::vector<float>& scales) {
    Side side = {LayoutOf(codec, spec.head_dim), std::nullopt};
    if (codec.takes_scale() && !scales.empty()) side.scales = Array::OfFloats(scales);
    return side;
  };
  sides_ = {make_side(format_.key(), spec.key_scales),
            make_side(format_.value(), spec.value_scales)};
  if (spec.key_offset.has_value()) balance_ = DrawBalance();

  const auto add_array = [&](int bytes, const Spacing& spacing) {
    arrays_.push_back(Array(DType::kU8, {pages, spec.kv_heads, spec.page_size, bytes}, spacing));
  };
  const ArrangementRow& row = RowOf(spec.arrangement);
  if (row.values.has_value()) {
    add_array(layout(Part::kKey).bytes, row.slots_or_keys);
    add_array(layout(Part::kValue).bytes, *row.values);
  } else {
    add_array(format_.SlotBytes(spec.head_dim), row.slots_or_keys);
  }
}

CacheView TestCache::view() const {
  const auto scales = [&](Part part) -> std::optional<ConstTensor> {
    if (!side(part).scales.has_value()) return std::nullopt;
    return side(part).scales->tensor();
  };
  const absl::StatusOr<CacheView> unscaled =
      arrays_.size() == 1
          ? CacheView::Wrap(format_, arrays_[0].tensor(), spec_.head_dim)
          : CacheView::Wrap(format_, arrays_[0].tensor(), arrays_[1].tensor(), spec_.head_dim);
  const CacheView scaled =
      unscaled.value().WithScales(scales(Part::kKey), scales(Part::kValue)).value();
  if (!balance_.has_value()) return scaled;
  return scaled.WithKeyBalance({balance_->offsets.tensor(), balance_->gains.tensor()}).value();
}

TestCache::Balance TestCache::DrawBalance() const {
  const std::vector<int64_t> shape = {spec_.kv_heads, spec_.head_dim};
  const Spacing spacing = {.offset = spec_.arrangement == Arrangement::kOddBase ? 1 : 0};
  Balance balance = {Array(DType::kF32, shape, spacing), Array(DType::kF32, shape, spacing)};
  Random random(spec_.head_dim);
  std::vector<float> row(spec_.head_dim);
  for (int head = 0; head < spec_.kv_heads; ++head) {
    random.Fill(row, 1);
    const float norm = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0F));
    for (float& offset : row) offset *= spec_.key_offset.value() / norm;
    balance.offsets.SetFloats(head, row);
    for (float& gain : row) gain = std::pow(3.0F, random.Uniform(-1, 1));
    balance.gains.SetFloats(head, row);
  }
  balance.offsets.Upload();
  balance.gains.Upload();
  return balance;
}

reference::Balance TestCache::BalanceOf(int head) const {
  return {balance_.value().offsets.Floats(head), balance_.value().gains.Floats(head)};
}

void TestCache::AddKeyOffset(int head, std::span<float> key) const {
  if (!balance_.has_value()) return;
  std::ranges::transform(key, balance_->offsets.Floats(head), key.begin(), std::plus());
}

std::vector<float> TestCache::Balanced(Part part, int head, std::span<const float> vector) const {
  std::vector<float> balanced(vector.begin(), vector.end());
  if (part == Part::kKey && balance_.has_value()) BalanceOf(head).Apply(balanced);
  return balanced;
}

float TestCache::Scale(Part part, int head) const {
  if (!side(part).scales.has_value()) return 1;
  const std::vector<float> scales = side(part).scales->Floats(0);
  return scales[scales.size() == 1 ? 0 : head];
}

void TestCache::SetScales(Part part, const std::vector<float>& scales) {
  sides_[static_cast<int>(part)].scales.value().WriteFloats(scales);
}

std::span<uint8_t> TestCache::Vector(Part part, int64_t slot, int head) {
  const int64_t page = slot / spec_.page_size;
  const int64_t row = (page * spec_.kv_heads + head) * spec_.page_size + slot % spec_.page_size;
  if (part == Part::kKey) return arrays_.front().Row(row).first(layout(part).bytes);
  const int offset = arrays_.size() == 1 ? layout(Part::kKey).bytes : 0;
  return arrays_.back().Row(row).subspan(offset, layout(part).bytes);
}

void TestCache::Encode(Part part, int64_t slot, int head, std::span<const float> vector) {
  reference::Encode(layout(part), Balanced(part, head, vector), Scale(part, head),
                    Vector(part, slot, head).data());
}

void TestCache::Decode(Part part, int64_t slot, int head, std::span<double> vector) {
  reference::Decode(layout(part), Vector(part, slot, head).data(), Scale(part, head), vector);
  if (part == Part::kKey && balance_.has_value()) BalanceOf(head).Undo(vector);
}

bool TestCache::IsAllPoison() {
  return std::ranges::all_of(arrays_, [](Array& array) { return IsPoison(array.bytes()); });
}

void TestCache::Upload() {
  for (Array& array : arrays_) array.Upload();
}

void TestCache::Download() {
  for (Array& array : arrays_) array.Download();
}

}  // namespace kvfold::test
