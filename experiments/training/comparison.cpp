#include "experiments/training/comparison.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <fmt/format.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "experiments/cli/console.h"
#include "experiments/output/report_files.h"
#include "experiments/output/run_folder.h"
#include "experiments/schedules.h"
#include "experiments/training/baseline_threads.h"
#include "experiments/training/pipeline_options.h"
#include "experiments/training/run.h"
#include "runtime/checkpoint/store.h"
#include "runtime/engine/setup.h"
#include "runtime/io/file.h"
#include "runtime/util/errors.h"

namespace millrace::experiments {
namespace {

bool is_interleaved(std::string_view schedule) { return schedule == "interleaved"; }

/// By the time that libtorch's error arrives here, only its text is left.
bool is_out_of_memory(std::string_view message) {
  return message.find("out of memory") != std::string_view::npos;
}

/// The flags of one of the `listed` runs. It loses those that are meant for another. A flag that
/// suits none of them stays, for the library to refuse.
Config config_for(const std::string& schedule, Config config,
                  const std::vector<std::string>& listed) {
  const auto is_for_others = [&](bool (*applies)(std::string_view)) {
    return !applies(schedule) && std::ranges::any_of(listed, applies);
  };
  config.schedules = {schedule};
  config.given.insert("--schedule");
  if (is_for_others(is_exact)) {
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
  config.link = "auto";
  const SystemInfo system = system_info();
  if (config.threads) {
    // Each stage has a thread however few are asked for, and the race is for the same cores.
    config.threads = std::max(
        *config.threads, std::min(pipelined.stages() * pipelined.replicas, system.cpu_threads));
  }
  if (!config.devices.empty() || system.gpus > 0) {
    config.devices = {pipelined.devices.front()};
  }
  return config;
}

/// The first run of this order makes the cut. A cut that suits an asynchronous schedule suits the
/// exact ones too. `interleaved` goes first only if the saved plan is one of its own. A run
/// with a checkpoint has the cut already.
std::vector<std::string> planning_order(std::vector<std::string> schedules,
                                        const std::optional<Plan>& saved, const Config& config) {
  std::ranges::stable_sort(schedules, {}, [&](const std::string& schedule) {
    if (is_interleaved(schedule)) {
      return saved && saved->chunks > 1 ? 0 : 4;
    }
    if (config.resume && has_checkpoint(config.out / schedule / kCheckpointFolder)) {
      return 0;
    }
    if (schedule == kAutoSchedule) {
      return 3;
    }
    return is_exact(schedule) ? 2 : 1;
  });
  return schedules;
}

Job plan_run(const Experiment& experiment, const Config& config, const std::optional<Plan>& given) {
  return plan_job(experiment, config, given, config.out / config.schedule());
}

Job plan_beside(const std::vector<Job>& planned, const Experiment& experiment, Config config) {
  if (planned.empty()) {
    return plan_run(experiment, config, experiment.saved_plan());
  }
  const Job& previous = planned.back();
  const int chunks =
      is_interleaved(config.schedule())
          ? default_chunks({.schedule = "interleaved", .chunks = config.chunks.value_or(0)})
          : 1;
  if (config.schedule() == kAutoSchedule || chunks == previous.plan.chunks) {
    Plan plan = previous.plan;
    // They were predicted for another schedule.
    plan.seconds.clear();
    plan.step_seconds = 0;
    return plan_run(experiment, config, plan);
  }
  config.stages = previous.plan.stages();
  config.auto_stages = false;
  config.devices = devices_under(previous.plan, pipeline_options(config, 0));
  config.balance.clear();
  config.plan.clear();
  return plan_run(experiment, config, std::nullopt);
}

Summary run_baseline(const Experiment& experiment, const Lineup& lineup,
                     const std::filesystem::path& folder) {
  Summary summary = blank_summary(experiment, lineup.baseline);
  if (lineup.baseline_obstacle) {
    summary.reason = *lineup.baseline_obstacle;
  } else {
    // The optimizer's state can be what no longer fits, and that shows only in training.
    summary = run_job(experiment, lineup.baseline, folder);
    if (summary.status != Status::failed || !is_out_of_memory(summary.reason)) {
      return summary;
    }
  }
  summary.status = Status::skipped;
  print_notice("Skipping the sequential baseline: it is too big for one device.");
  return summary;
}

}  // namespace

std::vector<std::string> schedules_to_compare(const Config& config) {
  std::vector<std::string> schedules = config.schedules;
  std::erase(schedules, "sequential");
  if (schedules.empty()) {
    throw InvalidArgument(
        "sequential is the baseline; give --schedule something to compare it with, such as online");
  }
  schedules.insert(schedules.begin(), "sequential");
  return schedules;
}

Lineup plan_comparison(const Experiment& experiment, const Config& config) {
  std::vector<std::string> listed = schedules_to_compare(config);
  std::erase(listed, "sequential");

  Lineup lineup;
  for (const std::string& schedule : planning_order(listed, experiment.saved_plan(), config)) {
    lineup.pipelined.push_back(
        plan_beside(lineup.pipelined, experiment, config_for(schedule, config, listed)));
  }
  std::ranges::sort(lineup.pipelined, {}, [&](const Job& job) {
    return std::ranges::find(listed, job.config.schedule());
  });

  const Plan& pipelined = lineup.pipelined.front().plan;
  lineup.baseline = {.config = baseline_config(config, pipelined),
                     .options = {.schedule = "sequential"},
                     .plan = {.balance = {static_cast<int>(pipelined.layers.size())}}};
  try {
    Job& baseline = lineup.baseline;
    baseline = plan_run(experiment, baseline.config, std::nullopt);
    if (!config.threads && baseline.plan.devices.front() == "cpu" && !baseline.finished) {
      baseline.config.threads = baseline.options.threads =
          fastest_thread_count(experiment, baseline);
    }
  } catch (const DoesNotFit& error) {
    lineup.baseline_obstacle = error.what();
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error.what())) {
      throw;
    }
    lineup.baseline_obstacle = message_of(std::current_exception());
  }
  return lineup;
}

Comparison run_comparison(const Experiment& experiment, const Lineup& lineup,
                          const std::filesystem::path& folder) {
  Comparison comparison{.schedules = {lineup.baseline.config.schedule()}};
  for (const Job& job : lineup.pipelined) {
    comparison.schedules.push_back(job.config.schedule());
  }
  // From the start, since it tells a later --overwrite which folders are ours.
  const auto save = [&] { io::write_atomically(folder / kSummaryFile, to_json(comparison)); };
  save();

  print_result("");
  comparison.runs.push_back(
      run_baseline(experiment, lineup, folder / comparison.schedules.front()));
  save();
  for (const Job& job : lineup.pipelined) {
    if (comparison.status() == Status::stopped) {
      break;
    }
    print_result("");
    comparison.runs.push_back(run_job(experiment, job, folder / job.config.schedule()));
    save();
  }
  write_report(folder);
  return comparison;
}

}  // namespace millrace::experiments
