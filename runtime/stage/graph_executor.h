#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "runtime/stage/eager_executor.h"
#include "runtime/stage/stage_optimizer.h"

namespace millrace {

/// Why no stage can have CUDA graphs under these options, or null.
const char* graph_obstacle_in(const Options& options);

/// Replays the passes and the update from CUDA graphs, and runs eagerly what those do not fit.
class GraphExecutor final : public StageExecutor {
 public:
  GraphExecutor(const ChunkSpec& spec, ChunkState& state, StageOptimizer& optimizer,
                Stream& stream);

  void attach() override;
  ForwardPass forward(const Microbatch& microbatch) override;
  void report(StageStats& stats) const override;

  Packed record(const Microbatch& sample, int microbatches) override;
  [[nodiscard]] bool has_recording() const override { return !passes_.empty(); }
  [[nodiscard]] bool is_recording_stale() const override;
  void drop_recording() override;

 private:
  class GraphedPass;

  Packed try_capture(const Microbatch& sample, int microbatches);
  Packed warm_up(Microbatch sample, bool differentiates);
  void capture(Microbatch sample, int microbatches);
  /// The layers' modes and libtorch's choices of precision, all of which a graph freezes.
  [[nodiscard]] std::vector<bool> frozen_settings() const;
  /// One that is free and suits the micro-batch, or null.
  std::shared_ptr<GraphedPass> pass_for(const Microbatch& microbatch);
  void note_obstacle(const std::string& obstacle);

  const ChunkSpec& spec_;
  ChunkState& state_;
  StageOptimizer& optimizer_;
  Stream& stream_;
  EagerExecutor eager_;

  /// What the graphs were last asked for, and what the layers made of it.
  std::optional<Microbatch> sample_;
  Packed sample_output_;
  std::vector<bool> frozen_settings_;
  GraphGenerators generators_;
  std::vector<std::shared_ptr<GraphedPass>> passes_;

  std::atomic<std::int64_t> captures_ = 0;
  std::atomic<std::int64_t> replays_ = 0;
  mutable std::mutex obstacle_mutex_;
  std::string obstacle_;
};

}  // namespace millrace
