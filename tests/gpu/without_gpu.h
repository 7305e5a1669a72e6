#pragma once

#include <c10/core/Device.h>

#include <cstdlib>

namespace millrace::test {

/// MILLRACE_GPU_TESTS_ON_CPU=1 runs the same code with the CPU in the GPU's place. That checks the
/// tests, and nothing about CUDA.
inline const bool kWithoutGpu = std::getenv("MILLRACE_GPU_TESTS_ON_CPU") != nullptr;

inline c10::Device gpu() {
  return kWithoutGpu ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, 0);
}

}  // namespace millrace::test
