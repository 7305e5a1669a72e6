#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <optional>
#include <string>

#include "experiments/cli/config.h"
#include "experiments/training/network.h"
#include "partition/profile_cluster.h"

namespace millrace::experiments {

/// A model with a random batch for it, as the flags describe them.
class Workload {
 public:
  /// Throws InvalidArgument.
  explicit Workload(const Config& config);

  [[nodiscard]] const torch::nn::Sequential& net() const { return *model_.net; }
  [[nodiscard]] const Network& model() const { return model_; }
  [[nodiscard]] const Batch& sample() const { return sample_; }
  [[nodiscard]] PlannerContext context() const { return {layers_, sample_, system_backend()}; }
  /// Another target for the sample. A memorised batch would give denormal gradients, which are
  /// slow.
  [[nodiscard]] Value fresh_target() const;
  /// The sample with that many fresh targets, already on the devices of a pipeline's plan.
  [[nodiscard]] std::vector<Batch> batches_for(const Plan& plan, int count) const;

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
  std::vector<Layer> layers_;
  Batch sample_;
};

}  // namespace millrace::experiments
