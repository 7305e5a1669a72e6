#include "experiments/training/saved_run.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <charconv>

#include "experiments/output/json.h"
#include "experiments/output/run_folder.h"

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

RunState state_from(const Json& json) {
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
    for (const Json& row : json.at("train_rows")) {
      state.train_rows.push_back(
          {row.at(0), row.at(1), row.at(2), row.at(3), score_from(row.at(4))});
    }
    if (!json.at("fresh").is_null()) {
      state.fresh = tally_from(json.at("fresh"));
    }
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
  for (const Json& stage : json.at("stages")) {
    state.stage_times.push_back({.busy_seconds = stage.at("busy_seconds"),
                                 .waiting_seconds = stage.at("waiting_seconds"),
                                 .replays = stage.at("graph_replays"),
                                 .captures = stage.value("graph_captures", 0)});
  }
  return state;
}

}  // namespace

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
  json["train_rows"] = Json::array();
  for (const TrainRow& row : state.train_rows) {
    json["train_rows"].push_back(
        Json::array({row.step, row.samples_seen, row.seconds, row.lr, score_json(row.train)}));
  }
  json["tests"] = Json::array();
  for (const Metrics& row : state.tests) {
    json["tests"].push_back({{"step", row.step},
                             {"samples_seen", row.samples_seen},
                             {"epoch", row.epoch},
                             {"seconds", row.seconds},
                             {"lr", row.lr},
                             {"train", score_json(row.train)},
                             {"test", score_json(row.test)}});
  }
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
                    .state = state_from(json),
                    .format = json.at("format_version")};
  } catch (const std::exception& error) {
    throw InvalidArgument(fmt::format("the checkpoint in {} is not one of these programs': {}",
                                      folder.string(), error.what()));
  }
}

}  // namespace millrace::experiments
