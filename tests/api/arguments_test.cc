// Each bad argument gets a status that names it, before any byte is written.
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "kvfold/attend.h"
#include "kvfold/cache_view.h"
#include "kvfold/limits.h"
#include "kvfold/store.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/refusal.h"
#include "tests/support/store_problem.h"

namespace kvfold::test {
namespace {

enum Traits : uint8_t {
  kInput = 0,
  kOutput = 1,     // Its elements may not overlap.
  kSetsRows = 2,   // Other arguments must follow its first axis,
  kSetsShape = 4,  // or all of its axes.
};

// Every way to break a tensor that is right.
template <typename Void>
auto BrokenCopies(const BasicTensor<Void>& right, int traits) {
  std::vector<std::pair<std::string, BasicTensor<Void>>> copies;
  const auto add = [&](const std::string& fault) -> BasicTensor<Void>& {
    return copies.emplace_back(fault, right).second;
  };
  add("device").device = Device::Cuda();
  add("dtype").dtype = right.dtype == DType::kU8 ? DType::kF16 : DType::kU8;
  add("null").data = nullptr;
  for (const int rank : {-1, right.rank - 1, right.rank + 1, 100}) add("rank").rank = rank;
  if (right.dtype != DType::kU8) add("alignment").data = Advance(right.data, 1);
  add("last stride").strides[right.rank - 1] = 2;
  for (int axis = 0; axis < right.rank; ++axis) {
    const std::string of_axis = " of axis " + std::to_string(axis);
    add("negative size" + of_axis).shape[axis] = -1;
    add("huge size" + of_axis).shape[axis] = std::numeric_limits<int64_t>::max();
    add("negative stride" + of_axis).strides[axis] *= -1;
    add("huge stride" + of_axis).strides[axis] = std::numeric_limits<int64_t>::max() / 2;
    if ((traits & kOutput) != 0) add("short stride" + of_axis).strides[axis] -= 1;
    if ((traits & kSetsShape) != 0 || (axis == 0 && (traits & kSetsRows) != 0)) continue;
    add("large size" + of_axis).shape[axis] += 1;
    add("small size" + of_axis).shape[axis] -= 1;
  }
  return copies;
}

// A call that is right until one of the arguments that it refers to is changed.
class Call {
 public:
  explicit Call(std::function<absl::Status()> call, std::vector<std::span<Array>> outputs = {})
      : call_(std::move(call)), outputs_(std::move(outputs)) {}

  template <typename Argument, typename Value>
  void ExpectRefuses(std::string_view name, Argument& argument, const Value& bad,
                     std::string_view fault = "a bad value") {
    const Argument right = std::exchange(argument, bad);
    absl::Status status = CheckRefused(call_(), name);
    for (const std::span<Array> arrays : outputs_) status.Update(CheckUnwritten(arrays));
    ExpectOk(Labelled(fault, status));
    argument = right;
  }

  template <typename Void>
  void ExpectChecks(std::string_view name, BasicTensor<Void>& tensor, int traits = kInput) {
    for (const auto& [fault, broken] : BrokenCopies(tensor, traits)) {
      ExpectRefuses(name, tensor, broken, fault);
    }
  }

  // This last step shows that each refusal was due to its one change.
  void ExpectChecksContextAndThenWorks(Context& context) {
    ExpectChecks("health", *context.health, kOutput);
    ExpectRefuses("threads", context.threads, -1);
    ExpectOk(call_());
  }

 private:
  std::function<absl::Status()> call_;
  std::vector<std::span<Array>> outputs_;
};

template <typename Void>
BasicTensor<Void> WithSize(BasicTensor<Void> tensor, int axis, int64_t size) {
  tensor.shape[axis] = size;
  return tensor;
}

template <typename Void>
BasicTensor<Void> WithType(BasicTensor<Void> tensor, DType dtype) {
  tensor.dtype = dtype;
  return tensor;
}

TEST(Arguments, OfWrapWithSlots) {
  TestCache cache({}, 3);
  Tensor pages = cache.arrays()[0].tensor();
  int head_dim = 128;
  const auto wrap = [&] { return CacheView::Wrap(cache.format(), pages, head_dim).status(); };
  Call call(wrap);
  for (const auto& [fault, broken] : BrokenCopies(pages, kOutput | kSetsShape)) {
    // The cache is what sets a call's device.
    if (fault != "device") call.ExpectRefuses("pages", pages, broken, fault);
  }
  for (int axis = 0; axis < 4; ++axis) call.ExpectRefuses("pages", pages, WithSize(pages, axis, 0));
  call.ExpectRefuses("pages", pages, WithSize(pages, 3, 195));
  call.ExpectRefuses("pages", pages, WithSize(pages, 0, kMaxPages + 1));
  for (const auto& [heads, page_size] :
       {std::pair{kMaxHeads + 1, 1}, {1, kMaxSequenceLength + 1}}) {
    call.ExpectRefuses(
        "pages", pages,
        Tensor::Dense(pages.data, DType::kU8, pages.device, {1, heads, page_size, 196}));
  }
  call.ExpectRefuses("pages", head_dim, 64);
  for (const int bad : {-1, 0, kMinHeadDim - 1, kMaxHeadDim + 1})
    call.ExpectRefuses("head_dim", head_dim, bad);
  ExpectOk(wrap());
}

TEST(Arguments, OfWrapWithKeysAndValues) {
  TestCache cache({.format = "turbo3", .arrangement = Arrangement::kSeparate}, 3);
  Tensor keys = cache.arrays()[0].tensor();
  Tensor values = cache.arrays()[1].tensor();
  const auto wrap = [&] { return CacheView::Wrap(cache.format(), keys, values, 128).status(); };
  Call call(wrap);
  call.ExpectChecks("values", values, kOutput);
  call.ExpectRefuses("values", values, keys);
  call.ExpectRefuses("keys", keys, WithSize(keys, 3, 49));
  call.ExpectRefuses("keys", keys, WithType(keys, DType::kF16));
  ExpectOk(wrap());
}

TEST(Arguments, OfWithScales) {
  const TestCache fp8({.format = "fp8", .kv_heads = 3}, 1);
  const Array scales = Array::OfFloats({1, 2, 3});
  ConstTensor key_scale = scales.tensor();
  ConstTensor value_scale = scales.tensor();
  const auto scale = [&] { return fp8.view().WithScales(key_scale, value_scale).status(); };
  Call call(scale);
  call.ExpectChecks("key_scale", key_scale);
  call.ExpectChecks("value_scale", value_scale);
  ExpectOk(scale());

  const TestCache k8v4({.kv_heads = 3}, 1);
  ExpectOk(CheckRefused(k8v4.view().WithScales(key_scale, value_scale).status(), "value_scale"));
}

TEST(Arguments, OfWithKeyBalance) {
  const TestCache cache({.kv_heads = 3, .key_offset = 1}, 1);
  KeyBalance balance = cache.view().key_balance().value();
  const auto apply = [&] { return cache.view().WithKeyBalance(balance).status(); };
  Call call(apply);
  call.ExpectChecks("key_balance.offset", balance.offset);
  call.ExpectChecks("key_balance.gain", balance.gain);
  ConstTensor repeated = balance.gain;
  repeated.strides[0] = 0;
  call.ExpectRefuses("key_balance.gain", balance.gain, repeated);
  ExpectOk(apply());
}

TEST(Arguments, OfStore) {
  StoreProblem problem({});
  ConstTensor keys = problem.inputs().tensor(Part::kKey);
  ConstTensor values = problem.inputs().tensor(Part::kValue);
  ConstTensor slots = problem.slot_tensor();
  Context& context = problem.context().get();
  Call call([&] { return Store(problem.cache().view(), keys, values, slots, context); },
            {problem.cache().arrays()});
  call.ExpectChecks("keys", keys);
  call.ExpectChecks("values", values);
  call.ExpectChecks("slots", slots, kSetsRows);
  call.ExpectRefuses("values", values, WithType(values, DType::kF16));
  call.ExpectRefuses("slots", slots, WithSize(slots, 0, kMaxTokensPerCall + 1));
  call.ExpectChecksContextAndThenWorks(context);
}

TEST(Arguments, OfLoad) {
  StoreProblem problem({});
  Tensor keys = problem.loaded().tensor(Part::kKey);
  Tensor values = problem.loaded().tensor(Part::kValue);
  ConstTensor slots = problem.slot_tensor();
  Context& context = problem.context().get();
  Call call([&] { return Load(problem.cache().view(), slots, keys, values, context); },
            {problem.loaded().arrays()});
  call.ExpectChecks("keys", keys, kOutput);
  call.ExpectChecks("values", values, kOutput);
  call.ExpectChecks("slots", slots, kSetsRows);
  call.ExpectRefuses("keys", keys, WithType(keys, DType::kF16));
  call.ExpectRefuses("values", values, keys);
  call.ExpectChecksContextAndThenWorks(context);
}

TEST(Arguments, OfAttend) {
  AttendProblem problem({.sequences = {{70, 3, 5}, {20, 2, 4}},
                         .sinks = true,
                         .alibi = true,
                         .tail = Tail::kOwnStarts});
  AttendArgs args = problem.args();
  RequireOk(problem.context().Plan(problem.cache().view(), args));
  Context& context = problem.context().get();
  Call call([&] { return Attend(problem.cache().view(), args, context); },
            {{&problem.out(), 1}, {&problem.lse(), 1}, {&problem.context().workspace(), 1}});
  call.ExpectChecks("queries", args.queries, kSetsRows);
  call.ExpectChecks("page_table", args.page_table, kSetsShape);
  call.ExpectChecks("seq_lens", args.seq_lens, kSetsRows);
  call.ExpectChecks("out", args.out, kOutput);
  call.ExpectChecks("lse", *args.lse, kOutput);
  call.ExpectChecks("query_starts", *args.query_starts);
  call.ExpectChecks("sinks", *args.sinks);
  call.ExpectChecks("alibi", *args.alibi);
  call.ExpectChecks("tail.keys", args.tail->keys, kSetsRows);
  call.ExpectChecks("tail.values", args.tail->values);
  call.ExpectChecks("tail.starts", *args.tail->starts);

  call.ExpectRefuses("queries", args.query_starts, std::nullopt);
  call.ExpectRefuses("queries", args.queries, WithSize(args.queries, 0, kMaxTokensPerCall + 1));
  call.ExpectRefuses("queries", args.queries, WithSize(args.queries, 1, kMaxHeads + 2));
  call.ExpectRefuses("seq_lens", args.seq_lens, WithSize(args.seq_lens, 0, kMaxBatch + 1));
  call.ExpectRefuses("page_table", args.page_table, WithSize(args.page_table, 0, 1));
  call.ExpectRefuses("page_table", args.page_table, WithType(args.page_table, DType::kI64));
  call.ExpectRefuses("out", args.out.data, const_cast<void*>(args.queries.data));
  call.ExpectRefuses("tail.keys", args.tail->starts, std::nullopt);
  call.ExpectRefuses("tail.values", args.tail->values, WithType(args.tail->values, DType::kF16));
  for (const float bad : {INFINITY, NAN}) call.ExpectRefuses("scale", args.scale, bad);
  for (const float bad : {0.0F, -1.0F, INFINITY, NAN})
    call.ExpectRefuses("softcap", args.softcap, bad);
  for (const int bad : {0, -1}) call.ExpectRefuses("window", args.window, bad);

  Tensor& workspace = *context.workspace;
  call.ExpectChecks("workspace", workspace, kOutput | kSetsShape);
  call.ExpectRefuses("workspace", workspace, WithSize(workspace, 0, workspace.shape[0] - 1));
  call.ExpectRefuses("workspace", workspace, Slice(workspace, 0, -8, workspace.shape[0]));
  call.ExpectRefuses("workspace", context.workspace, std::nullopt);
  call.ExpectChecksContextAndThenWorks(context);
}

TEST(Arguments, AttendAsksForThePlansWorkspace) {
  AttendProblem problem({.sequences = {{70, 3}}});
  RequireOk(problem.context().Plan(problem.cache().view(), problem.args()));
  Context context = problem.context().get();
  const Tensor planned = *std::exchange(context.workspace, std::nullopt);
  std::vector<int64_t> requests;
  context.allocate_workspace = [&](int64_t bytes) {
    requests.push_back(bytes);
    return planned;
  };
  ExpectOk(Attend(problem.cache().view(), problem.args(), context));
  EXPECT_EQ(requests, std::vector{planned.shape[0]});
}

TEST(Arguments, OfMerge) {
  std::vector<Array> arrays;
  for (int i = 0; i < 3; ++i) {
    arrays.push_back(Array(DType::kF16, {3, 2, 64}));
    arrays.push_back(Array(DType::kF32, {3, 2}));
  }
  Partial a = {arrays[0].tensor(), arrays[1].tensor()};
  Partial b = {arrays[2].tensor(), arrays[3].tensor()};
  Tensor out = arrays[4].tensor();
  Tensor lse = arrays[5].tensor();
  for (int i = 0; i < 4; ++i) arrays[i].Fill(0);
  TestContext context;
  Call call([&] { return Merge(a, b, out, lse, context.get()); }, {std::span(arrays).last(2)});
  call.ExpectRefuses("a.out", a.out, WithType(a.out, DType::kI32));
  call.ExpectRefuses("a.out", a.out, WithSize(a.out, 2, kMaxHeadDim + 1));
  call.ExpectChecks("a.lse", a.lse);
  call.ExpectChecks("b.out", b.out);
  call.ExpectChecks("b.lse", b.lse);
  call.ExpectChecks("out", out, kOutput);
  call.ExpectChecks("lse", lse, kOutput);
  call.ExpectChecksContextAndThenWorks(context.get());
}

}  // namespace
}  // namespace kvfold::test
