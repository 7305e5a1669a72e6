#pragma once

#include <millrace/profile.h>

#include <cstddef>
#include <vector>

#include "partition/measure/dry_run.h"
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

/// What can be told without running the layers: their names and state, and what they share.
Profile outline_profile(std::span<const Layer> layers, const Options& options);

/// Measurements that only some plans need.
struct Extras {
  /// Otherwise each half of a backward pass is taken to cost half.
  bool split_backward = false;
  /// Otherwise all time is taken to be in proportion to the rows.
  bool fixed_share = false;
};

/// Measures the layers on one kind of device, and completes `sizes`.
///
/// Noise only ever adds time, so each figure is the least of several runs. A run goes through the
/// whole model, which spreads a burst of noise over many layers.
DeviceProfile profile_device(const DryRun& dry_run, std::span<LayerSizes> sizes, Extras extras);

}  // namespace millrace
