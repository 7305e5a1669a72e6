#pragma once

#include <memory>

#include "runtime/device/backend.h"

namespace millrace::test {

/// What a CUDA graph is, on the CPU: the operations that `work` issues below autograd, tied to the
/// memory that they used, and with every number from the host frozen. What they changed in place is
/// put back, since a capture does nothing. Throws for a draw from another generator than these.
std::unique_ptr<Graph> record_graph(c10::function_ref<void()> work,
                                    std::span<const at::Generator> generators);

/// Call it before any thread runs tensor operations.
void enable_recording();

}  // namespace millrace::test
