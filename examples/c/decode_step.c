// Stores three tokens in a 4-bit cache and attends to them, in memory of its own on the CPU.
#include <stdio.h>
#include <stdlib.h>

#include "kvfold/kvfold.h"

constexpr int kPages = 4;
constexpr int kPageSize = 16;
constexpr int kDim = 128;
constexpr int kTokens = 3;

static void Check(kvfold_status status) {
  if (status == KVFOLD_OK) return;
  fprintf(stderr, "%s\n", kvfold_last_error());
  exit(1);
}

int main() {
  kvfold_format_info format = {.struct_size = sizeof(format)};
  Check(kvfold_describe_format("turboquant_4bit_nc", kDim, &format));
  void* pages = calloc(kPages * kPageSize, format.slot_bytes);
  const kvfold_cache_args layout = {
      .struct_size = sizeof(layout),
      .format = format.name,
      .head_dim = kDim,
      .pages = kvfold_4d(pages, KVFOLD_U8, KVFOLD_CPU, kPages, 1, kPageSize, format.slot_bytes)};
  kvfold_cache* cache;
  Check(kvfold_cache_wrap(&layout, &cache));

  // Token i has the key 20 along axis i, and the value i + 1 everywhere. They go into page 2.
  float k[kTokens][kDim] = {}, v[kTokens][kDim];
  for (int token = 0; token < kTokens; ++token) {
    k[token][token] = 20;
    for (int i = 0; i < kDim; ++i) v[token][i] = (float)(token + 1);
  }
  const int32_t where[kTokens] = {32, 33, 34};
  const kvfold_tensor keys = kvfold_3d(k, KVFOLD_F32, KVFOLD_CPU, kTokens, 1, kDim);
  const kvfold_tensor values = kvfold_3d(v, KVFOLD_F32, KVFOLD_CPU, kTokens, 1, kDim);
  const kvfold_tensor slots = kvfold_1d(where, KVFOLD_I32, KVFOLD_CPU, kTokens);
  Check(kvfold_store(cache, &keys, &values, &slots, nullptr));

  // The query is the second key, so attention should find the second value.
  const int32_t page = 2, length = kTokens;
  float out[kDim] = {};
  const kvfold_attend_args args = {.struct_size = sizeof(args),
                                   .queries = kvfold_3d(k[1], KVFOLD_F32, KVFOLD_CPU, 1, 1, kDim),
                                   .page_table = kvfold_2d(&page, KVFOLD_I32, KVFOLD_CPU, 1, 1),
                                   .seq_lens = kvfold_1d(&length, KVFOLD_I32, KVFOLD_CPU, 1),
                                   .out = kvfold_3d(out, KVFOLD_F32, KVFOLD_CPU, 1, 1, kDim)};
  kvfold_attend_plan plan = {.struct_size = sizeof(plan)};
  Check(kvfold_plan_attend(cache, &args, nullptr, &plan));
  void* scratch = malloc(plan.workspace_bytes);
  const kvfold_context context = {
      .struct_size = sizeof(context),
      .workspace = kvfold_1d(scratch, KVFOLD_U8, KVFOLD_CPU, plan.workspace_bytes)};
  Check(kvfold_attend(cache, &args, &context));

  printf("kvfold %s: %.3f, by %s\n", kvfold_version(), out[0], plan.kernel);
  kvfold_cache_free(cache);
  free(scratch);
  free(pages);
  return out[0] > 1.999F && out[0] < 2.001F ? 0 : 1;
}
