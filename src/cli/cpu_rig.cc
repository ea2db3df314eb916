// Times calls one at a time, on the host's clock.
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <limits>
#include <string>

#include "hwy/contrib/thread_pool/thread_pool.h"
#include "src/cli/noise.h"
#include "src/cli/rig.h"
#include "src/core/arithmetic.h"

namespace kvfold::cli {
namespace {

// A line at a time, so that the loop keeps many misses in flight.
uint64_t XorOfLines(const std::byte* source, int64_t bytes) {
  using Quarter = uint64_t __attribute__((vector_size(16), may_alias));
  const auto* quarters = reinterpret_cast<const Quarter*>(source);
  Quarter sum = {};
  for (int64_t line = 0; line < CeilDiv<int64_t>(bytes, 64); ++line, quarters += 4) {
    sum ^= (quarters[0] ^ quarters[1]) ^ (quarters[2] ^ quarters[3]);
  }
  return sum[0] ^ sum[1];
}

absl::StatusOr<int64_t> AvailableMemory() {
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    int64_t kibibytes = 0;
    if (word == "MemAvailable:" && meminfo >> kibibytes) return kibibytes * 1024;
  }
  return absl::UnavailableError("/proc/meminfo does not say how much memory is free");
}

int64_t ContainerMemoryLimit() {
  int64_t bytes = 0;
  const bool limited = !(std::ifstream("/sys/fs/cgroup/memory.max") >> bytes).fail();
  return limited ? bytes : std::numeric_limits<int64_t>::max();
}

class CpuRig final : public Rig {
 public:
  explicit CpuRig(const Context& context) : Rig(Device::Cpu(), context), pool_(context.threads) {}

  absl::StatusOr<int64_t> FreeBytes() const override {
    KVFOLD_ASSIGN_OR_RETURN(const int64_t available, AvailableMemory());
    return std::min(available, ContainerMemoryLimit());
  }

  int64_t LastLevelCacheBytes() const override { return sysconf(_SC_LEVEL3_CACHE_SIZE); }

  absl::Status Read(const std::byte* source, int64_t bytes) override {
    ForEachChunk(bytes, [&](int64_t first, int64_t count) {
      sink_.fetch_xor(XorOfLines(source + first, count), std::memory_order_relaxed);
    });
    return absl::OkStatus();
  }

  absl::Status Copy(std::byte* destination, const std::byte* source, int64_t bytes) override {
    ForEachChunk(bytes, [&](int64_t first, int64_t count) {
      std::memcpy(destination + first, source + first, count);
    });
    return absl::OkStatus();
  }

  absl::Status Wait() override { return absl::OkStatus(); }

 private:
  absl::Status FillNoise(uint16_t* elements, int64_t count, uint64_t first_index) override {
    ForEachChunk(count, [&](int64_t first, int64_t size) {
      for (int64_t i = first; i < first + size; ++i) elements[i] = RandomBf16(first_index + i);
    });
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<double>> Sample(int copies, double seconds, Call call) override {
    using Clock = std::chrono::steady_clock;
    KVFOLD_RETURN_IF_ERROR(call(0));
    std::vector<double> samples;
    const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    for (int copy = 1 % copies; std::ssize(samples) < kLeastSamples || Clock::now() < deadline;
         copy = (copy + 1) % copies) {
      const auto start = Clock::now();
      KVFOLD_RETURN_IF_ERROR(call(copy));
      samples.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
    }
    return samples;
  }

  void ForEachChunk(int64_t size, absl::FunctionRef<void(int64_t first, int64_t count)> work) {
    constexpr int64_t kChunk = int64_t{256} << 10;
    pool_.Run(0, CeilDiv<int64_t>(size, kChunk), [&](uint64_t chunk, size_t /*thread*/) {
      const int64_t first = static_cast<int64_t>(chunk) * kChunk;
      work(first, std::min(kChunk, size - first));
    });
  }

  hwy::ThreadPool pool_;
  std::atomic<uint64_t> sink_ = 0;  // Keeps the reads from being optimised away.
};

}  // namespace

std::unique_ptr<Rig> MakeCpuRig(Context context) {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  context.threads = context.threads == 0 ? cores : std::min(context.threads, cores);
  return std::make_unique<CpuRig>(context);
}

}  // namespace kvfold::cli
