#include "runtime/kernels/huge_pages.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <memory>
#include <utility>

namespace millrace {
namespace {

thread_local bool wants_huge_pages = false;

/// libtorch's own, with the advice added.
struct AdvisingAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    constexpr std::size_t kHugePage = 2 << 20;
    c10::DataPtr memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
    // Only whole huge pages inside the tensor, so that it takes no more memory than before.
    if (void* start = memory.get();
        wants_huge_pages && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
      ::madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
    return memory;
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return c10::GetDefaultCPUAllocator()->raw_deleter();
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

HugePages::HugePages(bool enabled) : outer_(std::exchange(wants_huge_pages, enabled)) {
  // Never destroyed, since tensors remember their allocator.
  static auto* const allocator = new AdvisingAllocator;
  if (enabled && c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
    c10::SetCPUAllocator(allocator);
  }
}

HugePages::~HugePages() { wants_huge_pages = outer_; }

}  // namespace millrace
