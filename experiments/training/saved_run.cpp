#include "experiments/training/saved_run.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "experiments/cli/config.h"
#include "experiments/results/run_folder.h"
#include "experiments/results/summary.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/engine/resolved_options.h"
#include "runtime/stage/optimizer_settings.h"
#include "runtime/util/crc32c.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

constexpr JsonFormat kRunFormat{"run", 2};

/// As text, because JSON has no NaN or infinity.
Json loss_json(double loss) { return fmt::format("{}", loss); }

double loss_from(const Json& json) {
  const auto text = json.get<std::string>();
  double loss = 0;
  std::from_chars(text.data(), text.data() + text.size(), loss);
  return loss;
}

Json score_json(const std::optional<Score>& score) {
  return score ? Json::array(
                     {loss_json(score->loss), score->accuracy ? Json(*score->accuracy) : Json()})
               : Json();
}

std::optional<Score> score_from(const Json& json) {
  if (json.is_null()) {
    return std::nullopt;
  }
  return Score{
      .loss = loss_from(json.at(0)),
      .accuracy = json.at(1).is_null() ? std::nullopt : std::optional(json.at(1).get<double>())};
}

Json sums_json(const ScoreSums& sums) {
  return {{"samples", sums.samples},
          {"total_loss", loss_json(sums.total_loss)},
          {"labels", sums.labels},
          {"correct", sums.correct}};
}

ScoreSums sums_from(const Json& json) {
  return {.samples = json.at("samples"),
          .total_loss = loss_from(json.at("total_loss")),
          .labels = json.at("labels"),
          .correct = json.at("correct")};
}

Json unarchived_rows(const RunState& state) {
  Json json;
  json["train_rows"] = Json::array();
  for (const TrainRow& row : std::span(state.train_rows).subspan(state.archive.train_rows)) {
    json["train_rows"].push_back(
        Json::array({row.step, row.samples_seen, row.seconds, row.lr, score_json(row.train)}));
  }
  json["tests"] = Json::array();
  for (const Metrics& row : std::span(state.tests).subspan(state.archive.tests)) {
    json["tests"].push_back({{"step", row.step},
                             {"samples_seen", row.samples_seen},
                             {"epoch", row.epoch},
                             {"seconds", row.seconds},
                             {"lr", row.lr},
                             {"train", score_json(row.train)},
                             {"test", score_json(row.test)}});
  }
  return json;
}

void read_rows(const Json& json, RunState& state) {
  for (const Json& row : json.value("train_rows", Json::array())) {
    state.train_rows.push_back({row.at(0), row.at(1), row.at(2), row.at(3), score_from(row.at(4))});
  }
  for (const Json& row : json.at("tests")) {
    state.tests.push_back({.step = row.at("step"),
                           .samples_seen = row.at("samples_seen"),
                           .epoch = row.at("epoch"),
                           .seconds = row.at("seconds"),
                           .lr = row.at("lr"),
                           .train = score_from(row.at("train")),
                           .test = score_from(row.at("test")).value()});
  }
}

/// A save that was cut off may have added to the file.
void read_archive(const Json& archive, const std::filesystem::path& file, RunState& state) {
  const auto bytes = archive.at("bytes").get<std::uint64_t>();
  const std::string text = bytes > 0 ? io::read_file(file).substr(0, bytes) : "";
  if (crc32c(text) != archive.at("crc32c")) {
    throw InvalidArgument(fmt::format("{} is damaged", file.string()));
  }
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    read_rows(Json::parse(line), state);
  }
  state.archive = {state.tests.size(), state.train_rows.size(), bytes, crc32c(text)};
}

RunState state_from(const Json& json, const std::filesystem::path& folder) {
  RunState state{.steps = json.at("steps"),
                 .planned_steps = json.at("planned_steps"),
                 .skipped_steps = json.at("skipped_steps"),
                 .samples_seen = json.at("samples_seen"),
                 .train_seconds = json.at("train_seconds"),
                 .contended_seconds = json.value("contended_seconds", 0.0),
                 .threads_per_stage = json.value("threads_per_stage", 0),
                 .since_last_test = sums_from(json.at("since_last_test")),
                 .fresh = std::nullopt};
  if (json.at("format_version") > 1) {
    state.since_last_row = sums_from(json.at("since_last_row"));
    if (!json.at("fresh").is_null()) {
      state.fresh = sums_from(json.at("fresh"));
    }
  }
  if (json.contains("archive")) {
    read_archive(json.at("archive"), folder / kRowsFile, state);
  }
  read_rows(json, state);
  for (const Json& stage : json.at("stages")) {
    state.stage_times.push_back({.busy_seconds = stage.at("busy_seconds"),
                                 .waiting_seconds = stage.at("waiting_seconds"),
                                 .replays = stage.at("graph_replays"),
                                 .captures = stage.value("graph_captures", 0)});
  }
  return state;
}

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
  const Dataset& data = experiment.data();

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
      schedule_settings(options, plan, experiment.size_to_split());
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

void archive_rows(RunState& state, const std::filesystem::path& checkpoint_folder) {
  constexpr std::size_t kMostInNotes = 128;
  auto& [tests, train_rows, bytes, checksum] = state.archive;
  if (state.tests.size() - tests + state.train_rows.size() - train_rows <= kMostInNotes) {
    return;
  }
  const std::string line = unarchived_rows(state).dump() + "\n";
  io::create_folder(checkpoint_folder);
  io::append_durably(checkpoint_folder / kRowsFile, bytes, line);
  state.archive = {state.tests.size(), state.train_rows.size(), bytes + line.size(),
                   crc32c(line, checksum)};
}

std::string to_notes(const TrainingFlags& flags, const RunState& state) {
  Json json = kRunFormat.header();
  json["flags"] = flags;
  json["steps"] = state.steps;
  json["planned_steps"] = state.planned_steps;
  json["skipped_steps"] = state.skipped_steps;
  json["samples_seen"] = state.samples_seen;
  json["train_seconds"] = state.train_seconds;
  json["contended_seconds"] = state.contended_seconds;
  json["threads_per_stage"] = state.threads_per_stage;
  json["since_last_test"] = sums_json(state.since_last_test);
  json["since_last_row"] = sums_json(state.since_last_row);
  json["fresh"] = state.fresh ? sums_json(*state.fresh) : Json();
  json["archive"] = {{"bytes", state.archive.bytes}, {"crc32c", state.archive.checksum}};
  json.update(unarchived_rows(state));
  json["stages"] = stages_json(state.stage_times);
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

std::optional<SavedRun> find_saved_run(const std::filesystem::path& run_folder) {
  const std::filesystem::path folder = run_folder / kCheckpointFolder;
  const std::optional<Checkpoint> checkpoint = find_checkpoint(folder);
  if (!checkpoint) {
    return std::nullopt;
  }
  try {
    const Json json = kRunFormat.parse(checkpoint->notes);
    return SavedRun{.folder = folder,
                    .plan = checkpoint->plan,
                    .online = checkpoint->online,
                    .flags = json.at("flags").get<TrainingFlags>(),
                    .state = state_from(json, folder),
                    .format = json.at("format_version")};
  } catch (const std::exception& error) {
    throw InvalidArgument(
        fmt::format("the checkpoint in {} is damaged, or not one of these programs': {}",
                    folder.string(), error.what()));
  }
}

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
