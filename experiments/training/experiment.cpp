#include "experiments/training/experiment.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "experiments/training/pipeline_options.h"
#include "runtime/engine/microbatch.h"

namespace millrace::experiments {

Experiment::Experiment(const Config& config)
    : config_(config),
      saved_plan_(read_plan(config)),
      task_(config, Use::training),
      stream_({.kind = config.stream == "window" ? StreamKind::window : StreamKind::batches,
               .samples = data().size(Split::train),
               .batch_size = config.batch_size,
               .drop_last = config.drop_last,
               .shuffle = !config.no_shuffle,
               .seed = config.seed}),
      steps_(config.steps.value_or(stream_.steps_in(config.epochs))) {}

BatchSize Experiment::size_to_split() const {
  return {batch_size(), millrace::size_to_split(task_.rows(Split::train, 0, 1)).samples_per_row};
}

std::string Experiment::describe() const {
  return fmt::format(
      "{}\ntraining  {} steps on {} of {}, {} at {} ({}), seed{} {}", task_.describe(), steps_,
      config_.stream == "window" ? "a window" : "batches", batch_size(), config_.optimizer,
      config_.lr, config_.lr_schedule, config_.seeds.size() > 1 ? "s" : "",
      fmt::join(config_.seeds.empty() ? std::vector{config_.seed} : config_.seeds, ","));
}

}  // namespace millrace::experiments
