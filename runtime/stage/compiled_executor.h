#pragma once

#include <atomic>
#include <mutex>

#include "runtime/compile/workspace.h"
#include "runtime/stage/compilation.h"
#include "runtime/stage/gradients.h"

namespace millrace {

/// Runs a chunk from lists of kernel calls, which it compiles for each shape from a trial pass of
/// an EagerExecutor. That one also runs whatever cannot be compiled.
///
/// The trial's results are thrown away, so a micro-batch gives the same bits whether or not it is
/// the first of its shape.
class CompiledExecutor final : public StageExecutor {
 public:
  /// The passes add the parameters' gradients to `sums` themselves, and collect those sums.
  /// With `shared`, the compilations outlive the executor, as the profiler needs.
  CompiledExecutor(const ChunkSpec& spec, ChunkState& state, WeightStash& stash, Gradients& sums,
                   at::Device device, Compilations* shared = nullptr);

  void attach() override;
  ForwardPass forward(const Microbatch& microbatch) override;
  void report(StageStats& stats) const override;
  void drop_recording() override;

  /// Does the compiling that `forward` would. Returns null if that will run eagerly.
  const Compilation* prepare(const Microbatch& microbatch);

  /// For timing: pays now for the page faults of a first pass, and starts the sums at zero.
  void touch_memory(const Compilation& compilation);

 private:
  class CompiledPass;

  /// Whether the loss is part of the compiled passes. If not, it runs eagerly on their output.
  [[nodiscard]] bool compiles_loss(const Microbatch& microbatch) const;
  [[nodiscard]] bool returns_output(const Microbatch& microbatch) const;
  void find_key(const Microbatch& microbatch);

  void note_obstacle(const std::string& obstacle);

  const ChunkSpec& spec_;
  ChunkState& state_;
  WeightStash& stash_;
  Gradients& sums_;
  EagerExecutor eager_;
  at::Device device_;
  bool may_compile_ = false;

  Compilations own_compilations_;
  Compilations& compilations_;
  std::vector<std::int64_t> key_;
  compile::Workspace workspace_;
  /// By parameter, its position in a version of the weights, or -1.
  std::vector<int> positions_in_version_;

  std::atomic<std::int64_t> compiled_passes_ = 0;
  mutable std::mutex obstacle_mutex_;
  std::string obstacle_;
};

}  // namespace millrace
