#pragma once

#include <cstddef>
#include <vector>

#include "runtime/device/backend.h"

namespace millrace {

/// Times the same series of passes again and again, each as a stage would pay for it.
///
/// A GPU works while the host issues the next kernels, so the two have a time each. A plain pass
/// takes the longer of them, and a pass from a CUDA graph only the GPU's. To measure that one, the
/// GPU is held up until the whole pass is queued.
class PassTimer {
 public:
  PassTimer(Stream& stream, bool graphed) : stream_(stream), graphed_(graphed) {}

  /// Before each series. The first one overstates a GPU's times.
  void restart() { next_ = 0; }
  double seconds_for(c10::function_ref<void()> pass);

 private:
  Stream& stream_;
  bool graphed_;
  /// The host's least time for each pass of the series.
  std::vector<double> host_seconds_;
  std::size_t next_ = 0;
};

}  // namespace millrace
