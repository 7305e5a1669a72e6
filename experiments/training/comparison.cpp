#include "experiments/training/comparison.h"

#include <millrace/error.h>
#include <millrace/planner.h>
#include <millrace/system.h>

#include <fmt/format.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "experiments/cli/config.h"
#include "experiments/cli/console.h"
#include "experiments/results/report/report.h"
#include "experiments/results/run_folder.h"
#include "experiments/training/pipeline_options.h"
#include "experiments/training/run.h"
#include "runtime/device/cpu.h"
#include "runtime/util/errors.h"
#include "runtime/util/file.h"
#include "runtime/util/numbers.h"

namespace millrace::experiments {
namespace {

/// The number of threads with which a job of one CPU stage is fastest, by short timed runs. A
/// resumed job keeps its number, because the last bits of the result depend on it.
int fastest_thread_count(const Experiment& experiment, const TrainingJob& job) {
  int best = usable_cpu_threads();
  if (job.resumed && job.resumed->state.threads_per_stage > 0) {
    return std::min(best, job.resumed->state.threads_per_stage);
  }
  if (best == 1) {
    return best;
  }

  const Network model = experiment.task().fresh_network();
  const Batch sample = experiment.task().rows(Split::train, 0, experiment.batch_size());
  const auto step_seconds = [&](int threads, int steps) {
    Options options = job.options;
    options.threads = threads;
    options.alone = true;
    const BenchmarkOptions once{.turns = 1, .seconds_a_turn = 0, .fewest_steps = steps};
    return benchmark_cuts(model.model(), sample, job.plan, options, {job.plan.balance}, once)
        .front()
        .step_seconds();
  };

  try {
    constexpr double kSecondsATurn = 0.25;
    constexpr int kMostTurns = 3;
    const double step = std::max(step_seconds(best, 1), 1e-6);
    // A short training is not worth long timed runs.
    const int steps = static_cast<int>(
        std::clamp(kSecondsATurn / step, 1.0, std::max(experiment.steps() / 10.0, 1.0)));
    const int turns = step > kSecondsATurn ? 1 : kMostTurns;
    // In turns, since the machine's speed may drift. Halving stops once it no longer pays.
    for (; best > 1; best /= 2) {
      std::vector<double> ratios;
      while (std::ssize(ratios) < turns) {
        ratios.push_back(step_seconds(best / 2, steps) / step_seconds(best, steps));
      }
      if (median(ratios) >= 1) {
        break;
      }
    }
  } catch (const NonFiniteLoss&) {  // NOLINT(bugprone-empty-catch): the run will report it.
  }
  return best;
}

bool is_interleaved(std::string_view schedule) { return schedule == "interleaved"; }

/// The flags for one of the `listed` schedules, without those that only suit another of them. A
/// flag that suits none of them stays, so that the library refuses it.
Config config_for(const std::string& schedule, Config config,
                  const std::vector<std::string>& listed) {
  const auto is_for_others = [&](bool (*applies)(std::string_view)) {
    return !applies(schedule) && std::ranges::any_of(listed, applies);
  };
  config.schedules = {schedule};
  config.given.insert("--schedule");
  // Under checkpoint format 1 these flags did not apply to `online`, so such a run goes on without
  // them.
  const auto began_without_them = [&] {
    const std::optional<SavedRun> saved =
        config.resume ? find_saved_run(config.out / schedule) : std::nullopt;
    return saved && saved->format == 1;
  };
  if (is_for_others(accumulates) || (is_for_others(is_exact) && began_without_them())) {
    config.microbatches.reset();
    config.max_microbatch_size.reset();
    config.clip_norm.reset();
    config.replicas = 1;
    config.auto_replicas = false;
  }
  if (is_for_others(is_interleaved)) {
    config.chunks.reset();
  }
  if (schedule != "online") {
    config.online_delay.reset();
    config.online_damping.reset();
    config.online_reach.reset();
    config.online_ramp.reset();
  }
  return config;
}

Config baseline_config(Config config, const Plan& pipelined) {
  config = config_for("sequential", std::move(config), {});
  config.stages = 1;
  config.is_baseline = true;
  config.replicas.reset();
  config.auto_stages = config.auto_replicas = false;
  config.balance.clear();
  config.equal_balance = false;
  config.plan.clear();
  config.microbatches.reset();
  config.chunks.reset();
  config.recompute = false;
  config.link = Link::automatic;
  const SystemInfo system = system_info();
  if (config.threads) {
    // Each stage has a thread however few are asked for, so the baseline gets as many.
    config.threads = std::max(
        *config.threads, std::min(pipelined.stages() * pipelined.replicas, system.cpu_threads));
  }
  if (!config.devices.empty() || system.gpus > 0) {
    config.devices = {pipelined.devices.front()};
  }
  return config;
}

/// Orders the schedules for planning; the first one decides the cut for all. A run with a
/// checkpoint has the cut already. Asynchronous schedules come next, because their cut also suits
/// the exact ones. One with several chunks a stage goes first only if the saved plan has those.
std::vector<std::string> planning_order(std::vector<std::string> schedules,
                                        const std::optional<Plan>& saved, const Config& config) {
  std::ranges::stable_sort(schedules, {}, [&](const std::string& schedule) {
    if (default_chunks({.schedule = schedule}) > 1) {
      return saved && saved->chunks > 1 ? 0 : 4;
    }
    if (config.resume &&
        holds_checkpoint(config.out / folder_of_run(config_for(schedule, config, {})))) {
      return 0;
    }
    if (schedule == kAutoSchedule) {
      return 3;
    }
    return is_exact(schedule) ? 2 : 1;
  });
  return schedules;
}

TrainingJob plan_run(const Experiment& experiment, const Config& config,
                     const std::optional<Plan>& given) {
  return plan_job(experiment, config, given, config.out / folder_of_run(config));
}

TrainingJob plan_beside(const std::vector<TrainingJob>& planned, const Experiment& experiment,
                        Config config) {
  if (planned.empty()) {
    return plan_run(experiment, config, experiment.saved_plan());
  }
  const TrainingJob& previous = planned.back();
  const int chunks =
      default_chunks({.schedule = config.schedule()}) > 1 ? chunks_per_stage(config) : 1;
  if (config.schedule() == kAutoSchedule || chunks == previous.plan.chunks) {
    Plan plan = previous.plan;
    // They were predicted for another schedule.
    plan.seconds.clear();
    plan.step_seconds = 0;
    return plan_run(experiment, config, plan);
  }
  config.stages = previous.plan.stages();
  config.auto_stages = false;
  config.devices = devices_under(previous.plan, pipeline_options(config, 0), process_count(config));
  config.balance.clear();
  config.plan.clear();
  return plan_run(experiment, config, std::nullopt);
}

Summary run_baseline(const Experiment& experiment, const ComparisonPlan& planned,
                     const std::filesystem::path& folder) {
  Summary summary = blank_summary(experiment, planned.baseline);
  if (planned.baseline_obstacle) {
    summary.reason = *planned.baseline_obstacle;
  } else {
    // The optimizer's state can be what no longer fits, and that shows only in training.
    summary = run_job(experiment, planned.baseline, folder);
    if (!summary.ran_out_of_memory) {
      return summary;
    }
  }
  summary.status = Status::skipped;
  print_notice("Skipping the sequential baseline: it is too big for one device.");
  return summary;
}

/// The schedules to compare, without "sequential".
std::vector<std::string> pipelined_schedules(const Config& config) {
  std::vector<std::string> schedules = config.schedules;
  std::erase(schedules, "sequential");
  if (schedules.empty()) {
    throw InvalidArgument(
        "sequential is the baseline; give --schedule something to compare it with, such as online");
  }
  return schedules;
}

std::vector<std::uint64_t> seeds_of(const Config& config) {
  return config.seeds.empty() ? std::vector{config.seed} : config.seeds;
}

std::vector<Config> with_each_stage_count(Config config) {
  // A single count also goes into the folders' names, so that a resumed study can add others.
  if (config.stages && config.is_study()) {
    config.stage_counts = {*config.stages};
  }
  std::vector<Config> configs;
  for (const int count : config.stage_counts) {
    configs.emplace_back(config).stages = count;
  }
  return configs.empty() ? std::vector{config} : configs;
}

std::vector<TrainingJob> plan_schedules(const Experiment& experiment, const Config& config) {
  const std::vector<std::string> listed = pipelined_schedules(config);
  std::vector<TrainingJob> jobs;
  for (const std::string& schedule : planning_order(listed, experiment.saved_plan(), config)) {
    jobs.push_back(plan_beside(jobs, experiment, config_for(schedule, config, listed)));
  }
  std::ranges::sort(jobs, {}, [&](const TrainingJob& job) {
    return std::ranges::find(listed, job.config.schedule());
  });
  return jobs;
}

ComparisonPlan for_seed(std::uint64_t seed, const Experiment& experiment, ComparisonPlan planned) {
  const auto plan_again = [&](TrainingJob& job) {
    job.config.seed = seed;
    job = plan_run(experiment, job.config, job.plan);
  };
  planned.baseline.config.seed = seed;
  if (!planned.baseline_obstacle) {
    plan_again(planned.baseline);
  }
  std::ranges::for_each(planned.pipelined, plan_again);
  return planned;
}

}  // namespace

std::vector<std::string> folders_of_comparison(const Config& config) {
  std::vector<std::string> folders;
  for (const std::uint64_t seed : seeds_of(config)) {
    Config baseline = config_for("sequential", config, {});
    baseline.seed = seed;
    baseline.is_baseline = true;
    folders.push_back(folder_of_run(baseline));
    for (Config& each : with_each_stage_count(config)) {
      each.seed = seed;
      for (const std::string& schedule : pipelined_schedules(config)) {
        folders.push_back(folder_of_run(config_for(schedule, each, {})));
      }
    }
  }
  return folders;
}

ComparisonPlan plan_comparison(const Experiment& experiment, const Config& config) {
  ComparisonPlan planned;
  for (const Config& each : with_each_stage_count(config)) {
    std::ranges::move(plan_schedules(experiment, each), std::back_inserter(planned.pipelined));
  }

  const Plan& pipelined =
      std::ranges::max_element(planned.pipelined, {}, [](const TrainingJob& job) {
        return job.plan.stages();
      })->plan;
  planned.baseline = {
      .config = baseline_config(config, pipelined),
      .options = {.schedule = "sequential", .devices = {"cpu"}, .alone = true},
      .plan = {.balance = {static_cast<int>(pipelined.layers.size())}, .layers = pipelined.layers}};
  try {
    TrainingJob& baseline = planned.baseline;
    baseline = plan_run(experiment, baseline.config, std::nullopt);
    if (!config.threads && baseline.plan.devices.front() == "cpu") {
      baseline.config.threads = baseline.options.threads =
          fastest_thread_count(experiment, baseline);
    }
  } catch (...) {
    if (!is_out_of_memory(std::current_exception())) {
      throw;
    }
    planned.baseline_obstacle = message_of(std::current_exception());
  }
  return planned;
}

Comparison run_comparison(Experiment experiment, const Config& config, ComparisonPlan planned,
                          const std::filesystem::path& folder) {
  Comparison comparison{.schedules = pipelined_schedules(config),
                        .folders = folders_of_comparison(config)};
  comparison.schedules.insert(comparison.schedules.begin(), "sequential");
  // The summary is saved before the first run, because it tells a later --overwrite which folders
  // are ours. A comparison with nothing left to do writes nothing, so it also ends well on a full
  // disk.
  const bool is_finished = config.resume &&
                           holds_completed_comparison(folder, comparison.folders) &&
                           (planned.baseline.is_finished || planned.baseline_obstacle) &&
                           std::ranges::all_of(planned.pipelined, &TrainingJob::is_finished);
  const auto save = [&] {
    if (!is_finished) {
      io::write_atomically(folder / kSummaryFile, to_json(comparison));
      std::filesystem::remove(folder / kReportFile);
    }
  };
  save();
  const auto run = [&](const TrainingJob& job,
                       c10::function_ref<Summary(std::filesystem::path)> train) {
    if (comparison.status() != Status::stopped) {
      print_result(config.is_study() ? "\nrun       " + folder_of_run(job.config) : "");
      comparison.runs.push_back(train(folder / folder_of_run(job.config)));
      if (config.is_study()) {
        // Its report shows no timelines, and it may have hundreds of runs.
        comparison.runs.back().timeline.clear();
        comparison.runs.back().timeline.shrink_to_fit();
      }
      save();
    }
  };

  // Only one copy of the data is in memory at a time.
  std::optional<Experiment> current = std::move(experiment);
  for (const std::uint64_t seed : seeds_of(config)) {
    if (seed != config.seed && comparison.status() != Status::stopped) {
      Config seeded = config;
      seeded.seed = seed;
      planned = for_seed(seed, current.emplace(seeded), std::move(planned));
    }
    run(planned.baseline, [&](const auto& out) { return run_baseline(*current, planned, out); });
    for (const TrainingJob& job : planned.pipelined) {
      run(job, [&](const auto& out) { return run_job(*current, job, out); });
    }
  }
  if (!is_finished) {
    write_report(folder, render_report(comparison));
  }
  return comparison;
}

}  // namespace millrace::experiments
