#include "experiments/training/loop.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "experiments/cli/console.h"
#include "experiments/cli/process.h"
#include "experiments/results/run_folder.h"
#include "experiments/results/terminal.h"
#include "experiments/training/experiment.h"
#include "experiments/training/pipeline_options.h"
#include "experiments/training/saved_run.h"

namespace millrace::experiments {
namespace {

constexpr std::int64_t kRecentSteps = 20;
constexpr double kMostSkipped = 0.9;

bool would_replace(const std::filesystem::path& weights, const std::filesystem::path& checkpoint) {
  std::error_code ignored;
  return equivalent(weights, checkpoint.parent_path() / kWeightsFile, ignored) ||
         equivalent(weights.parent_path(), checkpoint, ignored);
}

std::optional<double> mean_of(const std::deque<double>& losses) {
  if (losses.empty()) {
    return std::nullopt;
  }
  return std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size());
}

}  // namespace

TrainingLoop::TrainingLoop(const Experiment& experiment, const TrainingJob& job,
                           const std::filesystem::path& folder, Pipeline& pipeline,
                           BatchLoader* loader, Summary& summary)
    : experiment_(experiment),
      config_(job.config),
      options_(job.options),
      fewest_steps_between_drains_(fewest_steps_between_drains(job)),
      log_every_(config_.log_every.value_or((experiment.steps() + kDefaultTrainRows - 1) /
                                            kDefaultTrainRows)),
      checkpoint_folder_(folder / kCheckpointFolder),
      flags_(training_flags(experiment, job.config, job.options, job.plan)),
      pipeline_(pipeline),
      loader_(loader),
      samples_per_row_(experiment.size_to_split().samples_per_row),
      state_(summary.state),
      history_(summary.history),
      earlier_stage_times_(state_.stage_times),
      log_(folder, history_),
      display_(config_.schedule()),
      drained_at_(state_.steps),
      reached_target_(first_to_reach(history_.tests, config_.target_accuracy).has_value()),
      unsaved_(!job.resumed),
      contention_(pids_on_this_host(config_)),
      metered_seconds_(state_.train_seconds) {}

void TrainingLoop::run(c10::function_ref<void()> after_saving) {
  if (state_.steps > 0) {
    // A signal may have cut short the test that belongs to the checkpoint's step.
    const Step latest = Sampler(experiment_.sampler()).step(state_.steps - 1);
    if (test_is_due(latest, state_.steps)) {
      test(latest);
    }
  }
  Sampler sampler = experiment_.sampler();
  saved_at_ = clock_read_at_ = Clock::now();
  for (std::int64_t steps = state_.steps + 1; steps <= experiment_.steps() && stop_signal() == 0;
       ++steps) {
    const Step step = sampler.step(steps - 1);
    push(steps - 1, step);
    const bool saves = checkpoint_is_due(step, steps);
    if (saves || step.ends_epoch) {
      drain();
    }
    if (test_is_due(step, steps)) {
      test(step);
    }
    if (saves) {
      save(after_saving);
    }
  }
  if (unsaved_) {
    drain();
    save(after_saving);
  }
}

std::vector<StageTimes> TrainingLoop::stage_times() const {
  const std::vector<StageStats> stats = pipeline_.stats().stages;
  std::vector<StageTimes> times = earlier_stage_times_;
  times.resize(stats.size());
  for (std::size_t stage = 0; stage < stats.size(); ++stage) {
    times[stage].busy_seconds += stats[stage].busy_seconds;
    times[stage].waiting_seconds += stats[stage].waiting_seconds;
    times[stage].graph_replays += stats[stage].replays;
    times[stage].graph_captures += stats[stage].captures;
  }
  return times;
}

void TrainingLoop::push(std::int64_t number, const Step& step) {
  const std::int64_t rows = std::ssize(step.samples);
  const TensorBatch batch =
      loader_ != nullptr ? loader_->load(number, 0, rows)
                         : TensorBatch{.targets = experiment_.data().training_targets(
                                           step.samples, experiment_.task().preprocessing().dtype)};
  unsaved_ = true;
  in_flight_.push_back({batch.targets, step.samples_seen, step.first_fresh, step.fresh});
  try {
    loader_ != nullptr ? pipeline_.push(batch.inputs, batch.targets)
                       : pipeline_.push_rows(number, {rows, samples_per_row_});
    if (!std::exchange(has_pushed_, true)) {
      clock_read_at_ = Clock::now();  // Capturing CUDA graphs belongs to the start-up.
    }
  } catch (const NonFiniteLoss&) {
    record_ready_results();  // Those before the failure; then this throws it too.
    throw;
  }
  record_ready_results();
}

void TrainingLoop::drain() {
  await_results();
  pipeline_.drain();
  drained_at_ = state_.steps;
  if (options_.on_nonfinite == OnNonFinite::skip) {
    state_.skipped_steps = pipeline_.stats().skipped;  // With those for their gradient.
  }
  charge_time();
}

void TrainingLoop::record_ready_results() {
  while (const std::optional<Result> result = pipeline_.try_pop()) {
    record(*result);
  }
}

void TrainingLoop::await_results() {
  while (!in_flight_.empty()) {
    if (const std::optional<Result> result = pipeline_.pop(std::chrono::seconds(1))) {
      record(*result);
    }
  }
}

void TrainingLoop::record(const Result& result) {
  const InFlight batch = std::move(in_flight_.front());
  in_flight_.pop_front();
  ++state_.steps;
  state_.samples_seen = batch.samples_seen;
  if (result.outcome == Result::Outcome::skipped) {
    ++state_.skipped_steps;
  } else {
    add_result(result, batch.targets, state_.since_last_test);
    add_result(result, batch.targets, state_.since_last_row);
    record_fresh_samples(result, batch);
    first_loss_ = first_loss_.value_or(result.loss);
    recent_losses_.push_back(result.loss);
    if (std::ssize(recent_losses_) > std::clamp<std::int64_t>(state_.steps / 4, 1, kRecentSteps)) {
      recent_losses_.pop_front();
    }
  }
  charge_time();
  if (state_.steps % log_every_ == 0 || state_.steps == experiment_.steps()) {
    log_training();
  }
  display_.update({.steps = state_.steps,
                   .total_steps = experiment_.steps(),
                   .samples = state_.samples_seen,
                   .seconds = state_.train_seconds,
                   .loss = mean_of(recent_losses_)});
}

void TrainingLoop::record_fresh_samples(const Result& result, const InFlight& batch) {
  if (batch.fresh == 0 || !state_.fresh) {
    return;
  }
  const at::Tensor targets = batch.targets.narrow(0, batch.first_fresh, batch.fresh);
  const at::Tensor correct =
      options_.metric(result.output.narrow(0, batch.first_fresh, batch.fresh), targets);
  if (correct.defined()) {
    add_result({.loss = 0, .metric = correct.item<double>()}, targets, *state_.fresh);
  }
}

void TrainingLoop::log_training() {
  const double factor = options_.lr_schedule ? options_.lr_schedule(state_.steps - 1) : 1;
  log_.append(history_.train_rows.emplace_back(
      TrainRow{.step = state_.steps,
               .samples_seen = state_.samples_seen,
               .seconds = state_.train_seconds,
               .lr = config_.lr * factor,
               .train = std::exchange(state_.since_last_row, {}).score()}));
}

void TrainingLoop::charge_time() {
  const Clock::time_point before = std::exchange(clock_read_at_, Clock::now());
  state_.train_seconds += std::chrono::duration<double>(clock_read_at_ - before).count();
}

bool TrainingLoop::test_is_due(const Step& step, std::int64_t steps) const {
  const Metrics last = history_.tests.empty() ? Metrics() : history_.tests.back();
  if (steps == last.step || steps == experiment_.steps()) {
    return steps != last.step;
  }
  std::optional<std::int64_t> every = config_.eval_every;
  if (!every && config_.target_accuracy && !reached_target_) {
    // Once an epoch would be too coarse a clock.
    constexpr std::int64_t kTestsAnEpoch = 10;
    every = (experiment_.data().size(Split::train) + kTestsAnEpoch - 1) / kTestsAnEpoch;
  }
  return every ? step.samples_seen / *every > last.samples_seen / *every : step.ends_epoch;
}

bool TrainingLoop::checkpoint_is_due(const Step& step, std::int64_t steps) const {
  const std::optional<std::int64_t>& every = config_.checkpoint_every;
  const std::optional<double>& seconds = config_.checkpoint_seconds;
  return steps == experiment_.steps() || (every && steps % *every == 0) ||
         (seconds && steps - drained_at_ >= fewest_steps_between_drains_ &&
          Clock::now() - saved_at_ >= std::chrono::duration<double>(*seconds)) ||
         (!every && !seconds && step.ends_epoch);
}

void TrainingLoop::test(const Step& step) {
  await_results();  // Evaluation would wait for them too, but off the training clock.
  if (const std::optional<Score> score =
          evaluate(pipeline_, experiment_.task(), test_batch_size(config_, experiment_.task()))) {
    unsaved_ = true;
    const Metrics& metrics = history_.tests.emplace_back(
        Metrics{.step = state_.steps,
                .samples_seen = step.samples_seen,
                .epoch = step.epoch + 1,
                .seconds = state_.train_seconds,
                .lr = pipeline_.stats().lr,
                .train = std::exchange(state_.since_last_test, {}).score(),
                .test = *score});
    log_.append(metrics);
    reached_target_ = reached_target_ || first_to_reach({&metrics, 1}, config_.target_accuracy);
    // Even if the loss is not finite: early on, a deep network's batch-norm statistics can lag so
    // far behind its weights, and catch up later.
    print_notice(describe_metrics(config_.schedule(), metrics));
  }
  clock_read_at_ = Clock::now();
}

void TrainingLoop::require_sound_end() const {
  if (state_.steps < experiment_.steps()) {
    return;
  }
  // Under partime, the first steps have no gradient that could be skipped.
  const std::int64_t updates = state_.steps - (fewest_steps_between_drains_ / 2);
  if (static_cast<double>(state_.skipped_steps) >= kMostSkipped * static_cast<double>(updates)) {
    throw NonFiniteLoss(
        fmt::format("{} of {} steps were skipped for a loss or gradient that is not finite; "
                    "--on-nonfinite stop says where",
                    state_.skipped_steps, state_.steps),
        state_.steps);
  }
  if (history_.tests.empty() || history_.tests.back().step != state_.steps) {
    return;
  }
  // Where the starting weights would be replaced, a loss that has exploded counts too. Elsewhere it
  // may only mean that a deep network's batch-norm statistics still lag.
  constexpr double kExplosion = 100;
  const double loss = history_.tests.back().test.loss;
  const bool has_exploded = first_loss_ && loss > kExplosion * std::max(*first_loss_, 1.0);
  if (!std::isfinite(loss) || (has_exploded && would_replace(config_.init, checkpoint_folder_))) {
    throw NonFiniteLoss(
        fmt::format("the test loss is {} after step {}; try a lower --lr", loss, state_.steps),
        state_.steps);
  }
}

void TrainingLoop::save(c10::function_ref<void()> after_saving) {
  if (std::error_code ignored;
      equivalent(config_.init.parent_path(), checkpoint_folder_, ignored)) {
    require_sound_end();  // This save removes the starting weights.
  }
  archive_rows(state_, history_, checkpoint_folder_);
  const double before = std::exchange(metered_seconds_, state_.train_seconds);
  state_.contended_seconds += contention_.take_share() * (state_.train_seconds - before);
  state_.stage_times = stage_times();
  pipeline_.save(checkpoint_folder_, to_notes(flags_, state_, history_),
                 experiment_.task().metadata());
  after_saving();
  unsaved_ = false;
  saved_at_ = clock_read_at_ = Clock::now();
}

}  // namespace millrace::experiments
