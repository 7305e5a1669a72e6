// millrace-eval: the loss, accuracy and predictions of saved weights.

#include <millrace/error.h>
#include <millrace/safetensors.h>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

#include "experiments/cli/console.h"
#include "experiments/cli/flags.h"
#include "experiments/cli/process.h"
#include "experiments/programs/program.h"
#include "experiments/results/run_folder.h"
#include "experiments/results/summary.h"
#include "experiments/results/terminal.h"
#include "experiments/text.h"
#include "experiments/training/evaluation.h"
#include "experiments/training/other_ranks.h"
#include "experiments/training/pipeline_options.h"
#include "experiments/training/weights.h"
#include "runtime/model/layers.h"
#include "runtime/model/weights.h"
#include "runtime/schedule/plans.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

constexpr std::string_view kPredictionsHeader = "name,class,probability\n";

/// Throws InvalidArgument if `--predictions` cannot be written. An existing file is replaced only
/// under `--overwrite`, and only if it holds predictions.
void require_room_for_predictions(const Config& config) {
  const std::filesystem::path& path = config.predictions;
  std::error_code ignored;
  if (std::filesystem::exists(std::filesystem::symlink_status(path, ignored))) {
    const bool is_ours = file_starts_with(path, kPredictionsHeader);
    if (!is_ours || !config.overwrite) {
      throw InvalidArgument(fmt::format("--predictions {} is there already; give another file{}",
                                        path.string(), is_ours ? ", or --overwrite" : ""));
    }
  }
  if (!path.has_filename() || is_run_file_name(path.filename().string())) {
    throw InvalidArgument(
        fmt::format("--predictions cannot be {}; give a file of its own, such as predictions.csv",
                    path.string()));
  }
  require_writable(std::filesystem::absolute(path).parent_path(), "--predictions");
}

/// Quotes a cell where CSV needs that. An apostrophe keeps a spreadsheet from running a formula.
std::string csv_text(std::string text) {
  const std::size_t first = text.find_first_not_of(' ');
  if (first != std::string::npos && text.find_first_of("=+-@\t\r\n", first) == first) {
    text.insert(0, "'");
  }
  // Some spreadsheets split at semicolons and tabs too.
  if (text.find_first_of(",;\"\t\r\n") == std::string::npos) {
    return text;
  }
  std::ostringstream quoted;
  quoted << std::quoted(text, '"', '"');
  return quoted.str();
}

/// The CSV file of `--predictions`.
class Predictions {
 public:
  explicit Predictions(const Dataset& data) : data_(data) {}

  /// Takes the scores [N, classes] of the next test samples.
  void add(const at::Tensor& logits) {
    const auto [highest, classes] = logits.to(at::kDouble).softmax(1).max(1);
    const std::vector<std::string>& names = data_.class_names();
    for (std::int64_t row = 0; row < logits.size(0); ++row) {
      const auto label = classes[row].item<std::int64_t>();
      const auto probability = highest[row].item<double>();
      are_finite_ = are_finite_ && std::isfinite(probability);
      text_ += fmt::format(
          "{},{},{:.6g}\n", csv_text(data_.test_name(samples_++)),
          label < std::ssize(names) ? csv_text(names[label]) : fmt::to_string(label), probability);
    }
  }

  void write(const std::filesystem::path& path) const {
    io::create_folder(std::filesystem::absolute(path).parent_path());
    io::write_atomically(path, text_);
  }

  [[nodiscard]] bool are_finite() const { return are_finite_; }

 private:
  const Dataset& data_;
  std::string text_{kPredictionsHeader};
  std::int64_t samples_ = 0;
  bool are_finite_ = true;
};

/// Fills in what the weights' file says about them.
Config completed(Config config) {
  if (config.init.empty()) {
    throw InvalidArgument("give the weights to test with --init, such as runs/a/model.safetensors");
  }
  const Metadata stored = WeightFiles(config.init).described().metadata;
  // Never a TorchScript file, which is code that only the user may name.
  if (const auto model = stored.find("model");
      !config.given.contains("--model") && model != stored.end() && is_built_in(model->second)) {
    config.model = model->second;
  }
  if (const auto name = stored.find("dataset"); config.dataset.empty() && config.data.empty() &&
                                                name != stored.end() &&
                                                !name->second.starts_with("shapes")) {
    throw InvalidArgument(
        fmt::format("the weights were trained on {}; give its folder with --data", name->second));
  }
  if (config.normalize && is_from_a_run(stored) && !has_normalization(stored)) {
    print_warning("the weights were trained without --normalize, so it is left out");
  }
  config.normalize = config.normalize && !is_from_a_run(stored) && !has_normalization(stored);
  config = with_stored_loss(std::move(config), stored);
  // An exact schedule, since the others refuse to part tied layers.
  config.schedules = {"gpipe"};
  config.given.insert("--schedule");
  config.microbatches = config.replicas = config.replicas.value_or(1);
  return config;
}

void require_classifier(Pipeline& pipeline, const Task& task, const Config& config) {
  const Batch sample = task.rows(Split::test, 0, 1);
  const at::Tensor output = pipeline.evaluate(sample.input, sample.target).output;
  if (config.loss == "mse" || task.loss().kind != LossKind::cross_entropy || output.dim() != 2 ||
      output.size(1) < 2) {
    throw InvalidArgument(
        "--predictions needs a model that was trained with cross-entropy, and gives each sample a "
        "score for two or more classes");
  }
}

}  // namespace

bool run_eval(const Config& flags) {
  RunFolder out(flags);
  const bool predicts = !flags.predictions.empty();
  if (predicts) {
    require_room_for_predictions(flags);
  }
  const Config config = completed(flags);
  const std::optional<Plan> saved_plan = read_plan(config);
  const Task task(config, Use::testing);
  const Network model = task.fresh_network();
  const std::vector<Layer>& layers = model.layers;
  const std::int64_t batch_size = test_batch_size(config, task);

  Options options = pipeline_options(config, static_cast<int>(layers.size()));
  if (saved_plan) {
    require_same_model(*saved_plan, names_of(layers), parameter_counts(layers));
    options.schedule = saved_plan->chunks > 1 ? "interleaved" : options.schedule;
    options = following(*saved_plan, options, config);
  }
  options.loss = {};
  const Plan plan =
      balance_on_all_ranks(config, model, {task.rows(Split::test, 0, batch_size).input}, options);
  options.loss = model.loss();
  options.metric = model.metric();
  options.keep_outputs = predicts;
  {
    Options with_outputs = options;
    with_outputs.keep_outputs = true;
    Pipeline probe = pipeline_on_all_ranks(config, model, plan, with_outputs);
    try_testing(probe, task, batch_size);
    if (predicts) {
      require_classifier(probe, task, config);
    }
  }
  Pipeline pipeline = pipeline_on_all_ranks(config, model, plan, options);

  const std::filesystem::path folder = out.claim(config.model);
  print_result(fmt::format("{}\n{}\nresults   {}", task.describe(),
                           describe_placement(config, pipeline.plan()), folder.string()));
  Predictions predictions(task.data());
  const std::optional<Score> score =
      evaluate(pipeline, task, batch_size, [&](const Result& result) {
        if (predicts) {
          predictions.add(result.output);
        }
      });
  const bool is_finite =
      stop_signal() == 0 && predictions.are_finite() && (!score || std::isfinite(score->loss));
  if (predicts && is_finite) {
    predictions.write(config.predictions);
  }
  const std::int64_t samples = task.data().size(Split::test);

  Json json = start_summary(is_finite ? Status::completed : Status::diverged);
  json["model"] = config.model;
  json["dataset"] = task.data().name();
  json["synthetic"] = task.data().synthetic();
  json["stages"] = plan.stages();
  json["replicas"] = plan.replicas;
  json["balance"] = plan.balance;
  json["devices"] = pipeline.plan().devices;
  json["test_samples"] = samples;
  json["test_accuracy"] = score ? write_fields(score->accuracy) : Json();
  json["test_loss"] = score ? Json(score->loss) : Json();
  json["options"] = flags_json(Program::eval, flags);
  io::write_atomically(folder / kSummaryFile, dump_json(json));
  if (score) {
    print_result(fmt::format("\n{} on {}: test {}, on {}", config.model, task.data().title(),
                             describe_score(*score), counted(samples, "sample")));
  }
  if (predicts) {
    print_result(is_finite ? fmt::format("\n{} in {}", counted(samples, "prediction"),
                                         config.predictions.string())
                           : "\nSome outputs are NaN or infinite, so no predictions were written.");
  }
  return is_finite;
}

}  // namespace millrace::experiments
