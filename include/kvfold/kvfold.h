// The C interface of libkvfold.so. It compiles as C99 and as C++.
//
// Structs that begin with struct_size gain fields in later releases. Zero one, set struct_size to
// its sizeof, and fill in what you need: zero always means the default.
#ifndef KVFOLD_KVFOLD_H_
#define KVFOLD_KVFOLD_H_

#include <stddef.h>
#include <stdint.h>

#define KVFOLD_VERSION "0.1.0"

// Calls refuse sizes beyond these.
#define KVFOLD_MIN_HEAD_DIM 32
#define KVFOLD_MAX_HEAD_DIM 512
#define KVFOLD_MAX_HEADS 1024
#define KVFOLD_MAX_BATCH (1 << 16)
#define KVFOLD_MAX_TOKENS_PER_CALL (1 << 20)
#define KVFOLD_MAX_SEQUENCE_LENGTH (1 << 24)
#define KVFOLD_MAX_PAGES INT32_MAX
#define KVFOLD_MAX_WORKSPACE_BYTES (128 << 20)  // No plan asks for more.

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)
// NOLINTBEGIN(modernize-use-using)

// The KVFOLD_VERSION of the library that is loaded.
const char* kvfold_version(void);

// ---- Errors ----

typedef int32_t kvfold_status;
enum {
  KVFOLD_OK = 0,
  KVFOLD_INVALID_ARGUMENT = 1,
  KVFOLD_UNAVAILABLE = 2,  // No driver, or a GPU that kvfold cannot use.
  KVFOLD_OUT_OF_MEMORY = 3,
  KVFOLD_INTERNAL = 4,  // CUDA or the system failed.
};

// Why this thread's last failed call failed. It starts with the name of the argument at fault.
const char* kvfold_last_error(void);

// ---- Tensors ----

typedef int32_t kvfold_dtype;
enum { KVFOLD_F16 = 1, KVFOLD_BF16, KVFOLD_F32, KVFOLD_I32, KVFOLD_I64, KVFOLD_U8 };

// KVFOLD_CPU, or the index of a CUDA device.
typedef int32_t kvfold_device;
enum { KVFOLD_CPU = -1 };

// Describes memory that the caller owns. A zeroed tensor is one that is left out.
typedef struct kvfold_tensor {
  void* data;
  kvfold_dtype dtype;
  kvfold_device device;
  int64_t rank;
  int64_t shape[4];
  int64_t strides[4];  // In elements. The last one in use must be 1.
} kvfold_tensor;

// Row-major tensors with no gaps. Calls write only to the tensors that are their outputs.
static inline kvfold_tensor kvfold_1d(const void* data, kvfold_dtype dtype, kvfold_device device,
                                      int64_t a) {
  kvfold_tensor tensor = {(void*)data, dtype, device, 1, {a}, {1}};  // NOLINT(google-*)
  return tensor;
}
static inline kvfold_tensor kvfold_2d(const void* data, kvfold_dtype dtype, kvfold_device device,
                                      int64_t a, int64_t b) {
  kvfold_tensor tensor = {(void*)data, dtype, device, 2, {a, b}, {b, 1}};  // NOLINT(google-*)
  return tensor;
}
static inline kvfold_tensor kvfold_3d(const void* data, kvfold_dtype dtype, kvfold_device device,
                                      int64_t a, int64_t b, int64_t c) {
  // NOLINTNEXTLINE(google-*)
  kvfold_tensor tensor = {(void*)data, dtype, device, 3, {a, b, c}, {b * c, c, 1}};
  return tensor;
}
static inline kvfold_tensor kvfold_4d(const void* data, kvfold_dtype dtype, kvfold_device device,
                                      int64_t a, int64_t b, int64_t c, int64_t d) {
  // NOLINTNEXTLINE(google-*)
  kvfold_tensor tensor = {(void*)data, dtype, device, 4, {a, b, c, d}, {b * c * d, c * d, d, 1}};
  return tensor;
}

// ---- Formats ----

// Each gives NULL for an index past its last name.
const char* kvfold_preset_name(size_t index);
const char* kvfold_codec_name(size_t index);

typedef struct kvfold_codec_info {
  size_t struct_size;
  int32_t bytes;  // Of one vector.
  int32_t encodes_keys;
  int32_t encodes_values;
  int32_t takes_scale;
} kvfold_codec_info;

kvfold_status kvfold_describe_codec(const char* codec, int32_t head_dim, kvfold_codec_info* info);

typedef struct kvfold_format_info {
  size_t struct_size;
  char name[64];  // The shortest one, preferring a preset.
  const char* key_codec;
  const char* value_codec;
  int64_t key_bytes;
  int64_t value_bytes;
  int64_t slot_bytes;  // Their sum, rounded up to an even size.
} kvfold_format_info;

// A format is a preset ("turboquant_k8v4"), a pair ("f16/turbo3") or one codec for both sides.
kvfold_status kvfold_describe_format(const char* format, int32_t head_dim,
                                     kvfold_format_info* info);

// ---- Caches ----

// A format over memory that the caller owns. Any number of threads may use one at once.
typedef struct kvfold_cache kvfold_cache;

// Give pages, or else keys and values. Each is uint8 [pages, kv_heads, page_size, bytes], with any
// strides on the first three. Slot s is token s % page_size of page s / page_size.
typedef struct kvfold_cache_args {
  size_t struct_size;
  const char* format;
  int64_t head_dim;
  kvfold_tensor pages;   // vLLM's layout, with slot_bytes.
  kvfold_tensor keys;    // ggml's layout, with key_bytes
  kvfold_tensor values;  // and value_bytes.
  // FP8 sides hold x / scale. Each is f32 [1] or [kv_heads], and is read when a call runs.
  kvfold_tensor key_scale;
  kvfold_tensor value_scale;
  // A key balance: the cache holds (k - offset) * gain, while calls take and give k. Give both or
  // neither. Each is dense f32 [kv_heads, head_dim], and is read when a call runs.
  kvfold_tensor key_offset;
  kvfold_tensor key_gain;
} kvfold_cache_args;

// The tensors' memory must outlive the cache; args need not. *cache is NULL after a failure.
kvfold_status kvfold_cache_wrap(const kvfold_cache_args* args, kvfold_cache** cache);
// Frees the description alone. Takes NULL.
void kvfold_cache_free(kvfold_cache* cache);

// ---- Calls ----

// Where and how a call runs. Calls take NULL for the defaults.
typedef struct kvfold_context {
  size_t struct_size;
  void* stream;  // A cudaStream_t. Calls on a GPU only enqueue work, so a graph can capture them.
  // Scratch for kvfold_attend: uint8 [bytes], 16-byte aligned, one for each call in flight.
  kvfold_tensor workspace;
  kvfold_tensor health;  // int64 [2] on the cache's device: a kvfold_health that calls add to.
  int32_t threads;       // The most CPU threads to use; by default, every core.
  int32_t portable;      // Avoids architecture-specific kernels, as KVFOLD_PORTABLE=1 does.
} kvfold_context;

// Encodes token i into slots[i], or skips it if that is negative.
//   keys, values  [tokens, kv_heads, head_dim], both f16, bf16 or f32
//   slots         int32 or int64 [tokens]
kvfold_status kvfold_store(const kvfold_cache* cache, const kvfold_tensor* keys,
                           const kvfold_tensor* values, const kvfold_tensor* slots,
                           const kvfold_context* context);

// Decodes slots[i] into token i of keys and values, which are f32. A negative slot gives zeros.
kvfold_status kvfold_load(const kvfold_cache* cache, const kvfold_tensor* slots,
                          const kvfold_tensor* keys, const kvfold_tensor* values,
                          const kvfold_context* context);

// A sequence's n queries stand at its last n positions.
typedef struct kvfold_attend_args {
  size_t struct_size;
  kvfold_tensor queries;     // [tokens, query_heads, head_dim], f16, bf16 or f32.
  kvfold_tensor page_table;  // int32 [batch, max_pages].
  kvfold_tensor seq_lens;    // int32 [batch], new tokens included.
  kvfold_tensor out;         // The shape of queries; f16, bf16 or f32.

  // All that follows is optional.
  kvfold_tensor lse;  // f32 [tokens, query_heads]: the log of the softmax's denominator.
  kvfold_tensor
      query_starts;  // int32 [batch + 1] offsets into queries; by default, one query each.
  // Each sequence's last tokens, uncompressed, which are read in place of the cache.
  kvfold_tensor tail_keys;  // [tail_tokens, kv_heads, head_dim], f16, bf16 or f32.
  kvfold_tensor tail_values;
  // int32 [batch + 1] offsets into them, or [batch, 2] begins and ends; by default, the queries'
  // rows.
  kvfold_tensor tail_starts;
  kvfold_tensor sinks;  // f32 [query_heads]: one more logit, whose value is zero.
  kvfold_tensor alibi;  // f32 [query_heads]: slope * distance is subtracted from each logit.
  float scale;          // By default 1 / sqrt(head_dim).
  float softcap;        // Scaled logits x become softcap * tanh(x / softcap).
  int32_t window;       // How many keys a query sees, its own included.
  int32_t non_causal;
} kvfold_attend_args;

typedef struct kvfold_attend_plan {
  size_t struct_size;
  int64_t workspace_bytes;
  char kernel[256];  // What kvfold_attend would run, for people to read.
} kvfold_attend_plan;

// Depends on shapes, strides and options alone: no tensor is read, and no workspace is needed.
kvfold_status kvfold_plan_attend(const kvfold_cache* cache, const kvfold_attend_args* args,
                                 const kvfold_context* context, kvfold_attend_plan* plan);

kvfold_status kvfold_attend(const kvfold_cache* cache, const kvfold_attend_args* args,
                            const kvfold_context* context);

// Two results of kvfold_attend, each over part of the keys. Give sinks to one part only.
typedef struct kvfold_merge_args {
  size_t struct_size;
  kvfold_tensor a_out;
  kvfold_tensor a_lse;
  kvfold_tensor b_out;
  kvfold_tensor b_lse;
  kvfold_tensor out;  // Attention over both parts. It may overwrite either.
  kvfold_tensor lse;  // Optional.
} kvfold_merge_args;

kvfold_status kvfold_merge(const kvfold_merge_args* args, const kvfold_context* context);

// ---- Choosing a key balance and a key codec ----

// Samples of one layer's attention inputs, on the CPU. A few hundred tokens are enough. Leave out
// each sequence's first tokens, which are unlike the rest.
typedef struct kvfold_balance_args {
  size_t struct_size;
  kvfold_tensor keys;        // [tokens, kv_heads, head_dim], f16, bf16 or f32.
  kvfold_tensor queries;     // [any tokens, query_heads, head_dim], likewise.
  kvfold_tensor key_offset;  // f32 [kv_heads, head_dim].
  kvfold_tensor key_gain;
} kvfold_balance_args;

// Writes the key_offset and key_gain that make a codec's error matter least to the logits.
kvfold_status kvfold_fit_key_balance(const kvfold_balance_args* args);

// The root-mean-square error that the format's key codec adds to the scaled logits in the worst KV
// head, under the balance if args has one. A scale of zero means 1 / sqrt(head_dim).
kvfold_status kvfold_logit_noise(const char* format, const kvfold_balance_args* args, float scale,
                                 float* noise);

// ---- Health ----

enum {
  KVFOLD_FAULT_SLOT = 1,
  KVFOLD_FAULT_PAGE = 2,
  KVFOLD_FAULT_LENGTH = 4,
  KVFOLD_FAULT_QUERY_STARTS = 8,
  KVFOLD_FAULT_SCALE = 16,  // Or a bad key balance.
};

// What calls find out only while they run. The caller zeroes it.
typedef struct kvfold_health {
  uint64_t saturated_vectors;  // Those that their codec had to clip.
  uint64_t faults;             // KVFOLD_FAULT bits. Only a GPU sets them: the CPU refuses the call.
} kvfold_health;

// Waits for context->stream and copies context->health to the host.
kvfold_status kvfold_read_health(const kvfold_context* context, kvfold_health* health);
// Fails with a message that names each fault, if there is any.
kvfold_status kvfold_check_faults(const kvfold_health* health);

// ---- Devices and memory, for programs that have no allocator of their own ----

// Writes the processor's name, cut to fit, or fails with why kvfold cannot use the device.
kvfold_status kvfold_device_name(kvfold_device device, char* name, size_t capacity);

// Zeroed bytes on a device, aligned to 256. Its copies wait for all work on the device.
typedef struct kvfold_buffer kvfold_buffer;

// *buffer is NULL after a failure.
kvfold_status kvfold_buffer_allocate(kvfold_device device, int64_t bytes, kvfold_buffer** buffer);
// These two take NULL.
void kvfold_buffer_free(kvfold_buffer* buffer);
void* kvfold_buffer_data(const kvfold_buffer* buffer);
kvfold_status kvfold_buffer_write(kvfold_buffer* buffer, int64_t offset, const void* source,
                                  size_t bytes);
kvfold_status kvfold_buffer_read(const kvfold_buffer* buffer, int64_t offset, void* destination,
                                 size_t bytes);

// NOLINTEND(modernize-use-using)
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif  // KVFOLD_KVFOLD_H_
