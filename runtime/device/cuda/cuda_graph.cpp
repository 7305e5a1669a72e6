#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>

#include "runtime/device/backend.h"
#include "runtime/device/cuda/cuda_stream.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

struct CudaGraph final : Graph {
  void replay() override { graph.replay(); }

  at::cuda::CUDAGraph graph;
};

/// A backward pass may well have no kernel, and libtorch would print a warning about its graph.
struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void CudaStream::forbid_waits(c10::function_ref<void()> work) {
  c10::cuda::WarningState& state = c10::cuda::warning_state();
  const auto restore = c10::make_scope_exit(
      [&state, before = state.get_sync_debug_mode()] { state.set_sync_debug_mode(before); });
  state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
  work();
}

std::unique_ptr<Graph> CudaStream::capture(c10::function_ref<void()> work,
                                           std::span<const at::Generator> generators) {
  synchronize();
  // During a capture the allocator cannot give anything back, not even earlier graphs' memory.
  c10::cuda::CUDACachingAllocator::emptyCache();
  auto captured = std::make_unique<CudaGraph>();
  for (const at::Generator& generator : generators) {
    captured->graph.register_generator_state(generator);
  }
  // Other threads may still poll their events.
  captured->graph.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    NoWarnings handler;
    const c10::WarningUtils::WarningHandlerGuard quiet(&handler);
    captured->graph.capture_end();
  } catch (...) {
    // The allocator may still point at it.
    std::ignore = captured.release();
    throw FatalCaptureError("capturing a CUDA graph failed beyond repair; turn the graphs off: " +
                            message_of(failure ? failure : std::current_exception()));
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
  return captured;
}

}  // namespace millrace
