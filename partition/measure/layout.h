#pragma once

#include "partition/measure/dry_run.h"

namespace millrace {

/// Whether the model has something to gain from channels-last, and gives the same outputs with it.
/// Not decided by timing: the layout changes the last bits, and a given cut must always give the
/// same ones.
bool suits_channels_last(const DryRun& dry_run);

}  // namespace millrace
