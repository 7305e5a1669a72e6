#include "runtime/device/devices.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <fmt/format.h>
#include <torch/version.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "runtime/device/backend.h"
#include "runtime/device/cpu.h"

namespace millrace {
namespace {

std::optional<int> gpu_number(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (!name.starts_with(kPrefix)) {
    return std::nullopt;
  }
  int number = 0;
  const char* const end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + kPrefix.size(), end, number);
  return error == std::errc() && stop == end && number >= 0 ? std::optional(number) : std::nullopt;
}

at::Device gpu(int number, std::string_view name, const SystemInfo& info) {
  if (info.gpus == 0) {
    throw InvalidArgument(fmt::format("the device '{}' is not here: {}; use the device 'cpu'", name,
                                      info.why_no_gpus));
  }
  if (number >= info.gpus) {
    throw InvalidArgument(
        fmt::format("the device '{}' is not here; use 'cuda:0' to 'cuda:{}'", name, info.gpus - 1));
  }
  return {at::kCUDA, static_cast<at::DeviceIndex>(number)};
}

}  // namespace

std::vector<at::Device> find_devices(const std::vector<std::string>& names,
                                     const Backend& backend) {
  SystemInfo info;
  // A run on the CPU has no reason to start the CUDA driver.
  if (names.empty() || std::ranges::count(names, "cpu") < std::ssize(names)) {
    backend.describe(info);
  }
  if (names.empty() || names == std::vector<std::string>{"auto"}) {
    if (info.gpus_unusable) {
      throw InvalidArgument(fmt::format(
          "this host's GPUs cannot be used: {}; to run on the CPU, give the device 'cpu'",
          info.why_no_gpus));
    }
    return find_devices({info.gpus > 0 ? "cuda" : "cpu"}, backend);
  }

  std::vector<at::Device> devices;
  for (const std::string& name : names) {
    if (name == "cpu") {
      devices.emplace_back(at::kCPU);
    } else if (name == "cuda") {
      for (int number = 0; number < std::max(info.gpus, 1); ++number) {
        devices.push_back(gpu(number, name, info));
      }
    } else if (const std::optional<int> number = gpu_number(name)) {
      devices.push_back(gpu(*number, name, info));
    } else {
      throw InvalidArgument(fmt::format(
          "'{}' is no device; use 'auto', 'cpu', 'cuda', or a list such as 'cuda:0,cuda:1'", name));
    }
  }
  return devices;
}

std::vector<at::Device> spread(const std::vector<at::Device>& devices, int stages) {
  const std::int64_t used = std::min<std::int64_t>(std::ssize(devices), stages);
  std::vector<at::Device> result;
  result.reserve(stages);
  for (int stage = 0; stage < stages; ++stage) {
    result.push_back(devices[stage * used / stages]);
  }
  return result;
}

SystemInfo system_info() {
  SystemInfo info{
      .version = MILLRACE_VERSION, .libtorch = TORCH_VERSION, .cpu_threads = usable_cpu_threads()};
  system_backend().describe(info);
  return info;
}

}  // namespace millrace
