#pragma once

#include <functional>
#include <thread>

namespace millrace {

/// A thread to run layers on. Its tensor operations use `compute_threads` threads, and its backward
/// passes stay on it. The rest of the program keeps its own settings. `work` must not throw.
std::jthread start_compute_thread(int compute_threads, std::function<void()> work);

/// A thread that moves tensors about. It starts no others, which would take the stages' cores.
std::jthread start_helper_thread(const char* name, std::function<void()> work);

}  // namespace millrace
