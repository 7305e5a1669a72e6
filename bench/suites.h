#pragma once

#include <benchmark/benchmark.h>

#include <string>
#include <utility>

namespace millrace::bench {

// Each registers `cpu/...` always, and `gpu/...` for the GPUs that are here.

/// How much of the time each schedule keeps its stages at work.
void register_busy_stages();
/// The solver, the executor and the links on their own.
void register_machinery();
/// How good the plans and their predictions are.
void register_planning();
/// What the simulator predicts for many GPUs.
void register_scaling();
/// One way to run a model against another.
void register_speedups();

/// For a benchmark whose findings are its counters.
template <class... Arguments>
void add_study(const std::string& name, int iterations, Arguments&&... function_and_arguments) {
  benchmark::RegisterBenchmark(name.c_str(), std::forward<Arguments>(function_and_arguments)...)
      ->Iterations(iterations)
      ->UseRealTime()
      ->Unit(benchmark::kSecond);
}

}  // namespace millrace::bench
