#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>
#include <millrace/planner.h>

#include <optional>
#include <string>

#include "experiments/cli/config.h"
#include "experiments/training/network.h"

namespace millrace::experiments {

/// A model with a random batch for it, as the flags describe them.
class Workload {
 public:
  /// Throws InvalidArgument.
  explicit Workload(const Config& config);

  [[nodiscard]] Model net() const { return model_.model(); }
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Network& model() const { return model_; }
  [[nodiscard]] const Batch& sample() const { return sample_; }
  /// Another target for the sample. A memorised batch would give denormal gradients, which are
  /// slow.
  [[nodiscard]] Value fresh_target() const;
  /// Times about `seconds` of a pipeline of this model, on the sample with fresh targets.
  [[nodiscard]] StepTimes time(Pipeline& pipeline, double seconds) const;

  [[nodiscard]] double samples_per_second(const StepTimes& times) const {
    return static_cast<double>(config_.batch_size) / times.step_seconds;
  }

  /// The flags in the library's terms, following `--plan` if it is given. `stages` replaces theirs.
  [[nodiscard]] Options options(std::optional<int> stages = {}) const;

  /// From `--plan`.
  [[nodiscard]] const std::optional<Plan>& saved_plan() const { return saved_plan_; }

  /// Lines that name the model and the input.
  [[nodiscard]] std::string describe() const;

 private:
  Config config_;
  std::optional<Plan> saved_plan_;
  models::Shape shape_;
  Network model_;
  Batch sample_;
};

}  // namespace millrace::experiments
