#include "experiments/training/saved_run.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <charconv>
#include <sstream>

#include "experiments/output/json.h"
#include "experiments/output/run_folder.h"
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

Json tally_json(const Tally& tally) {
  return {{"samples", tally.samples},
          {"total_loss", loss_json(tally.total_loss)},
          {"labels", tally.labels},
          {"correct", tally.correct}};
}

Tally tally_from(const Json& json) {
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
                 .since_last_test = tally_from(json.at("since_last_test")),
                 .fresh = std::nullopt};
  if (json.at("format_version") > 1) {
    state.since_last_row = tally_from(json.at("since_last_row"));
    if (!json.at("fresh").is_null()) {
      state.fresh = tally_from(json.at("fresh"));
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
  json["since_last_test"] = tally_json(state.since_last_test);
  json["since_last_row"] = tally_json(state.since_last_row);
  json["fresh"] = state.fresh ? tally_json(*state.fresh) : Json();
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

}  // namespace millrace::experiments
