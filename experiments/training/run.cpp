#include "experiments/training/run.h"

#include <millrace/error.h>
#include <millrace/pipeline.h>

#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "experiments/cli/console.h"
#include "experiments/cli/process.h"
#include "experiments/results/report/report.h"
#include "experiments/results/run_folder.h"
#include "experiments/results/terminal.h"
#include "experiments/training/loop.h"
#include "experiments/training/other_ranks.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/util/errors.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

namespace fs = std::filesystem;

DataSpec data_spec_of(const Experiment& experiment, const Config& config) {
  const Dataset& data = experiment.data();
  const Images* images = data.images(Split::train);
  const auto [mean, stddev] =
      experiment.task().preprocessing().normalization.value_or(Normalization());
  return {.resolution = data.resolution(),
          .channels = images != nullptr ? std::optional(images->channels) : std::nullopt,
          .mean = mean,
          .stddev = stddev,
          .seed = config.seed,
          .steps = experiment.steps(),
          .checksum = data.checksum()};
}

/// Throws NonFiniteLoss if the run has diverged.
void train_and_save(const Experiment& experiment, const TrainingJob& job, const fs::path& folder,
                    Summary& summary) {
  RunState& state = summary.state;
  const auto write_summary = [&] { io::write_atomically(folder / kSummaryFile, to_json(summary)); };
  write_summary();
  // A resumed run that is killed must not leave a report that calls it completed.
  fs::remove(folder / kReportFile);
  io::write_atomically(folder / kPlanFile, to_json(summary.plan));
  const Network model = experiment.task().fresh_network();
  Options options = job.options;
  options.trace = true;
  options.keep_outputs = job.config.stream == "window";  // To score the new sample alone.
  if (!job.config.trace) {
    options.trace_limit = timeline_events(job.plan, summary.microbatches);
  }
  const auto loader = std::make_shared<BatchLoader>(
      experiment.data(), experiment.task().preprocessing(), job.config, experiment.steps(),
      at::Device(job.plan.devices.front()));
  // A single replica's input is on rank 0 anyway.
  const bool is_shared = job.plan.replicas > 1 && process_count(job.config) > 1 &&
                         share_loading(job.config, data_spec_of(experiment, job.config));
  options.load_rows = BatchLoader::as_function(loader);
  Pipeline pipeline = pipeline_on_all_ranks(job.config, model, job.plan, options);
  if (job.resumed) {
    pipeline.load(folder / kCheckpointFolder);
  }

  TrainingLoop loop(experiment, job, folder, pipeline, is_shared ? nullptr : loader.get(), summary);
  const auto record_pipeline = [&, first_step = state.steps] {
    state.stage_times = job.is_finished ? job.resumed->state.stage_times : loop.stage_times();
    report_graph_obstacles(pipeline.stats().stages);
    if (!job.resumed || state.steps > first_step) {
      write_timeline(folder, pipeline.trace(), summary);
    }
  };
  try {
    loop.run([&] {
      // A later --resume can then tell a lost checkpoint from one that was never saved.
      if (!std::exchange(summary.checkpoint_saved, true)) {
        write_summary();
      }
    });
  } catch (...) {
    record_pipeline();
    throw;
  }
  record_pipeline();

  // Weights whose last test went wrong may still be of use, so they are saved, but never over
  // earlier ones.
  if (fs::exists(folder / kWeightsFile)) {
    loop.require_sound_end();
  }
  pipeline.save_weights(folder / kWeightsFile, experiment.task().metadata());
  summary.weights_saved = true;
  loop.require_sound_end();
  if (!summary.history.tests.empty() && summary.history.tests.back().step == experiment.steps()) {
    summary.test = summary.history.tests.back().test;
  }
}

void announce_resuming(const RunState& state, const Experiment& experiment, const Config& config) {
  if (state.steps == experiment.steps()) {
    print_result(
        fmt::format("resumed   {} at step {}, which is the last", config.schedule(), state.steps));
    return;
  }
  print_result(fmt::format("resumed   at step {} of {}", state.steps, experiment.steps()));
  if (state.planned_steps != experiment.steps() &&
      (config.lr_schedule == "linear" || config.lr_schedule == "cosine")) {
    print_notice(
        fmt::format("The run was to have {} steps; the rate now follows the {} schedule for {}.",
                    state.planned_steps, config.lr_schedule, experiment.steps()));
  }
}

void warn_of_shuffled_partime(const TrainingJob& job) {
  if (job.options.schedule == "partime" && job.plan.stages() > 1 &&
      job.config.stream == "batches") {
    print_warning(
        "partime needs neighbouring inputs to be alike, and learns badly from fresh or shuffled "
        "batches; give --stream window, or --schedule online");
  }
}

}  // namespace

Summary blank_summary(const Experiment& experiment, const TrainingJob& job) {
  const Settings settings = resolve_options(job.plan, job.options, experiment.size_to_split());
  const Plan& plan = job.is_finished ? job.resumed->plan : job.plan;
  return {.config = job.config,
          .dataset = experiment.data().name(),
          .synthetic = experiment.data().synthetic(),
          .plan = plan,
          .processes = processes_of(job.config, plan),
          .schedule = job.is_finished ? job.resumed->flags.at("--schedule") : job.options.schedule,
          .recompute = job.options.recompute,
          .microbatches = settings.microbatches,
          .online = settings.online,
          .trial_steps = settings.takes_trial_steps,
          .test_samples = experiment.data().size(Split::test)};
}

Summary run_job(const Experiment& experiment, const TrainingJob& job, const fs::path& folder) {
  Summary summary = blank_summary(experiment, job);
  if (!job.is_finished) {
    print_result(describe_plan(job.config, job.options, job.plan, experiment.size_to_split()));
    warn_of_shuffled_partime(job);
  }
  RunState& state = summary.state;
  if (job.resumed) {
    state = job.resumed->state;
    summary.history = job.resumed->history;
    announce_resuming(state, experiment, job.config);
    summary.timeline = earlier_timeline(folder);  // It stays if no further step is made.
  }
  state.planned_steps = experiment.steps();
  if (!job.is_finished || state.threads_per_stage == 0) {
    state.threads_per_stage = resolve_options(job.plan, job.options).threads_per_cpu_stage;
  }
  summary.checkpoint_saved = job.resumed.has_value();
  if (job.is_finished && holds_completed_run(folder, state.steps)) {
    summary.status = Status::completed;
    summary.test = summary.history.tests.back().test;
    summary.weights_saved = true;
    return summary;
  }
  io::create_folder(folder);

  try {
    train_and_save(experiment, job, folder, summary);
    summary.status = summary.test ? Status::completed : Status::stopped;
    if (summary.status == Status::stopped) {
      summary.reason = fmt::format("signal {} arrived", stop_signal());
    }
  } catch (const NonFiniteLoss& error) {
    summary.status = Status::diverged;
    summary.reason = error.what();
    summary.diverged_at_step = error.step();
  } catch (const NonFiniteState& error) {
    summary.status = Status::diverged;
    summary.reason = fmt::format("after step {}, {}; try a lower --lr", state.steps, error.what());
    summary.diverged_at_step = state.steps;
  } catch (...) {
    summary.status = Status::failed;
    summary.reason = message_of(std::current_exception());
    summary.ran_out_of_memory = is_out_of_memory(std::current_exception());
  }

  if (summary.status != Status::completed) {
    print_notice(
        fmt::format("{} {}: {}", job.config.schedule(), name_of(summary.status), summary.reason));
  }
  if (state.skipped_steps > 0) {
    print_warning(
        fmt::format("{} of {} steps were skipped for a loss or gradient that is not finite",
                    state.skipped_steps, state.steps));
  }
  io::write_atomically(folder / kSummaryFile, to_json(summary));
  write_report(folder, render_report(summary));
  return summary;
}

}  // namespace millrace::experiments
