// Attention on every format, model shape, memory layout and kind of batch.
#include <array>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kvfold/attend.h"
#include "tests/backend/cases.h"
#include "tests/support/attend_problem.h"
#include "tests/support/harness.h"
#include "tests/support/random.h"

namespace kvfold::test {
namespace {

using Shapes = StepTest;
KVFOLD_FOR_ALL_STEPS(Shapes);
// The tail has no bytes in the cache, so some details cannot matter to it.
using CacheShapes = StepTest;
KVFOLD_FOR_CACHED_STEPS(CacheShapes);

TEST_P(Shapes, EveryPair) {
  for (const std::string& format : AllFormats()) {
    ExpectOk(TestAttend(Case({.format = format}, {90, 19})));
  }
}

TEST_P(Shapes, PortableKernels) {
  for (const std::string& format : CoveringFormats()) {
    AttendCase c = Case({.format = format}, {150, 19});
    c.portable = true;
    ExpectOk(TestAttend(c));
  }
}

TEST_P(CacheShapes, HeadDims) {
  for (const std::string& format : CoveringFormats()) {
    for (const int dim : kHeadDims) {
      ExpectOk(TestAttend(Case({.format = format, .head_dim = dim, .kv_heads = 1}, {50, 9})));
    }
  }
}

TEST_P(CacheShapes, Arrangements) {
  for (int i = 0; const std::string& format : CoveringFormats()) {
    for (const Arrangement arrangement : AllArrangements()) {
      AttendCase c = Case({.format = format, .arrangement = arrangement}, {50, 9});
      c.portable = ++i % 3 == 0;
      ExpectOk(TestAttend(c));
    }
  }
}

// The last two hold a whole sequence, as ggml's streams do.
TEST_P(CacheShapes, PageSizes) {
  for (int i = 0; const int page_size : {1, 2, 3, 8, 15, 17, 24, 32, 64, 100, 150, 4096}) {
    for (const Arrangement arrangement :
         {Arrangement::kHeadMajor, Arrangement::kTokenMajor, Arrangement::kSeparate}) {
      ExpectOk(TestAttend(Case({.format = Cycle(PopularFormats(), i++),
                                .page_size = page_size,
                                .arrangement = arrangement},
                               {150, 33})));
    }
  }
}

TEST_P(Shapes, HeadRatios) {
  for (int i = 0; const int group : {1, 2, 3, 5, 6, 7, 8, 9, 12, 16, 17, 33, 71, 128}) {
    AttendCase c = Case({.format = Cycle(PopularFormats(), i), .kv_heads = 1 + i % 3}, {45, 3});
    c.group = group;
    ExpectOk(TestAttend(c));
    ++i;
  }
}

struct Model {
  const char* name;
  int query_heads;
  int kv_heads;
  int head_dim;
  int page_size = 16;
  std::optional<int> window = {};
  std::optional<float> softcap = {};
  bool sinks = false;
};

constexpr auto kModels = std::to_array<Model>({
    {"Llama 3 8B", 32, 8, 128},
    {"Llama 3 70B", 64, 8, 128},
    {"Llama 3 70B on 8 GPUs", 8, 1, 128},
    {"Qwen3-30B-A3B", 32, 4, 128},
    {"Qwen2.5-7B", 28, 4, 128},
    {"Qwen3.6-27B", 24, 4, 256, 528},
    {"Gemma 2 27B", 32, 16, 128, 16, 4096, 50.0F},
    {"Gemma 4 31B, local", 32, 16, 256, 16, 1024},
    {"Gemma 4 31B, global", 32, 4, 512},
    {"gpt-oss, local", 64, 8, 64, 16, 128, {}, true},
    {"gpt-oss, global", 64, 8, 64, 16, {}, {}, true},
    {"Phi-2", 32, 32, 80},
    {"Phi-3-mini", 32, 32, 96},
    {"GLM-4.5", 96, 8, 128},
});

TEST_P(Shapes, Models) {
  for (int i = static_cast<int>(GetParam()); const Model& model : kModels) {
    for (const std::string& format :
         {std::string("turboquant_k8v4"), Cycle(PopularFormats(), i++)}) {
      AttendCase c = Case({.format = format,
                           .head_dim = model.head_dim,
                           .kv_heads = model.kv_heads,
                           .page_size = model.page_size},
                          {model.sinks ? 170 : 41, 2});
      c.group = model.query_heads / model.kv_heads;
      c.window = model.window;
      c.softcap = model.softcap;
      c.sinks = model.sinks;
      ExpectOk(Labelled(model.name, TestAttend(c)));
    }
  }
}

TEST_P(Shapes, TypesAndStridesOfRows) {
  for (int i = 0; const DType query_type : kFloatTypes) {
    for (const DType out_type : kFloatTypes) {
      for (const bool strided : {false, true}) {
        AttendCase c = Case({.format = Cycle(PopularFormats(), i)}, {70, 5});
        c.query_type = query_type;
        c.out_type = out_type;
        c.tail_type = Cycle(kFloatTypes, i);
        c.strided = strided;
        c.lse = ++i % 5 != 0;
        ExpectOk(TestAttend(c));
      }
    }
  }
}

TEST_P(Shapes, LengthsAroundTiles) {
  for (const std::string format : {"turboquant_k8v4", "turboquant_3bit_nc", "bf16"}) {
    ExpectOk(TestAttend(Case({.format = format, .kv_heads = 1},
                             {255, 256, 257, 1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 128})));
  }
}

TEST_P(Shapes, BatchesOfHundreds) {
  Random random(1);
  for (const int batch : {257, 700}) {
    std::vector<int> lengths(batch, 40);
    for (int i = 1; i < batch; ++i) lengths[i] = random.Int(0, random.OneIn(20) ? 100 : 12);
    AttendCase c = Case({.head_dim = 64, .kv_heads = batch == 257 ? 3 : 1}, lengths);
    c.group = 2;
    ExpectOk(TestAttend(c));
  }
}

TEST_P(Shapes, OneLongAmongManyShort) {
  for (int i = 0; const int place : {0, 20, 40}) {
    std::vector<int> lengths(41, 11);
    lengths[place] = 3001;
    AttendCase c = Case({.format = Cycle(PopularFormats(), ++i), .kv_heads = 1}, lengths);
    c.distinct_pages = 60;
    c.threads = i * i;
    ExpectOk(TestAttend(c));
  }
}

// Engines size the table for their longest context, and a plan sees only its shape.
TEST_P(Shapes, PageTableMuchWiderThanNeeded) {
  AttendCase c = Case({}, {100, 3});
  c.spare_columns = 60'000;
  ExpectOk(TestAttend(c));
}

// All layers exist before any runs, and they share a workspace, as in an engine.
TEST_P(Shapes, LayersMixPackedAndPlainFormats) {
  std::list<AttendProblem> layers;
  Array* workspace = nullptr;
  for (const std::string format :
       {"bf16", "turboquant_4bit_nc", "turboquant_k8v4", "fp8", "f16/turbo3", "bf16"}) {
    AttendCase c = Case({.format = format}, {60, 21});
    c.seed = layers.size();
    AttendProblem& layer = layers.emplace_back(c);
    RequireOk(layer.context().Plan(layer.cache().view(), layer.args()));
    Array& own = layer.context().workspace();
    if (workspace == nullptr || own.bytes().size() > workspace->bytes().size()) workspace = &own;
  }
  for (AttendProblem& layer : layers) {
    layer.context().get().workspace = workspace->tensor();
    ExpectOk(Attend(layer.cache().view(), layer.args(), layer.context().get()));
  }
  for (AttendProblem& layer : layers) ExpectOk(layer.Check());
}

}  // namespace
}  // namespace kvfold::test
