#include "experiments/training/resumption.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "experiments/schedules.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/engine/resolved_options.h"
#include "runtime/stage/optimizer_settings.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

std::string as_text(bool on) { return on ? "on" : "off"; }

template <class Item>
std::string as_text(const std::vector<Item>& list) {
  return list.empty() ? "not given" : fmt::to_string(fmt::join(list, ","));
}

/// Files go by their content, since the next machine may keep them elsewhere.
std::string identify(const std::filesystem::path& file) {
  return fmt::format("a file with the checksum {:08x}", io::checksum_of(file));
}

/// The checkpoint has replaced its weights, but not the normalisation that they may bring.
std::string describe_init(const Config& config, const Preprocessing& preprocessing) {
  if (config.init.empty()) {
    return "not given";
  }
  const std::optional<Normalization>& normalization = preprocessing.normalization;
  return normalization ? fmt::format("given, with the mean {:.6g} and the deviation {:.6g}",
                                     fmt::join(normalization->mean, ","),
                                     fmt::join(normalization->stddev, ","))
                       : "given";
}

TrainingFlags flags_before_planning(const Experiment& experiment, const Config& config) {
  const Corpus& data = experiment.data();

  const Options options = pipeline_options(config, 0);
  return {
      {"--model", is_built_in(config.model) ? config.model : identify(config.model)},
      {"--init", describe_init(config, experiment.task().preprocessing())},
      {"--dtype", config.dtype},
      // Generated pixels may differ in their last bit between maths libraries.
      {"--data", data.synthetic()
                     ? fmt::format("{} of side {}", data.name(), data.images(Split::test)->width)
                     : fmt::format("samples with the checksum {:08x}", data.checksum())},
      {"--samples", fmt::to_string(data.size(Split::train))},
      {"--test-samples", fmt::to_string(data.size(Split::test))},
      {"--normalize", as_text(experiment.task().preprocessing().normalization.has_value())},
      {"--mean", as_text(config.mean)},
      {"--std", as_text(config.stddev)},
      {"--freeze", as_text(config.freeze)},
      {"--loss", name_of(experiment.task().loss().kind)},
      {"--label-smoothing", fmt::to_string(config.label_smoothing)},
      {"--augment", as_text(config.augment)},
      {"--stream", config.stream},
      {"--batch-size", fmt::to_string(config.batch_size)},
      {"--drop-last", as_text(config.drop_last)},
      {"--no-shuffle", as_text(config.no_shuffle)},
      {"--seed", fmt::to_string(config.seed)},
      {"--optimizer", config.optimizer},
      {"--lr", fmt::to_string(config.lr)},
      {"--momentum", fmt::to_string(config.momentum.value_or(0))},
      {"--weight-decay", fmt::to_string(weight_decay(options.optimizer))},
      {"--clip-norm", fmt::to_string(options.clip_norm)},
      {"--lr-schedule", config.lr_schedule},
      {"--gamma", fmt::to_string(config.gamma.value_or(kDefaultGamma))},
      {"--warmup-steps", fmt::to_string(config.warmup_steps)},
      {"--on-nonfinite", config.on_nonfinite}};
}

TrainingFlags schedule_flags(const Experiment& experiment, const Options& options,
                             const Plan& plan) {
  const auto [microbatches, online, trial_steps] =
      choices_under(options, plan, experiment.size_to_split());
  TrainingFlags flags{{"--schedule", options.schedule},
                      {"--microbatches", fmt::to_string(microbatches)}};
  if (online) {
    flags.insert({{"--online-delay", fmt::to_string(online->delay_per_stage)},
                  {"--online-damping", fmt::to_string(online->damping)},
                  {"--online-reach", fmt::to_string(online->reach)},
                  {"--online-ramp", fmt::to_string(online->ramp)}});
  }
  return flags;
}

void require_flags(const SavedRun& saved, const TrainingFlags& now) {
  std::vector<std::string> changes;
  for (const auto& [flag, value] : now) {
    // An older release's checkpoint knows nothing of later flags.
    const auto then = saved.flags.find(flag);
    if (then != saved.flags.end() && then->second != value &&
        !(flag == "--schedule" && is_schedule(then->second) && is_exact(then->second) &&
          is_exact(value))) {
      changes.push_back(fmt::format("{} was {} and is now {}", flag, then->second, value));
    }
  }
  if (!changes.empty()) {
    throw InvalidArgument(fmt::format(
        "cannot resume from {}: {}. {}Give the earlier flags, or start anew with --init "
        "and another --out",
        saved.folder.string(), fmt::join(changes, "; "),
        saved.format == 1 && now.contains("--data") && now.at("--data") != saved.flags.at("--data")
            ? "It is from a release that split, ordered or decoded some data sets "
              "wrongly, as CHANGELOG.md lists. "
            : ""));
  }
}

}  // namespace

TrainingFlags training_flags(const Experiment& experiment, const Config& config,
                             const Options& options, const Plan& plan) {
  TrainingFlags flags = flags_before_planning(experiment, config);
  flags.merge(schedule_flags(experiment, options, plan));
  return flags;
}

Config with_saved_rule(Config config, const SavedRun& saved, const Experiment& experiment,
                       const Plan& plan) {
  if (config.schedule() != "online" || !saved.flags.contains("--online-delay")) {
    return config;
  }
  config.online_damping = config.online_damping.value_or(saved.online.damping);
  config.online_reach = config.online_reach.value_or(saved.online.reach);
  config.online_ramp = config.online_ramp.value_or(saved.online.ramp);
  // These two stay open if that comes to the same, since they then also suit a short batch.
  const auto pin = [&](const char* flag, std::optional<int>& field) {
    const std::string& then = saved.flags.at(flag);
    if (!field && schedule_flags(experiment, pipeline_options(config, 0), plan).at(flag) != then) {
      field = std::stoi(then);
    }
  };
  pin("--microbatches", config.microbatches);
  pin("--online-delay", config.online_delay);
  return config;
}

void require_same_training(const SavedRun& saved, const Experiment& experiment,
                           const Config& config) {
  // What format 1 had no flags for.
  SavedRun complete = saved;
  const bool has_real_targets =
      experiment.task().rows(Split::train, 0, 1).target.tensor().is_floating_point();
  complete.flags.insert({{"--mean", "not given"},
                         {"--std", "not given"},
                         {"--freeze", "not given"},
                         {"--loss", has_real_targets ? "mse" : "cross-entropy"},
                         {"--label-smoothing", "0"}});
  require_flags(complete, flags_before_planning(experiment, config));
  if (experiment.steps() < saved.state.steps) {
    throw InvalidArgument(
        fmt::format("cannot resume from {}: it is at step {}, but {} ends the run at step {}",
                    saved.folder.string(), saved.state.steps, config.steps ? "--steps" : "--epochs",
                    experiment.steps()));
  }
}

void require_same_schedule(const SavedRun& saved, const Experiment& experiment,
                           const Options& options, const Plan& plan) {
  require_flags(saved, schedule_flags(experiment, options, plan));
}

}  // namespace millrace::experiments
