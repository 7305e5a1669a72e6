#include "experiments/programs/timing/balance_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "experiments/cli/flags.h"
#include "experiments/cli/table.h"
#include "experiments/results/summary.h"
#include "experiments/results/terminal.h"
#include "experiments/text.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/util/numbers.h"

namespace millrace::experiments {
namespace {

std::string in_milliseconds(std::optional<double> seconds) {
  return seconds ? fmt::format("{:.2f} ms", 1000 * *seconds) : "-";
}

Json milliseconds_json(std::optional<double> seconds) {
  return seconds ? Json(1000 * *seconds) : Json();
}

std::string layers_of_stage(const Plan& plan, int stage) {
  std::vector<std::string> chunks;
  for (const auto& [owner, layers, seconds] : chunks_of(plan)) {
    if (owner == stage) {
      chunks.push_back(layers.size() == 1 ? layers.front()
                                          : fmt::format("{} to {} ({})", layers.front(),
                                                        layers.back(), layers.size()));
    }
  }
  return fmt::format("{}", fmt::join(chunks, ", "));
}

std::string bar(double share) {
  constexpr int kWidth = 10;
  const int filled = share > 0 ? static_cast<int>(std::lround(kWidth * std::min(share, 1.0))) : 0;
  return std::string(filled, '#') + std::string(kWidth - filled, '.');
}

std::string stage_table(const BalanceStudy& study) {
  Table table({{"stage"},
               {"layers", Table::left},
               {"predicted"},
               {"measured"},
               {"predicted memory"},
               {"measured memory"},
               {"busy", Table::left}});
  for (int stage = 0; stage < study.planning.plan.stages(); ++stage) {
    const CostEstimate::Stage& predicted = study.planning.estimate.stages[stage];
    const std::optional<double> bytes = measured_bytes(study, stage);
    table.add({std::to_string(stage), layers_of_stage(study.planning.plan, stage),
               in_milliseconds(predicted.seconds), in_milliseconds(study.measured_seconds(stage)),
               describe_bytes(predicted.bytes), bytes ? describe_bytes(*bytes) : "-",
               bar(study.stage_seconds(stage) / study.step_seconds())});
  }
  return table.text();
}

std::string describe_step(const BalanceStudy& study) {
  const double predicted = study.planning.estimate.step_seconds;
  const std::optional<double> measured = measured_step(study.ours());
  std::string text = "step        predicted " + in_milliseconds(predicted);
  if (measured) {
    text += fmt::format(", measured {} (the prediction is off by {:+.1f}%)",
                        in_milliseconds(measured), 100 * (predicted / *measured - 1));
  }
  const char* const source = measured ? "measured" : "predicted";
  text += fmt::format("\nrate        {:.1f} samples/s, {}",
                      study.planning.batch_size / study.step_seconds(), source);
  text += fmt::format("\nbottleneck  stage {}", study.bottleneck());
  if (study.stage_seconds(study.bottleneck()) < study.step_seconds() / 2) {
    text += " is the busiest, but the step is mostly waiting, for transfers or for other stages";
  }
  text += fmt::format("\nidle        {:.1f}% of the stages' time, {}", 100 * study.idle_share(),
                      source);
  if (study.planning.is_crowded) {
    text += "\nnote        stages share a core or a GPU, so their times include queueing for it";
  }
  return text;
}

std::string strategy_table(const BalanceStudy& study) {
  Table table(
      {{"cut", Table::left}, {"balance", Table::left}, {"predicted"}, {"measured"}, {"step time"}});
  for (const BalanceStudy::Entry& entry : study.entries) {
    table.add(
        {entry.strategy, fmt::format("{}", fmt::join(entry.balance, ",")),
         in_milliseconds(entry.estimate.step_seconds), in_milliseconds(measured_step(entry)),
         entry.estimate.fits ? fmt::format("{:.2f}x", study.slowdown(entry)) : "does not fit"});
  }
  return table.text();
}

}  // namespace

std::optional<double> measured_step(const BalanceStudy::Entry& entry) {
  return entry.measured ? std::optional(entry.measured->step_seconds()) : std::nullopt;
}

std::optional<double> measured_bytes(const BalanceStudy& study, int stage) {
  return study.measured_bytes.empty() ? std::nullopt : study.measured_bytes[stage];
}

std::string describe_cluster(const Config& config, const BalanceStudy& study) {
  const Profile& profile = study.planning.profile;
  const PlanReport& planning = study.planning;
  std::vector<std::string> kinds;
  for (const StageDevice& stage_device : planning.devices) {
    const DeviceProfile& kind = profile.devices[stage_device.kind];
    kinds.push_back(
        fmt::format("{}{} with {}", kind.name,
                    kind.device == "cpu" ? ", " + counted(kind.threads, "thread") + "," : "",
                    describe_bytes(stage_device.memory_limit)));
  }
  kinds.erase(std::unique(kinds.begin(), kinds.end()), kinds.end());
  const LinkProfile& link = planning.devices.front().link;
  std::string text = fmt::format(
      "PREDICTION from {}; nothing was run\nmodel     {}, batch {}, {}\n{}\n"
      "devices   one a stage: {}\nlinks     {:.3g} GB/s and {:.3g} us{}",
      config.profile.string(), profile.model, planning.batch_size,
      profile.trains ? "training" : "inference",
      describe_schedule(study.planning.options, study.planning.plan, {planning.batch_size}),
      fmt::join(kinds, "; "), link.bandwidth / 1e9, link.latency * 1e6,
      config.link_bandwidth || config.link_latency
          ? ""
          : fmt::format(", as profiled from {} to {}", link.from, link.to));
  const int rows = (planning.batch_size + planning.microbatches - 1) / planning.microbatches;
  if (rows != profile.rows) {
    text +=
        fmt::format("\nnote      scaled from the profile's micro-batch of {} samples to one of {}",
                    profile.rows, rows);
  }
  return text;
}

std::string balance_tables(const BalanceStudy& study) {
  std::string text = stage_table(study) + "\n\n" + describe_step(study);
  return study.planning.plan.balance.size() > 1 ? text + "\n\n" + strategy_table(study) : text;
}

std::string to_json(const Config& config, const BalanceStudy& study) {
  const PlanReport& planning = study.planning;
  Json json = start_summary(Status::completed);
  json["prediction"] = !study.ours().measured;
  json["model"] = planning.profile.model;
  json["batch_size"] = planning.batch_size;
  json["schedule"] = planning.options.schedule;
  json["recompute"] = planning.options.recompute;
  json["microbatches"] = planning.microbatches;
  json["advised_microbatches"] =
      planning.plan.advised_microbatches > 0 ? Json(planning.plan.advised_microbatches) : Json();
  json["stages"] = planning.plan.stages();
  json["replicas"] = planning.plan.replicas;
  json["balance"] = planning.plan.balance;
  json["devices"] = planning.plan.devices;
  json["predicted_step_ms"] = milliseconds_json(planning.estimate.step_seconds);
  json["measured_step_ms"] = milliseconds_json(measured_step(study.ours()));
  json["bottleneck"] = study.bottleneck();
  json["idle_share"] = study.idle_share();
  json["planning_seconds"] = study.planning_seconds;
  for (int stage = 0; stage < planning.plan.stages(); ++stage) {
    const std::optional<double> bytes = measured_bytes(study, stage);
    json["per_stage"].push_back(
        {{"predicted_step_ms", milliseconds_json(planning.estimate.stages[stage].seconds)},
         {"measured_step_ms", milliseconds_json(study.measured_seconds(stage))},
         {"predicted_bytes", std::llround(planning.estimate.stages[stage].bytes)},
         {"measured_bytes", bytes ? Json(std::llround(*bytes)) : Json()}});
  }
  for (const BalanceStudy::Entry& entry : study.entries) {
    json["strategies"].push_back(
        {{"name", entry.strategy},
         {"balance", entry.balance},
         {"fits", entry.estimate.fits},
         {"slowdown", study.slowdown(entry)},
         {"predicted_step_ms", milliseconds_json(entry.estimate.step_seconds)},
         {"measured_step_ms", milliseconds_json(measured_step(entry))}});
  }
  json["options"] = flags_json(Program::balance, config);
  return dump_json(json);
}

}  // namespace millrace::experiments
