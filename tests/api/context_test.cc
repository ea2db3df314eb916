// Buffers, plans, health, and a machine with no usable GPU.
#include "kvfold/context.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string_view>
#include <utility>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kvfold/attend.h"
#include "kvfold/buffer.h"
#include "kvfold/store.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/refusal.h"

namespace kvfold::test {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST(Buffer, StartsZeroedAndAlignedAndCopiesAtAnOffset) {
  Buffer buffer = Buffer::Allocate(Device::Cpu(), 4).value();
  EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.data()) % 256, 0);
  ExpectOk(buffer.CopyFromHost({std::byte{7}}, 2));
  std::array<std::byte, 3> read = {std::byte{1}, std::byte{1}, std::byte{1}};
  ExpectOk(buffer.CopyToHost(absl::MakeSpan(read), 1));
  EXPECT_EQ(read, (std::array{std::byte{0}, std::byte{7}, std::byte{0}}));
}

TEST(Buffer, RefusesWhatLiesOutsideIt) {
  ExpectOk(CheckRefused(Buffer::Allocate(Device::Cpu(), -1).status(), "bytes"));
  Buffer buffer = Buffer::Allocate(Device::Cpu(), 4).value();
  std::array<std::byte, 2> two = {};
  for (const int64_t offset : {int64_t{-1}, int64_t{3}, std::numeric_limits<int64_t>::max()}) {
    ExpectOk(CheckRefused(buffer.CopyFromHost(two, offset), "offset"));
    ExpectOk(CheckRefused(buffer.CopyToHost(absl::MakeSpan(two), offset), "offset"));
  }
}

// The test's environment sets KVFOLD_PORTABLE=1.
TEST(Context, TheEnvironmentSetsTheDefaultOfPortable) { EXPECT_TRUE(Context{}.portable); }

TEST(Plan, NamesTheKernelAndAnEmptyBatchNeedsNothing) {
  AttendProblem problem({.sequences = {{40}}});
  EXPECT_NE(PlanAttend(problem.cache().view(), problem.args()).value().kernel, "");

  AttendProblem empty({});
  EXPECT_EQ(PlanAttend(empty.cache().view(), empty.args()).value().workspace_bytes, 0);
  ExpectOk(Attend(empty.cache().view(), empty.args(), {}));
}

TEST(Health, EachFaultNamesItsArgumentAlone) {
  ExpectOk(CheckFaults({.saturated_vectors = 5}));
  ExpectOk(CheckRefused(ReadHealth({}).status(), "health"));
  for (const auto& [fault, argument] : std::to_array<std::pair<uint64_t, std::string_view>>(
           {{Health::kBadSlot, "slots:"},
            {Health::kBadPage, "page_table:"},
            {Health::kBadLength, "seq_lens:"},
            {Health::kBadQueryStarts, "query_starts"},
            {Health::kBadScale, "key_scale"}})) {
    EXPECT_THAT(CheckFaults({.faults = fault}).message(), HasSubstr(argument));
    EXPECT_THAT(CheckFaults({.faults = ~fault}).message(), Not(HasSubstr(argument)));
  }
}

// The test's environment hides any GPU that the machine has.
TEST(NoGpu, EveryCudaCallSaysSoAndNoneFallsBack) {
  constexpr Device kGpu = Device::Cuda();
  Array memory(DType::kU8, {4096});
  const auto tensor = [&](int offset, DType dtype, std::initializer_list<int64_t> shape) {
    return Tensor::Dense(Advance(memory.tensor().data, offset), dtype, kGpu, shape);
  };
  const Tensor a = tensor(0, DType::kF32, {1, 1, 32});
  const Tensor b = tensor(256, DType::kF32, {1, 1, 32});
  const Tensor lse = tensor(512, DType::kF32, {1, 1});
  const Tensor ints = tensor(768, DType::kI32, {1});
  const CacheView cache =
      CacheView::Wrap(Format::Parse("f16").value(), tensor(1024, DType::kU8, {1, 1, 1, 128}), 32)
          .value();
  const AttendArgs args = {
      .queries = a, .page_table = tensor(768, DType::kI32, {1, 1}), .seq_lens = ints, .out = b};

  for (const absl::Status& status :
       {DeviceName(kGpu).status(), Buffer::Allocate(kGpu, 16).status(), Store(cache, a, b, ints),
        Load(cache, ints, a, b), PlanAttend(cache, args).status(), Attend(cache, args, {}),
        Merge({a, lse}, {b, lse}, a, {}),
        ReadHealth({.health = tensor(2048, DType::kI64, {2})}).status()}) {
    EXPECT_TRUE(absl::IsUnavailable(status)) << status;
    EXPECT_THAT(status.message(), testing::ContainsRegex("^device: .*(CUDA|GPU|driver)"));
  }
  ExpectOk(CheckUnwritten({&memory, 1}));
}

}  // namespace
}  // namespace kvfold::test
