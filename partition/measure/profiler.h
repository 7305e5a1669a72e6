#pragma once

#include <millrace/profile.h>

#include <vector>

#include "partition/measure/dry_run.h"

namespace millrace {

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
