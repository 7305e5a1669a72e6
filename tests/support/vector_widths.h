#pragma once

#include "runtime/kernels/microkernels.h"

// The microkernels at the widths of NEON and AVX-512, compiled for whatever processor is at hand.
namespace millrace::kernels {
namespace portable4 {
extern const Microkernels kMicrokernels;
}
namespace portable16 {
extern const Microkernels kMicrokernels;
}
}  // namespace millrace::kernels

namespace millrace::test {

/// While it lives, the kernels run with that many lanes. 0 stands for the processor's own.
class VectorWidth {
 public:
  explicit VectorWidth(int lanes) {
    if (lanes != 0) {
      kernels::use_microkernels(lanes == 4 ? &kernels::portable4::kMicrokernels
                                           : &kernels::portable16::kMicrokernels);
    }
  }
  ~VectorWidth() { kernels::use_microkernels(nullptr); }
  VectorWidth(const VectorWidth&) = delete;
  VectorWidth& operator=(const VectorWidth&) = delete;
};

}  // namespace millrace::test
