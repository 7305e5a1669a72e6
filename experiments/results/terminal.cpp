#include "experiments/results/terminal.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "experiments/cli/console.h"
#include "experiments/cli/table.h"
#include "experiments/data/formats/image_dataset.h"
#include "experiments/text.h"

namespace millrace::experiments {
namespace {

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
  return fmt::format("{} after {}", name_of(summary.status), counted(summary.state.steps, "step"));
}

std::string time_to_target(const Summary& run) {
  const std::optional<Metrics> reached = run.target_reached();
  return reached ? fmt::format("{:.1f} s", reached->seconds) : "not reached";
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

std::string percent_cell(const Estimate& share) {
  return share.mean ? fmt::format("{:.2f}%", 100 * *share.mean) : "-";
}

std::string difference_cell(const Estimate& difference, double scale, int decimals) {
  if (!difference.mean) {
    return "-";
  }
  return fmt::format("{:+.{}f}", scale * *difference.mean, decimals) +
         (difference.error ? fmt::format(" +- {:.{}f}", scale * *difference.error, decimals) : "");
}

std::string study_table(const Comparison& comparison) {
  Table table({{"schedule", Table::left},
               {"stages"},
               {"seeds"},
               {"accuracy"},
               {"difference"},
               {"fresh"},
               {"loss"},
               {"speed-up"}});
  std::string notes =
      "(means over the seeds; differences from the same seed's sequential run, +- their\n"
      "standard error)\n";
  bool is_contended = false;
  for (const RunGroup& group : groups_of(comparison)) {
    const std::string difference = group.test_accuracy.mean
                                       ? difference_cell(group.difference, 100, 2)
                                       : difference_cell(group.loss_difference, 1, 4);
    table.add({group.schedule, std::to_string(group.stages),
               group.completed == group.runs ? std::to_string(group.runs)
                                             : fmt::format("{} of {}", group.completed, group.runs),
               percent_cell(group.test_accuracy), group.schedule == "sequential" ? "-" : difference,
               percent_cell(group.fresh_accuracy),
               group.test_loss.mean ? fmt::format("{:.4f}", *group.test_loss.mean) : "-",
               group.speed_up.mean
                   ? fmt::format("{:.2f}x{}", *group.speed_up.mean, group.is_contended ? "*" : "")
                   : "-"});
    is_contended = is_contended || group.is_contended;
  }
  if (is_contended) {
    notes += "(* contended: a run lost CPU time to other programs)\n";
  }
  return notes + table.text();
}

}  // namespace

std::string stages_of(const Plan& plan) {
  return plan.replicas > 1 ? fmt::format("{} x {}", plan.stages(), plan.replicas)
                           : std::to_string(plan.stages());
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
    text += fmt::format(" in {:.1f} s, {:.1f} samples/s", summary.state.train_seconds, *rate);
  }
  if (summary.test) {
    text += fmt::format("\ntest {}, on {}", describe_score(*summary.test),
                        counted(summary.test_samples, "sample"));
  }
  if (summary.fresh_accuracy()) {
    text += fmt::format("\naccuracy on each new sample, before training on it: {:.2f}%",
                        100 * *summary.fresh_accuracy());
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
    if (run.fresh_accuracy()) {
      text += fmt::format("({} had {:.2f}% of the new samples right before training on them)\n",
                          run.config.schedule(), 100 * *run.fresh_accuracy());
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
                          run.config.schedule(), 100 * run.contention());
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
