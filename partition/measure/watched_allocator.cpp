#include "partition/measure/watched_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>

namespace millrace {
namespace {

/// Never destroyed: tensors may outlive the watching.
struct Hooked final : c10::Allocator {
  static Hooked& instance() {
    static auto* const hooked = new Hooked;
    return *hooked;
  }

  static void release(void* memory) {
    Hooked& self = instance();
    if (const std::lock_guard lock(self.mutex); self.on_release && memory != nullptr) {
      self.on_release(memory);
    }
    c10::free_cpu(memory);
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    if (const std::lock_guard lock(mutex); on_allocate && memory != nullptr) {
      on_allocate(memory, bytes);
    }
    return {memory, memory, &release, c10::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  std::mutex mutex;
  WatchedAllocator::OnAllocate on_allocate;
  WatchedAllocator::OnRelease on_release;
};

void set_hooks(WatchedAllocator::OnAllocate on_allocate, WatchedAllocator::OnRelease on_release) {
  Hooked& hooked = Hooked::instance();
  const std::lock_guard lock(hooked.mutex);
  hooked.on_allocate = std::move(on_allocate);
  hooked.on_release = std::move(on_release);
}

}  // namespace

WatchedAllocator::WatchedAllocator(OnAllocate on_allocate, OnRelease on_release)
    : previous_(c10::GetCPUAllocator()) {
  set_hooks(std::move(on_allocate), std::move(on_release));
  c10::SetCPUAllocator(&Hooked::instance());
}

WatchedAllocator::~WatchedAllocator() {
  c10::SetCPUAllocator(previous_);
  set_hooks(nullptr, nullptr);
}

}  // namespace millrace
