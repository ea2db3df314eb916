// Prints the host microseconds of kvfold_store and kvfold_attend, on host_time.py's shapes.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kvfold/kvfold.h"

constexpr int kCalls = 200;
constexpr int kRounds = 51;
constexpr int kHeads = 4;
constexpr int kDim = 128;
constexpr int kPageSize = 16;
constexpr int kSlotBytes = 134;

static kvfold_device device;
static kvfold_buffer* last_buffer;

static void Check(kvfold_status status) {
  if (status == KVFOLD_OK) return;
  fprintf(stderr, "%s\n", kvfold_last_error());
  exit(1);
}

static void* Zeros(int64_t bytes) {
  Check(kvfold_buffer_allocate(device, bytes, &last_buffer));
  return kvfold_buffer_data(last_buffer);
}

static void WaitForDevice() {
  char byte;
  Check(kvfold_buffer_read(last_buffer, 0, &byte, 1));
}

static double Microseconds() {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

int main(int argc, char** argv) {
  device = argc > 1 && strcmp(argv[1], "cuda") == 0 ? 0 : KVFOLD_CPU;
  const kvfold_cache_args memory = {.struct_size = sizeof memory,
                                    .format = "turboquant_4bit_nc",
                                    .head_dim = kDim,
                                    .pages = kvfold_4d(Zeros(kPageSize * kSlotBytes), KVFOLD_U8,
                                                       device, 1, 1, kPageSize, kSlotBytes)};
  kvfold_cache* cache = nullptr;
  Check(kvfold_cache_wrap(&memory, &cache));
  const kvfold_tensor token = kvfold_3d(Zeros(2 * kDim), KVFOLD_F16, device, 1, 1, kDim);
  const kvfold_tensor slots = kvfold_1d(Zeros(4), KVFOLD_I32, device, 1);
  const kvfold_tensor seq_lens = kvfold_1d(Zeros(4), KVFOLD_I32, device, 1);
  const int32_t length = 1;
  Check(kvfold_buffer_write(last_buffer, 0, &length, sizeof length));
  const kvfold_attend_args args = {
      .struct_size = sizeof args,
      .queries = kvfold_3d(Zeros(2 * kHeads * kDim), KVFOLD_F16, device, 1, kHeads, kDim),
      .out = kvfold_3d(Zeros(2 * kHeads * kDim), KVFOLD_F16, device, 1, kHeads, kDim),
      .page_table = kvfold_2d(Zeros(4), KVFOLD_I32, device, 1, 1),
      .seq_lens = seq_lens};
  const kvfold_context context = {
      .struct_size = sizeof context,
      .workspace = kvfold_1d(Zeros(KVFOLD_MAX_WORKSPACE_BYTES), KVFOLD_U8, device,
                             KVFOLD_MAX_WORKSPACE_BYTES)};

  for (int attends = 0; attends < 2; ++attends) {
    for (int round = 0; round < kRounds; ++round) {
      WaitForDevice();
      const double start = Microseconds();
      for (int call = 0; call < kCalls; ++call) {
        Check(attends ? kvfold_attend(cache, &args, &context)
                      : kvfold_store(cache, &token, &token, &slots, &context));
      }
      printf("%f ", (Microseconds() - start) / kCalls);
    }
    printf("\n");
  }
  return 0;
}
