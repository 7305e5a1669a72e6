#pragma once

#include <string>

namespace millrace {

/// What this build is made of, and the hardware that it finds.
struct SystemInfo {
  std::string version{};
  std::string libtorch{};
  /// Both empty in a build without CUDA.
  std::string cuda{};
  std::string nccl{};
  int gpus = 0;
  /// Empty if there are GPUs.
  std::string why_no_gpus{};
  /// What CPU affinity and the container's quota allow.
  int cpu_threads = 1;
  /// The host has an NVIDIA GPU or driver that this build cannot use, such as a driver that is too
  /// old. The default devices are then an error, and not the CPU.
  bool gpus_unusable = false;
};

SystemInfo system_info();

/// This process's number among those that torchrun, mpirun or srun has started, and how many they
/// are; otherwise 0 and 1. Both throw InvalidArgument if the launcher's variables make no sense.
int rank();
int rank_count();

}  // namespace millrace
