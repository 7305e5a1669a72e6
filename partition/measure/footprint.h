#pragma once

#include <millrace/profile.h>

#include <span>

#include "partition/measure/dry_run.h"

namespace millrace {

/// Fills in the sizes of the cuts, and the bytes of `costs`, from what the device's allocator
/// reports in one run. Both lists go by layer, and the sizes of the gradients must be there.
void measure_footprints(const DryRun& dry_run, std::span<LayerSizes> sizes,
                        std::span<LayerCost> costs);

}  // namespace millrace
