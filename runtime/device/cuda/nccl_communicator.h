#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/device/backend.h"

namespace millrace {

/// The thread blocks that one NCCL kernel may have. The kernels of several communicators must fit
/// on a GPU at once, or they can wait for each other for ever; and one that waits keeps its share
/// of the GPU from the stage.
inline constexpr int kMostNcclBlocks = 8;

/// A communicator from a GPU to itself names it twice.
std::unique_ptr<Communicator> make_nccl_communicator(std::vector<int> gpus);

/// Of the library that is loaded, which need not be the one whose header was compiled.
std::string nccl_version();

}  // namespace millrace
