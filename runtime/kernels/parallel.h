#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>
#include <span>

#include "runtime/kernels/scratch.h"

namespace millrace::kernels {

/// Among how many of the caller's threads to share work that takes one core about `cycles`.
Index threads_for(Index cycles);

/// Calls `work` with each number below `parts`, on libtorch's threads.
void in_parallel(Index parts, c10::function_ref<void(Index)> work);

/// Gives each part an array like `total` to fill, and adds them up in a fixed order. The first
/// part's is `total` itself.
template <class Number, class Work>
void sum_in_parallel(Index parts, std::span<Number> total, const Work& work) {
  thread_local Scratch<Number> scratch;
  // Apart, so that no two threads write to one cache line.
  const Index step = std::ssize(total) + kLineFloats;
  Number* const others = scratch.reserve((parts - 1) * step);
  in_parallel(parts, [&](Index part) {
    work(part, part == 0 ? total.data() : others + ((part - 1) * step));
  });
  for (Index part = 1; part < parts; ++part) {
    std::transform(total.begin(), total.end(), others + ((part - 1) * step), total.begin(),
                   std::plus());
  }
}

}  // namespace millrace::kernels
