#pragma once

#include <memory>

#include "runtime/ranks/circle.h"

namespace millrace {

/// It connects at its first transfer, on the GPU of that one's tensors.
std::unique_ptr<Circle> make_nccl_circle(const Meeting& meeting);

}  // namespace millrace
