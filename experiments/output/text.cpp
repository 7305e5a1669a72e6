#include "experiments/output/text.h"

#include <millrace/system.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "experiments/cli/console.h"
#include "experiments/datasets/dataset.h"
#include "experiments/output/groups.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/comm/world.h"
#include "runtime/engine/resolved_options.h"

namespace millrace::experiments {
namespace {

/// Where a plan's workers are, and their threads.
Placement placement_of(const Config& config, const Plan& plan) {
  Options options = rank_options(config);
  options.schedule = "interleaved";  // It takes any plan.
  options.microbatches = plan.replicas;
  options.threads = config.threads.value_or(0);
  return resolve(options, plan, static_cast<int>(plan.layers.size()), system_backend());
}

std::string describe_processes(const Config& config, const Placement& placement) {
  const World* const world = world_of(rank_options(config));
  if (world == nullptr) {
    return "";
  }
  std::set<std::string> hosts;
  for (const int rank : placement.ranks) {
    hosts.insert(world->rank_infos()[rank].host);
  }
  return fmt::format(", in {} of {} processes on {}", placement.processes(), world->size(),
                     counted(std::ssize(hosts), "host"));
}

std::string describe_ranks(const Placement& placement, int stage) {
  std::set<int> ranks;
  for (int replica = 0; replica < placement.replicas; ++replica) {
    ranks.insert(placement.ranks[placement.worker_of(replica, stage)]);
  }
  return placement.processes() == 1
             ? ""
             : fmt::format(" of rank{} {}", ranks.size() > 1 ? "s" : "", fmt::join(ranks, ", "));
}

std::string describe_pieces(const Plan& plan, const Placement& placement) {
  std::string text;
  std::size_t first = 0;
  for (std::size_t piece = 0; piece < plan.balance.size(); ++piece) {
    const std::size_t stage = piece % plan.stages();
    const std::size_t last = first + plan.balance[piece] - 1;
    text += fmt::format("\n  stage {} on {}{}: ", stage, plan.devices.at(stage),
                        describe_ranks(placement, static_cast<int>(stage)));
    text += first == last
                ? fmt::format("layer {}", plan.layers.at(first))
                : fmt::format("layers {} to {}", plan.layers.at(first), plan.layers.at(last));
    if (piece < plan.seconds.size()) {
      text += fmt::format(", predicted {:.2f} ms a batch", 1000 * plan.seconds[piece]);
    }
    first = last + 1;
  }
  return text;
}

std::string context_of(const Summary& summary) {
  return fmt::format("{} on {}", summary.config.model,
                     dataset_title(summary.dataset, summary.synthetic));
}

std::string outcome_of(const Summary& summary) {
  if (summary.diverged_at_step) {
    return fmt::format("diverged at step {}", *summary.diverged_at_step);
  }
  if (summary.status == Status::skipped) {
    return "skipped: too big for one device";
  }
  return fmt::format("{} after {}", name_of(summary.status), counted(summary.steps, "step"));
}

std::string time_to_target(const Summary& run) {
  return run.target_reached ? fmt::format("{:.1f} s", run.target_reached->seconds) : "not reached";
}

std::string speed_up_of(const Summary& run, const Comparison& comparison) {
  const std::optional<double> speed_up = comparison.speed_up(run);
  return speed_up ? fmt::format("{:.2f}x{}", *speed_up, comparison.is_contended(run) ? "*" : "")
                  : "-";
}

std::string figures_of(const Summary& run, const Comparison& comparison) {
  if (run.status != Status::completed || !run.test) {
    return outcome_of(run);
  }
  return fmt::format(
      "{:>8}  {:>8.4f}  {:>9.1f}  {:>8}{}",
      run.test->accuracy ? fmt::format("{:.2f}%", 100 * *run.test->accuracy) : "-", run.test->loss,
      run.samples_per_second().value_or(0), speed_up_of(run, comparison),
      run.config.target_accuracy ? fmt::format("  {:>14}", time_to_target(run)) : "");
}

}  // namespace

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string stages_of(const Plan& plan) {
  return plan.replicas > 1 ? fmt::format("{} x {}", plan.stages(), plan.replicas)
                           : std::to_string(plan.stages());
}

std::string describe_devices(const Config& config, const Plan& plan) {
  std::vector<std::string> devices;
  std::ranges::copy_if(plan.devices, std::back_inserter(devices), [&](const std::string& device) {
    return std::ranges::count(devices, device) == 0;
  });
  std::string text = fmt::format("{}", fmt::join(devices, ", "));
  const Placement placement = placement_of(config, plan);
  if (text != "cpu") {
    return text + describe_processes(config, placement);
  }
  text += fmt::format(", {} a stage{}", counted(placement.threads_per_cpu_stage, "thread"),
                      describe_processes(config, placement));
  if (const SystemInfo system = system_info(); config.devices.empty() && system.gpus == 0) {
    text += fmt::format(" (no GPU: {})", system.why_no_gpus);
  }
  return text;
}

std::string describe_schedule(const Options& options, const Plan& plan, BatchSize size) {
  std::string text =
      fmt::format("schedule  {}{}, {}", options.schedule, plan.schedule.empty() ? "" : " (chosen)",
                  counted(plan.stages(), "stage"));
  if (options.schedule == "interleaved") {
    text += fmt::format(" of {}", counted(plan.chunks, "chunk"));
  }
  if (plan.replicas > 1) {
    text += fmt::format(", {} replicas", plan.replicas);
  }
  const auto [microbatches, online, trial_steps] = choices_under(options, plan, size);
  if (microbatches > 1) {
    text += fmt::format(", {} micro-batches", microbatches);
  }
  text += options.recompute ? ", with recomputation" : "";
  if (online && plan.stages() > 1) {
    text += fmt::format("\nrule      delay {} a stage, damping {}, reach {}, ramp {}{}",
                        online->delay_per_stage, online->damping, online->reach, online->ramp,
                        trial_steps ? ", trial steps" : "");
  }
  if (plan.advised_microbatches > 0) {
    text += fmt::format(
        "\nadvice    --microbatches {} is predicted to be faster, but changes what batch norm and "
        "dropout compute",
        plan.advised_microbatches);
  }
  return text;
}

std::string describe_placement(const Config& config, const Plan& plan) {
  return fmt::format(
      "devices   {}\ncut       {}{}", describe_devices(config, plan), fmt::join(plan.balance, ","),
      plan.balance.size() > 1 ? describe_pieces(plan, placement_of(config, plan)) : "");
}

std::string describe_plan(const Config& config, const Options& options, const Plan& plan,
                          BatchSize size) {
  return describe_schedule(options, plan, size) + "\n" + describe_placement(config, plan);
}

std::string describe_score(const Score& score) {
  const std::string loss = fmt::format("loss {:.4f}", score.loss);
  return score.accuracy ? fmt::format("accuracy {:.2f}%, {}", 100 * *score.accuracy, loss) : loss;
}

std::string describe_metrics(const std::string& label, const Metrics& metrics) {
  return fmt::format("{} epoch {}, step {}: test {}", label, metrics.epoch, metrics.step,
                     describe_score(metrics.test));
}

std::string describe_summary(const Summary& summary) {
  std::string text = fmt::format("{}: {}", context_of(summary), outcome_of(summary));
  if (const std::optional<double> rate = summary.samples_per_second()) {
    text += fmt::format(" in {:.1f} s, {:.1f} samples/s", summary.train_seconds, *rate);
  }
  if (summary.test) {
    text += fmt::format("\ntest {}, on {}", describe_score(*summary.test),
                        counted(summary.test_samples, "sample"));
  }
  if (summary.fresh_accuracy) {
    text += fmt::format("\naccuracy on each new sample, before training on it: {:.2f}%",
                        100 * *summary.fresh_accuracy);
  }
  if (const std::optional<double> target = summary.config.target_accuracy) {
    text += fmt::format("\ntime to {:.4g}%: {}", 100 * *target, time_to_target(summary));
  }
  return text;
}

void report_graph_obstacles(const std::vector<StageStats>& stages) {
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    if (!stages[stage].graph_obstacle.empty()) {
      print_notice(fmt::format("Stage {} ran {} CUDA graphs: {}", stage,
                               stages[stage].replays > 0 ? "partly without" : "without",
                               stages[stage].graph_obstacle));
    }
  }
}

std::string comparison_table(const Comparison& comparison) {
  const Summary& baseline = comparison.runs.front();
  std::string text = fmt::format("{}, tested on {}\n", context_of(baseline),
                                 counted(baseline.test_samples, "sample"));
  if (baseline.config.is_study()) {
    return text + study_table(comparison);
  }
  for (const Summary& run : comparison.runs) {
    if (run.fresh_accuracy) {
      text += fmt::format("({} had {:.2f}% of the new samples right before training on them)\n",
                          run.config.schedule(), 100 * *run.fresh_accuracy);
    }
    if (run.microbatches > 1) {
      text += fmt::format("({} splits a batch in {}, which batch norm and dropout notice)\n",
                          run.config.schedule(), run.microbatches);
    }
    if (baseline.config.clip_norm && !run.config.clip_norm) {
      text += fmt::format("({} cannot clip, and ran without --clip-norm)\n", run.config.schedule());
    }
  }
  for (const Summary& run : comparison.runs) {
    if (comparison.speed_up(run) && run.is_contended()) {
      text += fmt::format("(* contended: {} lost {:.0f}% of its CPU time to other programs)\n",
                          run.config.schedule(), 100 * run.contention);
    }
  }
  text += "schedule     stages  accuracy      loss  samples/s  speed-up";
  if (const std::optional<double> target = baseline.config.target_accuracy) {
    text += fmt::format("  {:>14}", fmt::format("time to {:.4g}%", 100 * *target));
  }
  for (const Summary& run : comparison.runs) {
    text += fmt::format("\n{:<11}  {:>6}  {}", run.config.schedule(), stages_of(run.plan),
                        figures_of(run, comparison));
  }
  return text;
}

}  // namespace millrace::experiments
