#include "kvfold/format.h"

#include <array>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kvfold/cache_view.h"

namespace kvfold {
namespace {

using testing::HasSubstr;

// No value of these types can stand for "auto", or lose its format on the way to a call.
static_assert(!std::is_default_constructible_v<Codec>);
static_assert(!std::is_constructible_v<Codec, int>);
static_assert(!std::is_default_constructible_v<Format>);
static_assert(!std::is_constructible_v<Format, Codec, Codec>);
static_assert(!std::is_default_constructible_v<CacheView>);
static_assert(!std::is_constructible_v<CacheView, Tensor>);

TEST(Format, PresetsHaveUpstreamsPairsAndSizes) {
  struct Preset {
    std::string_view name;
    std::string_view pair;
    std::array<int, 3> slot_bytes;  // At D = 64, 128 and 256.
  };
  constexpr auto kPresets = std::to_array<Preset>({
      {"fp8", "fp8_e4m3/fp8_e4m3", {128, 256, 512}},
      {"turboquant_k8v4", "fp8_e4m3/minmax4", {100, 196, 388}},
      {"turboquant_4bit_nc", "mse4/minmax4", {70, 134, 262}},
      {"turboquant_k3v4_nc", "mse3/minmax4", {62, 118, 230}},
      {"turboquant_3bit_nc", "mse3/minmax3", {54, 102, 198}},
  });
  EXPECT_EQ(Format::Presets().size(), kPresets.size());
  for (const Preset& preset : kPresets) {
    const Format format = Format::Parse(preset.name).value();
    EXPECT_EQ(format.Name(), preset.name);
    EXPECT_EQ(format.PairName(), preset.pair);
    for (int i = 0; i < 3; ++i)
      EXPECT_EQ(format.SlotBytes(64 << i), preset.slot_bytes[i]) << preset.name;
  }
}

TEST(Format, OddSlotsArePadded) {
  EXPECT_EQ(Format::Parse("turboquant_k8v4")->SlotBytes(127), 127 + 68 + 1);
}

TEST(Format, Qwen3CacheHasThePublishedSizes) {
  const auto mebibytes = [](std::string_view name) {
    constexpr int64_t kVectors = int64_t{48} * 4 * 4096;  // Layers, KV heads and tokens.
    return kVectors * Format::Parse(name)->SlotBytes(128) >> 20;
  };
  EXPECT_EQ(mebibytes("f16/f16"), 384);
  EXPECT_EQ(mebibytes("f16/turbo3"), 229);
}

TEST(Format, EveryKeyCodecPairsWithEveryValueCodec) {
  std::set<std::string> listed;
  for (const Format format : Format::All()) {
    EXPECT_TRUE(listed.insert(format.PairName()).second) << format.PairName();
    EXPECT_EQ(Format::Parse(format.Name()).value(), format) << format.Name();
  }
  for (const Codec key : Codec::All()) {
    EXPECT_EQ(Codec::Parse(key.name()).value(), key);
    EXPECT_EQ(Format::Parse(key.name()).ok(), key.encodes_keys() && key.encodes_values());
    for (const Codec value : Codec::All()) {
      const std::string pair = std::string(key.name()) + "/" + std::string(value.name());
      const bool valid = key.encodes_keys() && value.encodes_values();
      EXPECT_EQ(Format::Parse(pair).ok(), valid) << pair;
      EXPECT_EQ(listed.contains(pair), valid) << pair;
    }
  }
}

TEST(Format, BadNamesGetTheirCauseAndEveryValidName) {
  struct Bad {
    std::string_view name;
    std::string_view cause;
  };
  for (const Bad bad : std::to_array<Bad>({{"auto", "\"auto\""},
                                           {"auto/f16", "\"auto\""},
                                           {"", "\"\""},
                                           {"F16", "\"F16\""},
                                           {"f16/", "\"\""},
                                           {"f16/turbo9", "\"turbo9\""},
                                           {"f16/f16/f16", "\"f16/f16\""},
                                           {"f16\n", "\"f16\\n\""},
                                           {"minmax4/f16", "minmax4 does not encode keys"},
                                           {"mse4", "mse4 does not encode values"}})) {
    const absl::Status status = Format::Parse(bad.name).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << bad.name;
    EXPECT_THAT(status.message(), HasSubstr(bad.cause));
    for (const Format preset : Format::Presets())
      EXPECT_THAT(status.message(), HasSubstr(preset.Name()));
    for (const Codec codec : Codec::All()) EXPECT_THAT(status.message(), HasSubstr(codec.name()));
  }
  EXPECT_THAT(Codec::Parse("auto").status().message(), HasSubstr("turbo3"));
}

}  // namespace
}  // namespace kvfold
