// What only C can get wrong, and what must not change under a program that is already built.
#include <array>
#include <cstddef>
#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>

#include "gtest/gtest.h"
#include "kvfold/format.h"
#include "kvfold/kvfold.h"
#include "src/c_api/errors.h"

namespace kvfold::test {
namespace {

// The first release's layout. New fields go after these.
static_assert(sizeof(kvfold_tensor) == 88 && sizeof(kvfold_health) == 16);
static_assert(offsetof(kvfold_codec_info, takes_scale) == 20);
static_assert(offsetof(kvfold_format_info, slot_bytes) == 104);
static_assert(offsetof(kvfold_cache_args, key_gain) == 552);
static_assert(offsetof(kvfold_context, portable) == 196);
static_assert(offsetof(kvfold_attend_args, non_causal) == 988);
static_assert(offsetof(kvfold_attend_plan, kernel) == 16);
static_assert(offsetof(kvfold_balance_args, key_gain) == 272);
static_assert(offsetof(kvfold_merge_args, lse) == 448);

template <typename Struct>
Struct Sized() {
  Struct result = {};
  result.struct_size = sizeof(result);
  return result;
}

void ExpectRefused(kvfold_status status, std::string_view start) {
  EXPECT_EQ(status, KVFOLD_INVALID_ARGUMENT) << start;
  EXPECT_EQ(std::string_view(kvfold_last_error()).substr(0, start.size()), start);
}

class CBoundary : public testing::Test {
 protected:
  void SetUp() override {
    layout_.format = "f16";
    layout_.head_dim = 32;
    layout_.pages = kvfold_4d(page_.data(), KVFOLD_U8, KVFOLD_CPU, 1, 1, 1, 128);
    ASSERT_EQ(kvfold_cache_wrap(&layout_, &cache_), KVFOLD_OK);
    args_.queries = row_;
    args_.page_table = kvfold_2d(&zero_, KVFOLD_I32, KVFOLD_CPU, 1, 1);
    args_.seq_lens = slots_;
    args_.out = kvfold_3d(out_.data(), KVFOLD_F32, KVFOLD_CPU, 1, 1, 32);
    ASSERT_EQ(Plan(args_), KVFOLD_OK);
  }
  void TearDown() override { kvfold_cache_free(cache_); }

  kvfold_status Plan(const kvfold_attend_args& args) {
    return kvfold_plan_attend(cache_, &args, nullptr, &plan_);
  }

  std::array<uint8_t, 128> page_ = {};
  std::array<float, 32> in_ = {}, out_ = {};
  int32_t zero_ = 0;
  kvfold_tensor row_ = kvfold_3d(in_.data(), KVFOLD_F32, KVFOLD_CPU, 1, 1, 32);
  kvfold_tensor slots_ = kvfold_1d(&zero_, KVFOLD_I32, KVFOLD_CPU, 1);
  kvfold_cache_args layout_ = Sized<kvfold_cache_args>();
  kvfold_attend_args args_ = Sized<kvfold_attend_args>();
  kvfold_attend_plan plan_ = Sized<kvfold_attend_plan>();
  kvfold_cache* cache_ = nullptr;
};

TEST_F(CBoundary, NullPointersAreRefusedByName) {
  auto codec = Sized<kvfold_codec_info>();
  auto format = Sized<kvfold_format_info>();
  kvfold_health health = {};
  kvfold_cache* other = cache_;
  ExpectRefused(kvfold_describe_codec(nullptr, 32, &codec), "codec:");
  ExpectRefused(kvfold_describe_codec("f16", 32, nullptr), "info:");
  ExpectRefused(kvfold_describe_format(nullptr, 32, &format), "format:");
  ExpectRefused(kvfold_describe_format("f16", 32, nullptr), "info:");
  ExpectRefused(kvfold_cache_wrap(&layout_, nullptr), "cache:");
  ExpectRefused(kvfold_cache_wrap(nullptr, &other), "args:");
  EXPECT_EQ(other, nullptr);
  ExpectRefused(kvfold_store(nullptr, &row_, &row_, &slots_, nullptr), "cache:");
  ExpectRefused(kvfold_store(cache_, nullptr, &row_, &slots_, nullptr), "keys:");
  ExpectRefused(kvfold_store(cache_, &row_, nullptr, &slots_, nullptr), "values:");
  ExpectRefused(kvfold_load(nullptr, &slots_, &row_, &row_, nullptr), "cache:");
  ExpectRefused(kvfold_load(cache_, nullptr, &row_, &row_, nullptr), "slots:");
  ExpectRefused(kvfold_plan_attend(nullptr, &args_, nullptr, &plan_), "cache:");
  ExpectRefused(kvfold_plan_attend(cache_, &args_, nullptr, nullptr), "plan:");
  ExpectRefused(kvfold_attend(nullptr, &args_, nullptr), "cache:");
  ExpectRefused(kvfold_attend(cache_, nullptr, nullptr), "args:");
  ExpectRefused(kvfold_merge(nullptr, nullptr), "args:");
  ExpectRefused(kvfold_fit_key_balance(nullptr), "args:");
  ExpectRefused(kvfold_logit_noise("f16", nullptr, 0, out_.data()), "args:");
  ExpectRefused(kvfold_logit_noise("f16", nullptr, 0, nullptr), "noise:");
  ExpectRefused(kvfold_read_health(nullptr, &health), "health:");
  ExpectRefused(kvfold_read_health(nullptr, nullptr), "health:");
  ExpectRefused(kvfold_check_faults(nullptr), "health:");
  ExpectRefused(kvfold_device_name(KVFOLD_CPU, nullptr, 8), "name:");

  kvfold_buffer* buffer = nullptr;
  ExpectRefused(kvfold_buffer_allocate(KVFOLD_CPU, 8, nullptr), "buffer:");
  ExpectRefused(kvfold_buffer_write(nullptr, 0, &zero_, 4), "buffer:");
  ExpectRefused(kvfold_buffer_read(nullptr, 0, &zero_, 4), "buffer:");
  EXPECT_EQ(kvfold_buffer_data(nullptr), nullptr);
  ASSERT_EQ(kvfold_buffer_allocate(KVFOLD_CPU, 8, &buffer), KVFOLD_OK);
  ExpectRefused(kvfold_buffer_write(buffer, 0, nullptr, 4), "source:");
  ExpectRefused(kvfold_buffer_read(buffer, 0, nullptr, 4), "destination:");
  kvfold_buffer_free(buffer);
}

TEST_F(CBoundary, ValuesThatCppCannotHoldAreRefused) {
  const auto with_sinks = [&](kvfold_dtype dtype, kvfold_device device, int64_t rank) {
    args_.sinks = kvfold_1d(in_.data(), dtype, device, 1);
    args_.sinks.rank = rank;
    return Plan(args_);
  };
  EXPECT_EQ(with_sinks(KVFOLD_F32, KVFOLD_CPU, 1), KVFOLD_OK);
  for (const kvfold_dtype dtype : {-1, 0, KVFOLD_U8 + 1, 256 + KVFOLD_F32}) {
    ExpectRefused(with_sinks(dtype, KVFOLD_CPU, 1), "sinks: has dtype");
  }
  ExpectRefused(with_sinks(KVFOLD_F32, -2, 1), "sinks: names device");
  for (const int64_t rank : {-1L, 0L, 5L, (1L << 32) + 1}) {
    ExpectRefused(with_sinks(KVFOLD_F32, KVFOLD_CPU, rank), "sinks: has rank");
  }

  kvfold_cache* other = nullptr;
  auto format = Sized<kvfold_format_info>();
  auto codec = Sized<kvfold_codec_info>();
  char letter = 0;
  layout_.head_dim += int64_t{1} << 32;
  ExpectRefused(kvfold_cache_wrap(&layout_, &other), "head_dim:");
  ExpectRefused(kvfold_describe_format("turbo3", 0, &format), "head_dim:");
  ExpectRefused(kvfold_describe_codec("mse3", INT32_MAX, &codec), "head_dim:");
  ExpectRefused(kvfold_device_name(KVFOLD_CPU, &letter, 0), "capacity:");
}

TEST_F(CBoundary, HalfGivenArgumentsAreRefused) {
  kvfold_cache* other = nullptr;
  layout_.key_offset = kvfold_2d(in_.data(), KVFOLD_F32, KVFOLD_CPU, 1, 32);
  ExpectRefused(kvfold_cache_wrap(&layout_, &other), "key_gain: is missing");
  layout_.keys = layout_.pages;
  ExpectRefused(kvfold_cache_wrap(&layout_, &other), "pages:");
  layout_.pages = {};
  ExpectRefused(kvfold_cache_wrap(&layout_, &other), "pages:");

  args_.tail_starts = slots_;
  ExpectRefused(Plan(args_), "tail_keys:");
  args_.tail_keys = row_;
  ExpectRefused(Plan(args_), "tail_values:");
  args_.out = {};
  ExpectRefused(Plan(args_), "out: is missing");
}

TEST_F(CBoundary, StructsFromANewerHeaderWorkUntilTheyUseANewField) {
  struct {
    kvfold_attend_args known;
    int64_t added;
  } args = {args_, 0};
  struct {
    kvfold_attend_plan known;
    int64_t added;
  } plan = {plan_, -1};
  args.known.struct_size = sizeof(args);
  plan.known.struct_size = sizeof(plan);
  EXPECT_EQ(kvfold_plan_attend(cache_, &args.known, nullptr, &plan.known), KVFOLD_OK);
  EXPECT_STREQ(plan.known.kernel, plan_.kernel);
  EXPECT_EQ(plan.added, 0);
  args.added = 1;
  ExpectRefused(Plan(args.known), "args: sets a field");

  for (const size_t size : {size_t{0}, sizeof(void*), SIZE_MAX}) {
    args_.struct_size = size;
    ExpectRefused(Plan(args_), "args: has struct_size");
  }
}

TEST(CFormats, ListAndDescribeWhatCppHas) {
  for (const Codec codec : Codec::All()) {
    ASSERT_EQ(kvfold_codec_name(codec.index()), codec.name());
    auto info = Sized<kvfold_codec_info>();
    ASSERT_EQ(kvfold_describe_codec(kvfold_codec_name(codec.index()), 80, &info), KVFOLD_OK);
    EXPECT_EQ(info.bytes, codec.Bytes(80));
    EXPECT_EQ(info.encodes_keys, codec.encodes_keys());
    EXPECT_EQ(info.encodes_values, codec.encodes_values());
    EXPECT_EQ(info.takes_scale, codec.takes_scale());
  }
  EXPECT_EQ(kvfold_codec_name(Codec::All().size()), nullptr);
  size_t index = 0;
  for (const Format preset : Format::Presets())
    EXPECT_EQ(kvfold_preset_name(index++), preset.Name());
  EXPECT_EQ(kvfold_preset_name(index), nullptr);

  auto info = Sized<kvfold_format_info>();
  ASSERT_EQ(kvfold_describe_format("fp8_e4m3/minmax4", 127, &info), KVFOLD_OK);
  EXPECT_STREQ(info.name, "turboquant_k8v4");
  EXPECT_STREQ(info.key_codec, "fp8_e4m3");
  EXPECT_STREQ(info.value_codec, "minmax4");
  EXPECT_EQ((std::array{info.key_bytes, info.value_bytes, info.slot_bytes}),
            (std::array<int64_t, 3>{127, 68, 196}));
  ExpectRefused(kvfold_describe_format(std::string(5000, 'x').c_str(), 32, &info), "format:");
}

// The test's environment hides any GPU that the machine has.
TEST(CErrors, EachKindHasItsCode) {
  kvfold_buffer* buffer = nullptr;
  EXPECT_EQ(kvfold_buffer_allocate(0, 8, &buffer), KVFOLD_UNAVAILABLE);
  const kvfold_health health = {.saturated_vectors = 0, .faults = KVFOLD_FAULT_PAGE};
  ExpectRefused(kvfold_check_faults(&health), "page_table:");
  EXPECT_EQ(c_api::Run([] { return absl::ResourceExhaustedError(""); }), KVFOLD_OUT_OF_MEMORY);
  EXPECT_EQ(c_api::Run([]() -> absl::Status { throw std::bad_alloc(); }), KVFOLD_OUT_OF_MEMORY);
  EXPECT_EQ(c_api::Run([]() -> absl::Status { throw std::runtime_error("why"); }), KVFOLD_INTERNAL);
  EXPECT_STREQ(kvfold_last_error(), "why");
}

TEST(CErrors, EachThreadKeepsItsOwnMessage) {
  const kvfold_status status = kvfold_check_faults(nullptr);
  std::thread([] {
    EXPECT_STREQ(kvfold_last_error(), "");
    ExpectRefused(kvfold_merge(nullptr, nullptr), "args:");
  }).join();
  ExpectRefused(status, "health:");
}

}  // namespace
}  // namespace kvfold::test
