#include "experiments/training/planning.h"

#include <millrace/balance.h>
#include <millrace/error.h>
#include <millrace/pipeline.h>

#include <fmt/format.h>

#include <string_view>
#include <vector>

#include "experiments/cli/console.h"
#include "experiments/results/run_folder.h"
#include "experiments/training/evaluation.h"
#include "experiments/training/experiment.h"
#include "experiments/training/other_ranks.h"
#include "experiments/training/pipeline_options.h"
#include "experiments/training/saved_run.h"
#include "runtime/model/layers.h"
#include "runtime/schedule/plans.h"

namespace millrace::experiments {
namespace {

/// Returns the plan with its devices and layers filled in.
Plan try_evaluating(const Experiment& experiment, const Network& model, const TrainingJob& job) {
  Options options = job.options;
  options.keep_outputs = true;
  Pipeline pipeline = pipeline_on_all_ranks(job.config, model, job.plan, options);
  try_testing(pipeline, experiment.task(), test_batch_size(job.config, experiment.task()));
  return pipeline.plan();
}

/// `balance()` on a batch of `rows` samples. It tries the smallest micro-batch of those.
Plan balance_on(std::int64_t rows, const Experiment& experiment, const Config& config,
                const Network& model, const Options& options) {
  try {
    return balance_on_all_ranks(config, model, experiment.task().rows(Split::train, 0, rows),
                                options);
  } catch (const DoesNotFit&) {
    throw;
  } catch (const InvalidArgument& error) {
    const std::string_view cause = error.what();
    if (rows != experiment.batch_size()) {
      throw InvalidArgument(
          fmt::format("{}. That is each epoch's last batch, of size {}; --drop-last leaves it out",
                      cause, rows));
    }
    if (cause.find("more than 1 value per channel") != std::string_view::npos) {
      throw InvalidArgument(
          fmt::format("{}. Batch norm needs two samples there; give a larger --batch-size{}", cause,
                      rows > 1 ? " or fewer --microbatches" : ""));
    }
    throw;
  }
}

/// `partime` drops the gradients that are under way at a drain.
void require_steps_between_drains(const Experiment& experiment, const TrainingJob& job) {
  const std::int64_t fewest = fewest_steps_between_drains(job);
  const std::int64_t steps = experiment.steps();
  const auto refuse = [&](std::string_view what, std::int64_t has, std::int64_t needs) {
    throw InvalidArgument(fmt::format(
        "under partime, the first of {} stages gets no gradient for {} steps after each drain, and "
        "{} only {}; make that at least {}, or give fewer --stages",
        job.plan.stages(), fewest / 2, what, has, needs));
  };
  if (steps <= fewest / 2) {
    refuse("the run has", steps, (fewest / 2) + 1);
  }
  if (const std::int64_t every = job.config.checkpoint_every.value_or(steps);
      every < std::min(fewest, steps)) {
    refuse("--checkpoint-every leaves", every, fewest);
  }
  const Sampler& sampler = experiment.sampler();
  if (const std::int64_t epoch = sampler.steps_in(2) - sampler.steps_in(1);
      epoch < fewest && sampler.steps_in(1) < steps) {
    refuse("an epoch has", epoch, fewest);
  }
}

/// Takes the `given` plan or makes one.
TrainingJob plan_with(const Experiment& experiment, const Config& config,
                      const std::optional<Plan>& given) {
  if (terminal_columns()) {
    print_transient(fmt::format("planning {}...", config.schedule()));
  }
  const Network model = experiment.task().fresh_network();
  const std::vector<Layer>& layers = model.layers;
  const auto layer_count = static_cast<int>(layers.size());
  TrainingJob job{.config = config, .options = pipeline_options(config, layer_count)};
  job.options.loss = model.loss();
  job.options.metric = model.metric();
  job.options.lr_schedule = make_lr_schedule(config, experiment.sampler(), experiment.steps());

  if (given) {
    job.options = following(*given, job.options, config);
  }
  require_work_for_all(config, job.options, layer_count);

  std::vector<std::int64_t> untried = experiment.sampler().batch_sizes(experiment.steps());
  if (given) {
    job.plan = *given;
    job.plan.channels_last = job.options.layout == Layout::channels_last;
    if (job.options.schedule != job.plan.schedule) {
      job.plan.schedule.clear();
      job.plan.recompute = false;
      job.plan.advised_microbatches = 0;
    }
    require_same_model(*given, names_of(layers), parameter_counts(layers));
  }
  if (!given || job.options.schedule == kAutoSchedule) {
    Options options = job.options;
    if (given) {
      options.devices = devices_under(*given, options, process_count(config));
    }
    job.plan = balance_on(untried.front(), experiment, config, model, options);
    job.options = with_choices_of(job.plan, job.options);
    untried.erase(untried.begin());
  }
  job.plan = try_evaluating(experiment, model, job);
  require_steps_between_drains(experiment, job);

  // With these, `balance()` only makes a dry run of the plan, and checks a memory limit.
  Options planned = job.options;
  planned.balance = job.plan.balance;
  planned.chunks = job.plan.chunks;
  planned.replicas = job.plan.replicas;
  planned.auto_replicas = false;
  planned.devices = devices_under(job.plan, job.options, process_count(config));
  planned.layout = job.plan.channels_last ? Layout::channels_last : Layout::contiguous;
  for (const std::int64_t rows : untried) {
    balance_on(rows, experiment, config, model, planned);
  }
  return job;
}

TrainingJob plan_beyond(const SavedRun& saved, const Experiment& experiment, const Config& config,
                        const std::optional<Plan>& given) {
  if (still_fits(saved.plan, config)) {
    try {
      return plan_with(experiment, config, saved.plan);
    } catch (const DoesNotFit& error) {
      print_notice(fmt::format("The checkpoint's plan no longer fits: {}", error.what()));
    }
  }
  return plan_with(experiment, config, given);
}

}  // namespace

std::int64_t fewest_steps_between_drains(const TrainingJob& job) {
  return job.options.schedule == "partime" ? std::int64_t{4} * (job.plan.stages() - 1) : 0;
}

TrainingJob plan_job(const Experiment& experiment, const Config& config,
                     const std::optional<Plan>& given, const std::filesystem::path& folder) {
  const std::optional<SavedRun> saved = config.resume ? find_saved_run(folder) : std::nullopt;
  if (!saved) {
    if (config.resume && std::filesystem::exists(folder / kMetricsFile)) {
      print_notice(
          fmt::format("{} has no checkpoint yet, so the run starts again.", folder.string()));
    }
    return plan_with(experiment, config, given);
  }
  require_same_training(*saved, experiment, config);
  TrainingJob job = plan_beyond(*saved, experiment,
                                with_saved_rule(config, *saved, experiment, saved->plan), given);
  // Other stages have other defaults.
  if (const Config same = with_saved_rule(config, *saved, experiment, job.plan);
      same.microbatches != job.config.microbatches ||
      same.online_delay != job.config.online_delay) {
    job = plan_with(experiment, same, job.plan);
  }
  require_same_schedule(*saved, experiment, job.options, job.plan);
  job.resumed = saved;
  const std::vector<Metrics>& tests = saved->history.tests;
  job.is_finished = !tests.empty() && tests.back().step == experiment.steps();
  const bool has_same_cut =
      job.plan.balance == saved->plan.balance && job.plan.chunks == saved->plan.chunks;
  if (!has_same_cut && !job.is_finished) {
    job.resumed->state.stage_times.clear();
  }
  return job;
}

}  // namespace millrace::experiments
