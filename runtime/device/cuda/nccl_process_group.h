#pragma once

#include <memory>

#include "runtime/device/process_group.h"

namespace millrace {

/// It connects at its first transfer, on the GPU of that one's tensors.
std::unique_ptr<ProcessGroup> make_nccl_group(const GroupOptions& group_options);

}  // namespace millrace
