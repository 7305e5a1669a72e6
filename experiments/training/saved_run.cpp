#include "experiments/training/saved_run.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "experiments/cli/config.h"
#include "experiments/cli/flags.h"
#include "experiments/results/run_folder.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/util/crc32c.h"
#include "runtime/util/file.h"

namespace millrace::experiments {

// The layout of the notes. The fields that format 1 lacks are optional.

namespace {

constexpr JsonFormat kRunFormat{"run", 2};
constexpr FieldRule kMayBeAbsent = FieldRule().optional();

/// Stores a loss as text, because JSON has no NaN or infinity.
struct LossAsText {
  double& loss;
};

void to_json(Json& json, const LossAsText& field) { json = fmt::to_string(field.loss); }

void from_json(const Json& json, const LossAsText& field) {
  const auto text = json.get<std::string>();
  std::from_chars(text.data(), text.data() + text.size(), field.loss);
}

struct Notes {
  TrainingFlags flags{};
  RunState state{};
  /// The rows that are not yet in the archive.
  History recent{};
};

}  // namespace

// A score and a training row are lists, not objects, because a run has very many of them.

void to_json(Json& json, Score score) {
  json = Json::array({LossAsText{score.loss}, write_fields(score.accuracy)});
}

void from_json(const Json& json, Score& score) {
  from_json(json.at(0), LossAsText{score.loss});
  score.accuracy = json.at(1).is_null() ? std::nullopt : std::optional(json.at(1).get<double>());
}

void to_json(Json& json, const TrainRow& row) {
  json = Json::array({row.step, row.samples_seen, row.seconds, row.lr, write_fields(row.train)});
}

void from_json(const Json& json, TrainRow& row) {
  row = {json.at(0), json.at(1), json.at(2), json.at(3),
         json.at(4).is_null() ? std::nullopt : std::optional(json.at(4).get<Score>())};
}

void each_field(Metrics& row, auto field) {
  field("step", row.step);
  field("samples_seen", row.samples_seen);
  field("epoch", row.epoch);
  field("seconds", row.seconds);
  field("lr", row.lr);
  field("train", row.train);
  field("test", row.test);
}

void each_field(History& history, auto field) {
  field("train_rows", history.train_rows, kMayBeAbsent);
  field("tests", history.tests);
}

void each_field(ScoreSums& sums, auto field) {
  LossAsText total_loss{sums.total_loss};
  field("samples", sums.samples);
  field("total_loss", total_loss);
  field("labels", sums.labels);
  field("correct", sums.correct);
}

void each_field(RunState::Archive& archive, auto field) {
  field("bytes", archive.bytes);
  field("crc32c", archive.checksum);
}

namespace {

void each_field(Notes& notes, auto field) {
  RunState& state = notes.state;
  field("flags", notes.flags);
  field("steps", state.steps);
  field("planned_steps", state.planned_steps);
  field("skipped_steps", state.skipped_steps);
  field("samples_seen", state.samples_seen);
  field("train_seconds", state.train_seconds);
  field("contended_seconds", state.contended_seconds, kMayBeAbsent);
  field("threads_per_stage", state.threads_per_stage, kMayBeAbsent);
  field("since_last_test", state.since_last_test);
  field("since_last_row", state.since_last_row, kMayBeAbsent);
  field("fresh", state.fresh, kMayBeAbsent);
  field("archive", state.archive, kMayBeAbsent);
  experiments::each_field(notes.recent, field);
  field("stages", state.stage_times);
}

History unarchived_rows(const RunState& state, const History& history) {
  const auto& [tests, train_rows] = history;
  return {{tests.begin() + state.archive.tests, tests.end()},
          {train_rows.begin() + state.archive.train_rows, train_rows.end()}};
}

/// Joins the archived rows and those of the notes.
History read_history(Notes& notes, const std::filesystem::path& archive_file) {
  RunState& state = notes.state;
  History history;
  const auto append = [&](const History& rows) {
    std::ranges::copy(rows.tests, std::back_inserter(history.tests));
    std::ranges::copy(rows.train_rows, std::back_inserter(history.train_rows));
  };
  // The file may be longer than the notes say, if a later save was cut off.
  const std::uint64_t bytes = state.archive.bytes;
  const std::string text = bytes > 0 ? io::read_file(archive_file).substr(0, bytes) : "";
  if (crc32c(text) != state.archive.checksum) {
    throw InvalidArgument(fmt::format("{} is damaged", archive_file.string()));
  }
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    append(read_fields<History>(Json::parse(line), kRunFormat));
  }
  state.archive.tests = history.tests.size();
  state.archive.train_rows = history.train_rows.size();
  append(notes.recent);
  return history;
}

/// Identifies a file by its content, because another machine may keep it elsewhere.
std::string identify(const std::filesystem::path& file) {
  return fmt::format("a file with the checksum {:08x}", io::checksum_of(file));
}

/// Of `--init`, only a stored normalisation still matters: the checkpoint has replaced the weights.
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

/// The table's fixed flags. Where different texts can mean the same, the meaning replaces the text.
TrainingFlags flags_before_planning(const Experiment& experiment, const Config& config,
                                    const Options& options) {
  const Task& task = experiment.task();
  const Dataset& data = task.data();
  Config resolved = config;
  resolved.model = is_built_in(config.model) ? config.model : identify(config.model);
  resolved.init = describe_init(config, task.preprocessing());
  // Generated pixels may differ in their last bit between maths libraries.
  resolved.data = data.synthetic()
                      ? fmt::format("{} of side {}", data.name(), data.images(Split::test)->width)
                      : fmt::format("samples with the checksum {:08x}", data.checksum());
  resolved.samples = data.size(Split::train);
  resolved.test_samples = data.size(Split::test);
  resolved.normalize = task.preprocessing().normalization.has_value();
  resolved.loss = name_of(task.loss().kind);
  resolved.momentum = config.momentum.value_or(SGD().momentum);
  resolved.weight_decay = weight_decay(options.optimizer);
  resolved.clip_norm = options.clip_norm;
  resolved.gamma = config.gamma.value_or(kDefaultGamma);
  return fixed_flags(resolved);
}

TrainingFlags resolved_schedule_flags(const Experiment& experiment, const Options& options,
                                      const Plan& plan) {
  const Settings settings = resolve_options(plan, options, experiment.size_to_split());
  TrainingFlags flags{{"--schedule", options.schedule},
                      {"--microbatches", fmt::to_string(settings.microbatches)}};
  if (const auto& online = settings.online) {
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
    // The --online flags are absent if the checkpoint has another schedule.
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

void archive_rows(RunState& state, const History& history,
                  const std::filesystem::path& checkpoint_folder) {
  constexpr std::size_t kMostInNotes = 128;
  const History recent = unarchived_rows(state, history);
  if (recent.tests.size() + recent.train_rows.size() <= kMostInNotes) {
    return;
  }
  const std::string line = write_fields(recent).dump() + "\n";
  io::create_folder(checkpoint_folder);
  io::append_durably(checkpoint_folder / kRowsFile, state.archive.bytes, line);
  state.archive = {history.tests.size(), history.train_rows.size(),
                   state.archive.bytes + line.size(), crc32c(line, state.archive.checksum)};
}

std::string to_notes(const TrainingFlags& flags, const RunState& state, const History& history) {
  const Json json =
      write_fields(Notes{flags, state, unarchived_rows(state, history)}, kRunFormat.header());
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
    auto notes = read_fields<Notes>(json, kRunFormat);
    if (!json.contains("fresh")) {
      notes.state.fresh.reset();
    }
    History history = read_history(notes, folder / kRowsFile);
    return SavedRun{.folder = folder,
                    .plan = checkpoint->plan,
                    .online = checkpoint->online,
                    .flags = notes.flags,
                    .state = notes.state,
                    .history = std::move(history),
                    .format = json.at("format_version")};
  } catch (const std::exception& error) {
    throw InvalidArgument(
        fmt::format("the checkpoint in {} is damaged, or not one of these programs': {}",
                    folder.string(), error.what()));
  }
}

TrainingFlags training_flags(const Experiment& experiment, const Config& config,
                             const Options& options, const Plan& plan) {
  TrainingFlags flags = flags_before_planning(experiment, config, options);
  flags.merge(resolved_schedule_flags(experiment, options, plan));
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
  // These two are set only if the default differs, because a default also adapts to a short batch.
  const auto pin = [&](const char* flag, std::optional<int>& field) {
    const std::string& then = saved.flags.at(flag);
    // The plan is the checkpoint's, and this run may have other stages and devices.
    Options options = pipeline_options(config, 0);
    options.stages = options.replicas = 0;
    options.devices = {"cpu"};
    options.link = Link::automatic;
    options.alone = true;
    if (!field && resolved_schedule_flags(experiment, options, plan).at(flag) != then) {
      field = std::stoi(then);
    }
  };
  pin("--microbatches", config.microbatches);
  pin("--online-delay", config.online_delay);
  return config;
}

void require_same_training(const SavedRun& saved, const Experiment& experiment,
                           const Config& config) {
  // A checkpoint that is older than a flag was trained with that flag's default.
  const bool has_real_targets =
      experiment.task().rows(Split::train, 0, 1).target.tensor().is_floating_point();
  SavedRun complete = saved;
  complete.flags.merge(fixed_flags({.loss = has_real_targets ? "mse" : "cross-entropy"}));
  require_flags(complete, flags_before_planning(experiment, config, pipeline_options(config, 0)));
  if (experiment.steps() < saved.state.steps) {
    throw InvalidArgument(
        fmt::format("cannot resume from {}: it is at step {}, but {} ends the run at step {}",
                    saved.folder.string(), saved.state.steps, config.steps ? "--steps" : "--epochs",
                    experiment.steps()));
  }
}

void require_same_schedule(const SavedRun& saved, const Experiment& experiment,
                           const Options& options, const Plan& plan) {
  require_flags(saved, resolved_schedule_flags(experiment, options, plan));
}

}  // namespace millrace::experiments
