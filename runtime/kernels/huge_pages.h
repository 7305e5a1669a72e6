#pragma once

namespace millrace {

/// While this lives, and if `enabled`, the calling thread asks Linux for huge pages for its large
/// CPU tensors. malloc gives those fresh memory at each step, and faulting that in 4 KiB at a time
/// takes longer than most operators. It does nothing if the program has its own c10::Allocator.
class HugePages {
 public:
  explicit HugePages(bool enabled);
  ~HugePages();
  HugePages(const HugePages&) = delete;
  HugePages& operator=(const HugePages&) = delete;

 private:
  bool outer_;
};

}  // namespace millrace
