// The functions of kvfold._native. They run without the GIL, and take the arguments that
// SIGNATURES lists in _library.py.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kvfold/attend.h"
#include "kvfold/balance.h"
#include "kvfold/buffer.h"
#include "kvfold/limits.h"
#include "kvfold/store.h"
#include "python/binding/arguments.h"

namespace kvfold::python {
namespace {

namespace ffi = tvm::ffi;

constexpr int kMaxThreads = 1 << 16;
std::atomic<int> cpu_threads = 0;

// tvm-ffi has taken torch's current stream from the call's tensors.
Context ContextOn(Device device, const std::optional<Tensor>& health) {
  return {.stream = device.is_cuda() ? TVMFFIEnvGetStream(kDLCUDA, device.index()) : nullptr,
          .health = health,
          .threads = cpu_threads.load(std::memory_order_relaxed)};
}

std::optional<KeyBalance> TakeBalance(Arguments& arguments) {
  if (arguments.TakeNones(2)) return std::nullopt;
  return KeyBalance{arguments.Array("key_balance.offset"), arguments.Array("key_balance.gain")};
}

std::optional<ExactTail> TakeTail(Arguments& arguments) {
  if (arguments.TakeNones(3)) return std::nullopt;
  return ExactTail{arguments.Array("tail.keys"), arguments.Array("tail.values"),
                   arguments.OptionalArray("tail.starts")};
}

struct Cache {
  CacheView view;
  std::optional<Tensor> health;
};

Cache TakeCache(Arguments& arguments) {
  const Format format = arguments.FormatName();
  const int head_dim = arguments.Integer("head_dim");
  const Tensor pages = arguments.Array("pages");
  const std::optional<Tensor> values = arguments.OptionalArray("values");
  CacheView view = ValueOrRaise(values ? CacheView::Wrap(format, pages, *values, head_dim)
                                       : CacheView::Wrap(format, pages, head_dim));
  const std::optional<Tensor> key_scale = arguments.OptionalArray("key_scale");
  const std::optional<Tensor> value_scale = arguments.OptionalArray("value_scale");
  if (key_scale || value_scale) view = ValueOrRaise(view.WithScales(key_scale, value_scale));
  if (const std::optional<KeyBalance> balance = TakeBalance(arguments)) {
    view = ValueOrRaise(view.WithKeyBalance(*balance));
  }
  return {view, arguments.OptionalArray("health")};
}

// Scratch for one call, which `owner` keeps alive on a GPU. torch's allocator orders its reuse by
// stream, and gives a graph that is being captured memory of its own.
Tensor AllocateWorkspace(Device device, int64_t bytes, ffi::Tensor& owner) {
  if (device.is_cuda()) {
    owner = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, ffi::ShapeView(&bytes, 1),
                                      {kDLUInt, 8, 1}, {kDLCUDA, device.index()});
    return Tensor::Dense(owner.data_ptr(), DType::kU8, device, {bytes});
  }
  thread_local std::vector<std::byte> memory;
  if (std::ssize(memory) < bytes) memory = std::vector<std::byte>(bytes);
  return Tensor::Dense(memory.data(), DType::kU8, device, {bytes});
}

void CallAttend(const CacheView& cache, Context& context, Arguments arguments) {
  AttendArgs args = {.queries = arguments.Array("q"),
                     .page_table = arguments.Array("page_table"),
                     .seq_lens = arguments.Array("seq_lens"),
                     .out = arguments.Array("out"),
                     .lse = arguments.OptionalArray("lse"),
                     .query_starts = arguments.OptionalArray("query_starts"),
                     .scale = arguments.OptionalNumber("scale"),
                     .causal = arguments.Flag("causal"),
                     .window = arguments.OptionalInteger("window"),
                     .softcap = arguments.OptionalNumber("softcap"),
                     .sinks = arguments.OptionalArray("sinks"),
                     .alibi = arguments.OptionalArray("alibi")};
  args.tail = TakeTail(arguments);
  ffi::Tensor workspace;
  context.allocate_workspace = [device = cache.device(), &workspace](int64_t bytes) {
    return AllocateWorkspace(device, bytes, workspace);
  };
  Raise(Attend(cache, args, context), {{"queries", "q"}});
}

void CallStore(const CacheView& cache, Context& context, Arguments arguments) {
  const Tensor keys = arguments.Array("k");
  const Tensor values = arguments.Array("v");
  Raise(Store(cache, keys, values, arguments.Array("slots"), context),
        {{"keys", "k"}, {"values", "v"}});
}

void CallLoad(const CacheView& cache, Context& context, Arguments arguments) {
  const Tensor slots = arguments.Array("slots");
  const Tensor keys = arguments.Array("k");
  Raise(Load(cache, slots, keys, arguments.Array("v"), context));
}

// Takes a cache, and gives a function of the call's other arguments, so that a cache is converted
// and checked once. The caller keeps its arrays alive.
template <auto kCall>
ffi::Any Bind(Arguments arguments) {
  return ffi::Function::FromPacked(
      [cache = TakeCache(arguments)](const ffi::AnyView* values, int32_t count, ffi::Any*) {
        Context context = ContextOn(cache.view.device(), cache.health);
        kCall(cache.view, context, Arguments(absl::MakeConstSpan(values, count)));
      });
}

ffi::Any CallMerge(Arguments arguments) {
  const Partial a = {arguments.Array("out_a"), arguments.Array("lse_a")};
  const Partial b = {arguments.Array("out_b"), arguments.Array("lse_b")};
  const Tensor out = arguments.Array("out");
  Raise(Merge(a, b, out, arguments.Array("lse"), ContextOn(out.device, std::nullopt)),
        {{"a.out", "out_a"}, {"a.lse", "lse_a"}, {"b.out", "out_b"}, {"b.lse", "lse_b"}});
  return nullptr;
}

ffi::Any CallFitKeyBalance(Arguments arguments) {
  const Tensor keys = arguments.Array("k");
  const Tensor queries = arguments.Array("q");
  const Tensor offset = arguments.Array("offset");
  Raise(FitKeyBalance(keys, queries, offset, arguments.Array("gain")),
        {{"keys", "k"}, {"queries", "q"}});
  return nullptr;
}

ffi::Any CallLogitNoise(Arguments arguments) {
  const Format format = arguments.FormatName();
  const Tensor keys = arguments.Array("k");
  const Tensor queries = arguments.Array("q");
  const std::optional<KeyBalance> balance = TakeBalance(arguments);
  return ValueOrRaise(LogitNoise(format, keys, queries, balance, arguments.OptionalNumber("scale")),
                      {{"keys", "k"}, {"queries", "q"}});
}

// Lets Python refuse a shape before it allocates the pages.
ffi::Any CheckShape(Arguments arguments) {
  arguments.Integer("num_pages", 1, kMaxPages);
  arguments.Integer("num_kv_heads", 1, kMaxHeads);
  arguments.Integer("page_size", 1, kMaxSequenceLength);
  return nullptr;
}

ffi::Any CallCheckFaults(Arguments arguments) {
  Raise(CheckFaults({.faults = static_cast<uint64_t>(arguments.Integer("faults"))}));
  return nullptr;
}

ffi::Any SlotBytes(Arguments arguments) {
  const Format format = arguments.FormatName();
  return format.SlotBytes(arguments.Integer("head_dim", kMinHeadDim, kMaxHeadDim));
}

ffi::Any PairName(Arguments arguments) { return arguments.FormatName().PairName(); }

ffi::Any CallDeviceName(Arguments arguments) {
  const std::optional<int> gpu = arguments.OptionalInteger("device");
  return ValueOrRaise(DeviceName(gpu ? Device::Cuda(*gpu) : Device::Cpu()));
}

ffi::Any SetThreads(Arguments arguments) {
  cpu_threads = arguments.Integer("threads", 0, kMaxThreads);
  return nullptr;
}

ffi::Any MaxWorkspaceBytes(Arguments /*arguments*/) { return kMaxWorkspaceBytes; }

int Call(ffi::Any (*function)(Arguments), const TVMFFIAny* values, size_t count, void* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  *static_cast<ffi::Any*>(result) =
      function(Arguments({reinterpret_cast<const ffi::AnyView*>(values), count}));
  TVM_FFI_SAFE_CALL_END();
}

}  // namespace

#define KVFOLD_EXPORT(name, function)                                                    \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values,     \
                                                     int32_t count, TVMFFIAny* result) { \
    return Call(function, values, count, result);                                        \
  }

KVFOLD_EXPORT(bind_attend, Bind<CallAttend>)
KVFOLD_EXPORT(bind_store, Bind<CallStore>)
KVFOLD_EXPORT(bind_load, Bind<CallLoad>)
KVFOLD_EXPORT(merge, CallMerge)
KVFOLD_EXPORT(fit_key_balance, CallFitKeyBalance)
KVFOLD_EXPORT(logit_noise, CallLogitNoise)
KVFOLD_EXPORT(check_shape, CheckShape)
KVFOLD_EXPORT(check_faults, CallCheckFaults)
KVFOLD_EXPORT(slot_bytes, SlotBytes)
KVFOLD_EXPORT(pair_name, PairName)
KVFOLD_EXPORT(device_name, CallDeviceName)
KVFOLD_EXPORT(set_threads, SetThreads)
KVFOLD_EXPORT(max_workspace_bytes, MaxWorkspaceBytes)

}  // namespace kvfold::python
