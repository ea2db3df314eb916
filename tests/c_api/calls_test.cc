// Each C call does what its C++ one does, on the device under test.
#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kvfold/attend.h"
#include "kvfold/balance.h"
#include "kvfold/buffer.h"
#include "kvfold/kvfold.h"
#include "kvfold/store.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"

#define ASSERT_C_OK(call) ASSERT_EQ(call, KVFOLD_OK) << kvfold_last_error()

namespace kvfold::test {
namespace {

using CCache = std::unique_ptr<kvfold_cache, decltype(&kvfold_cache_free)>;

kvfold_device ToC(Device device) { return device.is_cuda() ? device.index() : KVFOLD_CPU; }

kvfold_tensor ToC(const std::optional<ConstTensor>& tensor) {
  if (!tensor.has_value()) return {};
  const std::map<DType, kvfold_dtype> dtypes = {
      {DType::kF16, KVFOLD_F16}, {DType::kBf16, KVFOLD_BF16}, {DType::kF32, KVFOLD_F32},
      {DType::kI32, KVFOLD_I32}, {DType::kI64, KVFOLD_I64},   {DType::kU8, KVFOLD_U8}};
  kvfold_tensor result = kvfold_1d(tensor->data, dtypes.at(tensor->dtype), ToC(tensor->device), 0);
  result.rank = tensor->rank;
  std::ranges::copy(tensor->shape, result.shape);
  std::ranges::copy(tensor->strides, result.strides);
  return result;
}

CCache ToC(TestCache& cache) {
  const CacheView view = cache.view();
  const std::string format = view.format().Name();
  kvfold_cache_args args = {};
  args.struct_size = sizeof(args);
  args.format = format.c_str();
  args.head_dim = view.head_dim();
  if (view.interleaved()) {
    args.pages = ToC(view.keys());
    args.pages.shape[3] = view.format().SlotBytes(view.head_dim());
  } else {
    args.keys = ToC(view.keys());
    args.values = ToC(view.values());
  }
  args.key_scale = ToC(view.key_scale());
  args.value_scale = ToC(view.value_scale());
  if (view.key_balance().has_value()) {
    args.key_offset = ToC(view.key_balance()->offset);
    args.key_gain = ToC(view.key_balance()->gain);
  }
  kvfold_cache* wrapped = nullptr;
  EXPECT_EQ(kvfold_cache_wrap(&args, &wrapped), KVFOLD_OK) << kvfold_last_error();
  return {wrapped, kvfold_cache_free};
}

kvfold_attend_args ToC(const AttendArgs& args) {
  const std::optional<ExactTail>& tail = args.tail;
  return {.struct_size = sizeof(kvfold_attend_args),
          .queries = ToC(args.queries),
          .page_table = ToC(args.page_table),
          .seq_lens = ToC(args.seq_lens),
          .out = ToC(args.out),
          .lse = ToC(args.lse),
          .query_starts = ToC(args.query_starts),
          .tail_keys = tail ? ToC(tail->keys) : kvfold_tensor{},
          .tail_values = tail ? ToC(tail->values) : kvfold_tensor{},
          .tail_starts = tail ? ToC(tail->starts) : kvfold_tensor{},
          .sinks = ToC(args.sinks),
          .alibi = ToC(args.alibi),
          .scale = args.scale.value_or(0),
          .softcap = args.softcap.value_or(0),
          .window = args.window.value_or(0),
          .non_causal = !args.causal};
}

kvfold_context ToC(const Context& context) {
  return {.struct_size = sizeof(kvfold_context),
          .stream = context.stream,
          .workspace = ToC(context.workspace),
          .health = ToC(context.health),
          .threads = context.threads,
          .portable = context.portable};
}

Array RandomArray(const std::vector<int64_t>& shape, uint64_t seed) {
  Array array(DType::kF32, shape);
  std::vector<float> values(array.rows() * shape.back());
  Random(seed).Fill(values);
  array.WriteFloats(values);
  return array;
}

bool SameBytes(Array& a, Array& b) {
  a.Download();
  b.Download();
  return std::ranges::equal(a.bytes(), b.bytes()) && !IsPoison(a.bytes());
}

TEST(CCalls, AttendMatchesTheReferenceUnderEachOption) {
  const std::vector<AttendCase> cases = {
      {.sequences = {{40}, {7}}, .lse = false},
      {.cache = {.format = "fp8", .key_scales = {0.5, 2}, .value_scales = {3}},
       .sequences = {{70, 20}, {33, 1}},
       .scale = 0.05F,
       .window = 9,
       .softcap = 2,
       .sinks = true,
       .alibi = true,
       .strided = true},
      {.cache = {.format = "q8_0/turbo3", .arrangement = Arrangement::kSeparate},
       .sequences = {{50, 12}},
       .causal = false,
       .tail = Tail::kNewTokens,
       .portable = true},
      {.sequences = {{50, 1, 8}, {20, 2, 5}}, .tail = Tail::kOwnStarts, .threads = 1},
      {.cache = {.format = "turbo4", .key_offset = 10}, .sequences = {{40}}},
  };
  for (const AttendCase& c : cases) {
    AttendProblem problem(c);
    SCOPED_TRACE(problem.Label());
    ExpectOk(problem.context().Plan(problem.cache().view(), problem.args()));
    const CCache cache = ToC(problem.cache());
    const kvfold_attend_args args = ToC(problem.args());
    const kvfold_context context = ToC(problem.context().get());

    kvfold_attend_plan plan = {sizeof(plan), 0, {}};
    ASSERT_C_OK(kvfold_plan_attend(cache.get(), &args, &context, &plan));
    EXPECT_EQ(plan.kernel, problem.context().kernel());
    EXPECT_EQ(plan.workspace_bytes, context.workspace.shape[0]);
    ASSERT_C_OK(kvfold_attend(cache.get(), &args, &context));
    ExpectOk(problem.Check());
  }
}

TEST(CCalls, StoreAndLoadGiveTheSameBytesAndCountSaturation) {
  const CacheSpec spec = {.format = "fp8", .key_scales = {1e-6}};  // Every key is clipped.
  const std::vector<int64_t> shape = {3, spec.kv_heads, spec.head_dim};
  const Array k = RandomArray(shape, 1), v = RandomArray(shape, 2);
  const Array where = Array::OfInts({20, -1, 3}, DType::kI64);
  TestCache expected(spec, 2), actual(spec, 2);
  Array expected_k(DType::kF32, shape), expected_v(DType::kF32, shape);
  ExpectOk(Store(expected.view(), k.tensor(), v.tensor(), where.tensor()));
  ExpectOk(Load(expected.view(), where.tensor(), expected_k.tensor(), expected_v.tensor()));

  const CCache cache = ToC(actual);
  TestContext counters;
  const kvfold_context context = ToC(counters.get());
  const kvfold_tensor keys = ToC(k.tensor()), values = ToC(v.tensor()), slots = ToC(where.tensor());
  ASSERT_C_OK(kvfold_store(cache.get(), &keys, &values, &slots, &context));
  EXPECT_TRUE(SameBytes(actual.arrays()[0], expected.arrays()[0]));
  kvfold_health health = {};
  ASSERT_C_OK(kvfold_read_health(&context, &health));
  EXPECT_EQ(health.saturated_vectors, 2 * spec.kv_heads);
  ASSERT_C_OK(kvfold_check_faults(&health));

  Array actual_k(DType::kF32, shape), actual_v(DType::kF32, shape);
  const kvfold_tensor keys_out = ToC(actual_k.tensor()), values_out = ToC(actual_v.tensor());
  ASSERT_C_OK(kvfold_load(cache.get(), &slots, &keys_out, &values_out, nullptr));
  EXPECT_TRUE(SameBytes(actual_k, expected_k));
  EXPECT_TRUE(SameBytes(actual_v, expected_v));
}

TEST(CCalls, MergeGivesTheSameBytes) {
  const Array a = RandomArray({2, 3, 64}, 1), a_lse = RandomArray({2, 3}, 2);
  const Array b = RandomArray({2, 3, 64}, 3), b_lse = RandomArray({2, 3}, 4);
  Array expected(DType::kF16, {2, 3, 64}), expected_lse(DType::kF32, {2, 3});
  ExpectOk(Merge({a.tensor(), a_lse.tensor()}, {b.tensor(), b_lse.tensor()}, expected.tensor(),
                 expected_lse.tensor()));

  Array out(DType::kF16, {2, 3, 64}), lse(DType::kF32, {2, 3});
  const kvfold_merge_args args = {.struct_size = sizeof(args),
                                  .a_out = ToC(a.tensor()),
                                  .a_lse = ToC(a_lse.tensor()),
                                  .b_out = ToC(b.tensor()),
                                  .b_lse = ToC(b_lse.tensor()),
                                  .out = ToC(out.tensor()),
                                  .lse = ToC(lse.tensor())};
  ASSERT_C_OK(kvfold_merge(&args, nullptr));
  EXPECT_TRUE(SameBytes(out, expected));
  EXPECT_TRUE(SameBytes(lse, expected_lse));
}

TEST(CCalls, FitAndNoiseGiveTheSameNumbers) {
  constexpr int kTokens = 50, kDim = 64;
  const auto tensor = [](float* data, std::initializer_list<int64_t> shape) {
    return Tensor::Dense(data, DType::kF32, Device::Cpu(), shape);
  };
  std::vector<float> k(kTokens * kDim), q(k.size()), expected(2 * kDim), actual(2 * kDim);
  Random(1).Fill(k);
  Random(2).Fill(q, 3);
  const Tensor keys = tensor(k.data(), {kTokens, 1, kDim});
  const Tensor queries = tensor(q.data(), {kTokens, 1, kDim});
  const Tensor offset = tensor(expected.data(), {1, kDim});
  const Tensor gain = tensor(&expected[kDim], {1, kDim});
  ExpectOk(FitKeyBalance(keys, queries, offset, gain));
  const Format format = Format::Parse("q4_0").value();

  kvfold_balance_args args = {sizeof(args), ToC(keys), ToC(queries), {}, {}};
  float noise = 0;
  ASSERT_C_OK(kvfold_logit_noise("q4_0", &args, 0, &noise));
  EXPECT_EQ(noise, LogitNoise(format, keys, queries).value());
  args.key_offset = ToC(tensor(actual.data(), {1, kDim}));
  args.key_gain = ToC(tensor(&actual[kDim], {1, kDim}));
  ASSERT_C_OK(kvfold_fit_key_balance(&args));
  EXPECT_EQ(actual, expected);
  ASSERT_C_OK(kvfold_logit_noise("q4_0", &args, 2, &noise));
  EXPECT_EQ(noise, LogitNoise(format, keys, queries, KeyBalance{offset, gain}, 2).value());
}

TEST(CCalls, ABufferStartsZeroedAndCopiesAtAnOffset) {
  kvfold_buffer* buffer = nullptr;
  ASSERT_C_OK(kvfold_buffer_allocate(ToC(TestDevice()), 4, &buffer));
  std::string read = "???";
  ASSERT_C_OK(kvfold_buffer_write(buffer, 2, "x", 1));
  ASSERT_C_OK(kvfold_buffer_read(buffer, 1, read.data(), read.size()));
  EXPECT_EQ(read, std::string("\0x\0", 3));
  EXPECT_EQ(kvfold_buffer_write(buffer, 4, "x", 1), KVFOLD_INVALID_ARGUMENT);
  kvfold_buffer_free(buffer);
}

TEST(CCalls, TheDeviceNameIsCutToFit) {
  std::string name = "?????";
  ASSERT_C_OK(kvfold_device_name(ToC(TestDevice()), name.data(), 4));
  EXPECT_EQ(name, DeviceName(TestDevice()).value().substr(0, 3) + '\0' + '?');
}

}  // namespace
}  // namespace kvfold::test
