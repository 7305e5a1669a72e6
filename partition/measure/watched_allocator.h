#pragma once

#include <c10/core/Allocator.h>

#include <functional>

namespace millrace {

/// Reports the allocations and releases of CPU tensors while it lives, one call at a time.
/// One may exist at a time. It replaces the allocator of the whole process, so of the public API
/// only `measure_peak_memory` uses it.
class WatchedAllocator {
 public:
  using OnAllocate = std::function<void(const void* memory, std::size_t bytes)>;
  using OnRelease = std::function<void(const void* memory)>;

  WatchedAllocator(OnAllocate on_allocate, OnRelease on_release);
  ~WatchedAllocator();
  WatchedAllocator(const WatchedAllocator&) = delete;
  WatchedAllocator& operator=(const WatchedAllocator&) = delete;

 private:
  c10::Allocator* previous_;
};

}  // namespace millrace
