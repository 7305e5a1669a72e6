#include "experiments/training/experiment.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <memory>
#include <numbers>

#include "experiments/training/batch_loader.h"

namespace millrace::experiments {
namespace {

double fraction(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace

Experiment::Experiment(const Config& config)
    : config_(config),
      saved_plan_(read_plan(config)),
      task_(config, Use::training),
      sampler_(make_sampler(config, data())),
      steps_(config.steps.value_or(sampler_.steps_in(config.epochs))) {}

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

std::function<double(std::int64_t)> make_lr_schedule(const Config& config, const Sampler& sampler,
                                                     std::int64_t total_steps) {
  return [shape = config.lr_schedule, gamma = config.gamma.value_or(kDefaultGamma),
          warmup = config.warmup_steps, sampler, total_steps](std::int64_t step) {
    const double per_epoch = shape == "step" ? std::pow(gamma, sampler.epoch_of(step)) : 1;
    if (step < warmup) {
      return per_epoch * fraction(step + 1, warmup);
    }
    const double elapsed = fraction(step - warmup, total_steps - warmup);
    if (shape == "linear") {
      return 1 - elapsed;
    }
    if (shape == "cosine") {
      return (1 + std::cos(std::numbers::pi * elapsed)) / 2;
    }
    return per_epoch;
  };
}

}  // namespace millrace::experiments
