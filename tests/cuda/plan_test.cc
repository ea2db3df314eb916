#include "src/cuda/decode/plan.h"

#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <optional>
#include <random>
#include <set>

#include "gtest/gtest.h"
#include "kvfold/limits.h"
#include "src/cuda/decode/variants.h"
#include "src/cuda/device/divider.h"
#include "src/cuda/prefill/plan.h"
#include "src/cuda/store/params.h"

namespace kvfold::cuda {
namespace {

constexpr int kKiB = 1024;
constexpr Gpu kH100 = {132, 227 * kKiB, 90, true, false};
// One of each architecture of the fat build, from the smallest to the largest, and a portable H100.
constexpr auto kGpus = std::to_array<Gpu>({{108, 163 * kKiB, 80, false, false},
                                           {84, 99 * kKiB, 86, false, false},
                                           {4, 163 * kKiB, 87, false, false},
                                           {142, 99 * kKiB, 89, false, false},
                                           kH100,
                                           {132, 227 * kKiB, 90, true, true},
                                           {148, 227 * kKiB, 100, false, false},
                                           {160, 227 * kKiB, 103, false, false},
                                           {20, 227 * kKiB, 110, false, false},
                                           {188, 99 * kKiB, 120, false, false},
                                           {48, 99 * kKiB, 121, false, false}});

struct Shape {
  int key;
  int value;
  int dim = 128;
  int kv_heads = 8;
  int group = 4;
  int page_size = 16;
  bool token_major = false;
  int batch = 32;
  int queries = 1;
};

// Planners look at addresses, and never through them.
AttendCall MakeCall(const Shape& shape) {
  alignas(16) static std::array<uint8_t, 2048> memory;
  static const int32_t kStarts = 0;
  const Layout key = MakeLayout(kCodecTable[shape.key], shape.dim);
  const Layout value = MakeLayout(kCodecTable[shape.value], shape.dim);
  const int slot = (key.bytes + value.bytes + 1) / 2 * 2;
  const auto side = [&](int offset, const Layout& layout, int codec) {
    return Side{.data = memory.data() + offset,
                .page_stride = int64_t{slot} * shape.page_size * shape.kv_heads,
                .head_stride = shape.token_major ? slot : slot * shape.page_size,
                .token_stride = shape.token_major ? slot * shape.kv_heads : slot,
                .scales = nullptr,
                .scale_stride = 0,
                .layout = layout,
                .codec = codec};
  };
  AttendCall call = {};
  call.cache = {side(0, key, shape.key),
                side(key.bytes, value, shape.value),
                Balance{},
                1 << 20,
                shape.kv_heads,
                shape.page_size,
                shape.dim,
                slot};
  call.query_starts = shape.queries > 1 ? &kStarts : nullptr;
  call.batch = shape.batch;
  call.tokens = shape.batch * shape.queries;
  call.query_heads = shape.kv_heads * shape.group;
  call.capacity = kMaxSequenceLength;
  call.window = kNoWindow;
  return call;
}

template <typename Use>
void ForEachPair(Use use) {
  for (int key = 0; key < std::ssize(kCodecTable); ++key) {
    for (int value = 0; value < std::ssize(kCodecTable); ++value) {
      if (kCodecTable[key].sides != Sides::kValues && kCodecTable[value].sides != Sides::kKeys) {
        use(key, value);
      }
    }
  }
}

testing::AssertionResult Fits(const Shape& shape, const Gpu& gpu) {
  const AttendCall call = MakeCall(shape);
  const std::optional<PrefillPlan> prefill = PlanPrefill(call, gpu);
  const DecodePlan decode =
      PlanDecode(call, prefill ? prefill->params.max_decode_queries : call.tokens, gpu);
  const auto fits = [&](const auto& plan) {
    return plan.launch.blocks > 0 && plan.launch.shared_bytes <= gpu.shared_bytes &&
           plan.params.WorkspaceBytes() <= kMaxWorkspaceBytes;
  };
  if (fits(decode) && decode.launch.warps <= kVariants[decode.variant].MaxWarps(gpu.code_arch) &&
      (!prefill || fits(*prefill))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << kCodecTable[shape.key].name << "/" << kCodecTable[shape.value].name
         << " D=" << shape.dim << " on sm_" << gpu.code_arch << ": " << decode.Name() << " takes "
         << decode.launch.shared_bytes;
}

TEST(Plans, FitEveryArchitecture) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  const auto pick = [&](std::initializer_list<int> choices) {
    return choices.begin()[random() % choices.size()];
  };
  ForEachPair([&](int key, int value) {
    for (const Gpu& gpu : kGpus) {
      for (const int dim : {32, 64, 80, 127, 128, 192, 256, 257, 511, 512}) {
        for (int draw = 0; draw < 8; ++draw) {
          ASSERT_TRUE(
              Fits({key, value, dim, pick({1, 3, 8, 32, 64}), pick({1, 4, 7, 16}),
                    pick({1, 16, 24, 256}), draw % 2 == 0, pick({1, 32, 1000}), pick({1, 4, 1000})},
                   gpu));
        }
      }
    }
  });
}

TEST(Plans, EveryDecodeBlockFitsTheRegisterFile) {
  for (const Variant& variant : kVariants) {
    for (const Gpu& gpu : kGpus) {
      const int arch = gpu.code_arch;
      EXPECT_LE(variant.MaxWarps(arch) * 32 * variant.MaxRegisters(arch), 64 * 1024);
    }
  }
}

TEST(Plans, ReachEveryDecodeKernel) {
  std::set<int> reached;
  for (const Variant& variant : kVariants) {
    const bool any = variant.key == kAnyCodec;
    const Shape shape = {.key = any ? RowOf("f16") : variant.key,
                         .value = any ? RowOf("f16") : variant.value,
                         .dim = variant.dim,
                         .group = variant.Columns()};
    reached.insert(PlanDecode(MakeCall(shape), 1, kH100).variant);
  }
  EXPECT_EQ(reached.size(), kVariants.size());
}

TEST(Plans, LongChunksOfEveryPairUseWgmmaOnAnH100) {
  ForEachPair([](int key, int value) {
    for (const int dim : {64, 128, 256}) {
      const std::optional<PrefillPlan> plan =
          PlanPrefill(MakeCall({.key = key, .value = value, .dim = dim, .queries = 512}), kH100);
      ASSERT_TRUE(plan.has_value()) << key << "/" << value << " D=" << dim;
      EXPECT_TRUE(kPrefillShapes[plan->shape].warpgroups);
    }
  });
}

TEST(Plans, PortableAvoidsBulkCopiesAndWgmma) {
  Gpu portable = kH100;
  portable.portable = true;
  const AttendCall call =
      MakeCall({.key = RowOf("mse4"), .value = RowOf("minmax4"), .queries = 512});
  EXPECT_TRUE(PlanDecode(call, 8, kH100).params.tiles.IsBulk());
  EXPECT_FALSE(PlanDecode(call, 8, portable).params.tiles.IsBulk());
  const PrefillPlan prefill = PlanPrefill(call, portable).value();
  EXPECT_FALSE(kPrefillShapes[prefill.shape].warpgroups);
}

TEST(StoreCells, HoldOneThresholdAtMost) {
  for (int codec = 0; codec < std::ssize(kCodecTable); ++codec) {
    if (!IsRotated(kCodecTable[codec].family)) continue;
    for (int dim = kMinHeadDim; dim <= kMaxHeadDim; dim *= 2) {
      StoreCall call = {};
      call.cache = MakeCall({.key = codec, .value = RowOf("f16"), .dim = dim}).cache;
      EXPECT_EQ(std::popcount(PlanStore(call, nullptr).key_cells.cells_with_threshold),
                (1 << kCodecTable[codec].bits) - 1)
          << kCodecTable[codec].name << " D=" << dim;
    }
  }
}

TEST(Divider, IsExactAroundMultiples) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (const int divisor :
       {1, 2, 3, 7, 16, 132, 784, 65537, kMaxSequenceLength - 1, kMaxSequenceLength}) {
    const int top = kLargest / divisor * divisor;
    for (const int x : {0, divisor - 1, divisor, top - 1, top, kLargest}) {
      EXPECT_EQ(Divider(divisor).Divide(x), x / divisor) << x << " / " << divisor;
    }
  }
}

}  // namespace
}  // namespace kvfold::cuda
