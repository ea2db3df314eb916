#include "src/cli/rig.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "src/cli/units.h"
#include "src/core/messages.h"

namespace kvfold::cli {
namespace {

absl::StatusOr<Device> ParseDevice(std::string_view name) {
  if (name == "cpu") return Device::Cpu();
  if (name == "cuda" || name == "gpu") return Device::Cuda();
  int index = 0;
  if (name.starts_with("cuda:") && absl::SimpleAtoi(absl::StripPrefix(name, "cuda:"), &index) &&
      index >= 0) {
    return Device::Cuda(index);
  }
  return Invalid("--device is \"", name, "\", but must be cpu, cuda or cuda:N");
}

std::string NameOf(Device device) {
  return device.is_cuda() ? absl::StrCat("cuda:", device.index()) : "cpu";
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rig>> Rig::Open(const DeviceOptions& options) {
  Device device = Device::Cpu();
  std::string why_not_gpu;
  if (!options.device.empty()) {
    KVFOLD_ASSIGN_OR_RETURN(device, ParseDevice(options.device));
  } else if (const absl::Status gpu = DeviceName(Device::Cuda()).status(); gpu.ok()) {
    device = Device::Cuda();
  } else {
    why_not_gpu = absl::StripPrefix(gpu.message(), "device: ");
  }
  KVFOLD_ASSIGN_OR_RETURN(const std::string processor, DeviceName(device));

  const Context context = {.threads = options.threads,
                           .portable = options.portable || PortableByDefault()};
  KVFOLD_ASSIGN_OR_RETURN(std::unique_ptr<Rig> rig,
                          device.is_cuda() ? MakeCudaRig(device, context) : MakeCpuRig(context));
  rig->processor_ = processor;
  rig->why_not_gpu_ = why_not_gpu;
  return rig;
}

void Rig::Introduce(Report& report) const {
  std::string line = absl::StrCat("Device: ", NameOf(device_), ", ", processor_);
  report.AddFact("device", NameOf(device_));
  report.AddFact("processor", processor_);
  report.AddFact("portable", context_.portable);
  if (!device_.is_cuda()) {
    absl::StrAppend(&line, ", ", context_.threads, context_.threads == 1 ? " thread" : " threads");
    report.AddFact("threads", int64_t{context_.threads});
  }
  if (context_.portable) absl::StrAppend(&line, ", portable kernels");
  if (!why_not_gpu_.empty()) absl::StrAppend(&line, " (", why_not_gpu_, ")");
  report.Say(line);
}

absl::StatusOr<double> Rig::Time(int copies, double seconds, Call call) {
  KVFOLD_ASSIGN_OR_RETURN(std::vector<double> samples, Sample(copies, seconds, call));
  const auto median = samples.begin() + std::ssize(samples) / 2;
  std::ranges::nth_element(samples, median);
  return *median;
}

absl::Status Rig::CheckFits(double bytes) const {
  KVFOLD_ASSIGN_OR_RETURN(const int64_t free, FreeBytes());
  if (bytes <= static_cast<double>(free)) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("needs ", FormatBytes(bytes), " of memory, but ", NameOf(device_), " has ",
                   FormatBytes(static_cast<double>(free)), " free"));
}

absl::StatusOr<Buffer> Rig::AllocateNoise(int64_t elements) {
  KVFOLD_ASSIGN_OR_RETURN(Buffer buffer,
                          Buffer::Allocate(device_, elements * SizeOf(DType::kBf16)));
  KVFOLD_RETURN_IF_ERROR(
      FillNoise(reinterpret_cast<uint16_t*>(buffer.data()), elements, noise_used_));
  noise_used_ += elements;
  return buffer;
}

}  // namespace kvfold::cli
