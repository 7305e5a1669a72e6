#include "runtime/kernels/microkernels.h"

#include <ATen/Version.h>

namespace millrace::kernels {

// Those for this architecture are defined in simd/table.cpp.
namespace avx2 {
extern const Microkernels kMicrokernels;
}
namespace avx512 {
extern const Microkernels kMicrokernels;
}
namespace neon {
extern const Microkernels kMicrokernels;
}

namespace {

const Microkernels* widest_microkernels() {
#if defined(__x86_64__)
  // libtorch's AVX2 includes FMA, and its answer heeds ATEN_CPU_CAPABILITY.
  const std::string capability = at::get_cpu_capability();
  // Zen 4 has AVX-512, but multiplies in halves.
  if (capability == "AVX512" && !__builtin_cpu_is("amdfam19h")) {
    return &avx512::kMicrokernels;
  }
  return capability.starts_with("AVX") ? &avx2::kMicrokernels : nullptr;
#elif defined(__aarch64__)
  return &neon::kMicrokernels;
#else
  return nullptr;
#endif
}

const Microkernels*& chosen_microkernels() {
  static const Microkernels* chosen = widest_microkernels();
  return chosen;
}

}  // namespace

bool has_microkernels() { return chosen_microkernels() != nullptr; }

const Microkernels& microkernels() { return *chosen_microkernels(); }

void use_microkernels(const Microkernels* others) {
  chosen_microkernels() = others != nullptr ? others : widest_microkernels();
}

}  // namespace millrace::kernels
