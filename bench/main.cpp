#include <benchmark/benchmark.h>

#include "bench/suites.h"
#include "experiments/cli/allocator.h"

int main(int argc, char** argv) {
  millrace::experiments::keep_freed_memory();
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 2;
  }
  millrace::bench::register_busy_stages();
  millrace::bench::register_machinery();
  millrace::bench::register_planning();
  millrace::bench::register_scaling();
  millrace::bench::register_speedups();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
}
