#pragma once

#include <millrace/plan.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "experiments/cli/config.h"
#include "experiments/data/sampler.h"
#include "experiments/training/pipeline_options.h"
#include "experiments/training/task.h"

namespace millrace::experiments {

/// What all the runs of a program share: the task, and the order of its samples.
class Experiment {
 public:
  /// Throws InvalidArgument.
  explicit Experiment(const Config& config);

  [[nodiscard]] const Task& task() const { return task_; }
  [[nodiscard]] const Dataset& data() const { return task_.data(); }
  [[nodiscard]] const Sampler& sampler() const { return sampler_; }
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  /// The size of a full batch, which is below `--batch-size` if the data set is smaller.
  [[nodiscard]] std::int64_t batch_size() const { return sampler_.batch_sizes(steps_).front(); }
  /// The batch's size in rows and tokens, from which the default number of micro-batches follows.
  [[nodiscard]] BatchSize size_to_split() const;
  /// From `--plan`.
  [[nodiscard]] const std::optional<Plan>& saved_plan() const { return saved_plan_; }

  /// Lines that name the model, the data and the amount of training.
  [[nodiscard]] std::string describe() const;

 private:
  Config config_;
  std::optional<Plan> saved_plan_;
  Task task_;
  Sampler sampler_;
  std::int64_t steps_;
};

/// The factor on `--lr` for each of `total_steps` steps, counted from 0.
std::function<double(std::int64_t)> make_lr_schedule(const Config& config, const Sampler& sampler,
                                                     std::int64_t total_steps);

}  // namespace millrace::experiments
