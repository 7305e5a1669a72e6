#pragma once

#include <millrace/plan.h>

#include <cstdint>
#include <optional>
#include <string>

#include "experiments/data/stream.h"
#include "experiments/training/task.h"
#include "runtime/engine/resolved_options.h"

namespace millrace::experiments {

/// What all the runs of a program share: the task, and the order of its samples.
class Experiment {
 public:
  /// Throws InvalidArgument.
  explicit Experiment(const Config& config);

  [[nodiscard]] const Task& task() const { return task_; }
  [[nodiscard]] const Corpus& data() const { return task_.data(); }
  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  /// Of a full batch, which is smaller than `--batch-size` if the data set is.
  [[nodiscard]] std::int64_t batch_size() const { return stream_.batch_sizes(steps_).front(); }
  /// The same, as the default count of micro-batches takes it.
  [[nodiscard]] BatchSize size_to_split() const;
  /// From `--plan`.
  [[nodiscard]] const std::optional<Plan>& saved_plan() const { return saved_plan_; }

  /// Lines that name the model, the data and the amount of training.
  [[nodiscard]] std::string describe() const;

 private:
  Config config_;
  std::optional<Plan> saved_plan_;
  Task task_;
  Stream stream_;
  std::int64_t steps_;
};

}  // namespace millrace::experiments
