#pragma once

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/parallel.h"

namespace millrace::kernels {

inline void take_step(const OptimizerStep& step) {
  const Index threads = threads_for(step.count);
  in_parallel(threads, [&](Index thread) {
    const Range own = Range{0, step.count}.part(thread, threads, kLineFloats);
    OptimizerStep part = step;
    part.count = own.size();
    part.gradient += own.begin;
    for (float** array : {&part.weight, &part.first_moment, &part.second_moment, &part.predicted}) {
      *array += *array != nullptr ? own.begin : 0;
    }
    microkernels().step_optimizer(part);
  });
}

}  // namespace millrace::kernels
