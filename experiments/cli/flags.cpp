#include "experiments/cli/flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "experiments/cli/parsers.h"
#include "models/registry.h"

namespace millrace::experiments {
namespace {

constexpr unsigned bit_of(Program program) { return 1U << static_cast<unsigned>(program); }

constexpr unsigned kTrain = bit_of(Program::train);
constexpr unsigned kCompare = bit_of(Program::compare);
constexpr unsigned kEval = bit_of(Program::eval);
constexpr unsigned kBalance = bit_of(Program::balance);
constexpr unsigned kSpeedup = bit_of(Program::speedup);
constexpr unsigned kTraining = kTrain | kCompare;
constexpr unsigned kWithData = kTraining | kEval;
constexpr unsigned kTiming = kBalance | kSpeedup;
constexpr unsigned kAllButEval = kTraining | kTiming;
constexpr unsigned kAll = kWithData | kTiming;

// Upper limits, far beyond any use. They turn a typing error into a message, not a full memory.
constexpr int kLongestSide = 8192;
constexpr int kMostOutputs = 1'000'000;
constexpr int kDeepest = 2000;
constexpr int kMostMicrobatches = 65536;
constexpr int kMostDevices = 4096;

template <class Field>
Json null_if_empty(const Field& field) {
  if constexpr (std::is_same_v<Field, std::filesystem::path>) {
    return null_if_empty(field.string());
  } else if constexpr (requires { field.empty(); }) {
    return field.empty() ? Json() : Json(field);
  } else {
    return write_fields(field);
  }
}

/// A value as it would be typed after its flag. Checkpoints store this text, so it must not change.
std::string as_typed(const Json& value) {
  if (value.is_array()) {
    std::vector<std::string> items;
    std::transform(value.begin(), value.end(), std::back_inserter(items), as_typed);
    return fmt::to_string(fmt::join(items, ","));
  }
  if (value.is_boolean()) {
    return value.get<bool>() ? "on" : "off";
  }
  if (value.is_number()) {
    return value.is_number_float() ? fmt::to_string(value.get<double>()) : value.dump();
  }
  return value.is_null() ? "not given" : value.get<std::string>();
}

// The kinds of value that several flags have.

template <class Field, class Parse>
FlagValue parsed(const char* placeholder, Field Config::* field, Parse parse) {
  return {placeholder,
          [=](Config& config, const std::string& text) { config.*field = parse(text); },
          [=](const Config& config) { return null_if_empty(config.*field); }};
}

template <class Field>
FlagValue verbatim(const char* placeholder, Field Config::* field) {
  return parsed(placeholder, field, std::identity());
}

template <class Field>
FlagValue integer(Field Config::* field, int least = 1,
                  int most = std::numeric_limits<int>::max()) {
  return parsed("N", field,
                [=](const std::string& text) { return parse_count(text, least, most); });
}

template <class Field>
FlagValue real(Field Config::* field) {
  return parsed("X", field, parse_real);
}

FlagValue toggle(bool Config::* field) {
  return {.json = [=](const Config& config) { return Json(config.*field); }, .toggle = field};
}

template <class Field>
FlagValue on_or_off(Field Config::* field) {
  FlagValue value = parsed("on|off", field, parse_on_or_off);
  value.json = [=](const Config& config) {
    const std::optional<bool> is_on = config.*field;
    return is_on ? Json(as_typed(*is_on)) : Json();
  };
  value.is_optional = true;
  return value;
}

/// Each name stands for the value at the same place in `values`.
template <class Field>
FlagValue choice(Field Config::* field, const std::vector<std::string>& names,
                 const std::vector<Field>& values) {
  const std::string choices = fmt::to_string(fmt::join(names, ", "));
  const auto store = [=](Config& config, const std::string& text) {
    const auto name = std::ranges::find(names, text);
    if (name == names.end()) {
      throw Expected("one of " + choices);
    }
    config.*field = values[name - names.begin()];
  };
  const auto json = [=](const Config& config) {
    const auto value = std::ranges::find(values, config.*field);
    return value == values.end() ? Json() : Json(names[value - values.begin()]);
  };
  return {.placeholder = "NAME", .store = store, .json = json, .choices = choices};
}

FlagValue choice(std::string Config::* field, const std::vector<std::string>& names) {
  return choice(field, names, names);
}

FlagValue integer_or_auto(std::optional<int> Config::* field, bool Config::* is_auto) {
  const auto store = [=](Config& config, const std::string& text) {
    config.*is_auto = text == "auto";
    try {
      config.*field = config.*is_auto ? std::nullopt : std::optional(parse_count(text));
    } catch (const Expected& expected) {
      throw Expected(fmt::format("{}, or auto", expected.what()));
    }
  };
  return {"N|auto", store, [=](const Config& config) {
            return config.*is_auto ? Json("auto") : null_if_empty(config.*field);
          }};
}

// The values that are particular to one flag.

template <class Item>
void require_each_once(const std::vector<Item>& items, const char* noun) {
  if (std::set(items.begin(), items.end()).size() < items.size()) {
    throw Expected(fmt::format("each {} once", noun));
  }
}

FlagValue stage_count() { return integer_or_auto(&Config::stages, &Config::auto_stages); }

FlagValue stages_to_compare() {
  const auto store = [](Config& config, const std::string& text) {
    config.stage_counts.clear();
    if (split_list(text).size() == 1) {
      stage_count().store(config, text);
      return;
    }
    config.stages.reset();
    config.auto_stages = false;
    config.stage_counts = parse_counts(text);
    require_each_once(config.stage_counts, "number");
  };
  return {"LIST|auto", store, stage_count().json};
}

FlagValue stages_to_time() {
  FlagValue value = parsed("LIST", &Config::stage_counts, parse_counts);
  value.json = [](const Config& config) {
    return config.stage_counts.empty() ? stage_count().json(config) : Json(config.stage_counts);
  };
  return value;
}

FlagValue seed_list() {
  const auto store = [](Config& config, const std::string& text) {
    config.seeds.clear();
    std::ranges::transform(split_list(text), std::back_inserter(config.seeds), parse_seed);
    require_each_once(config.seeds, "seed");
    config.seed = config.seeds.front();
  };
  return {"LIST", store, [](const Config& config) { return null_if_empty(config.seeds); }};
}

FlagValue balance_or_equal() {
  const auto store = [](Config& config, const std::string& text) {
    config.equal_balance = text == "equal";
    config.balance = config.equal_balance ? std::vector<int>() : parse_balance(text);
  };
  return {"LIST", store, [](const Config& config) {
            return config.equal_balance ? Json("equal") : null_if_empty(config.balance);
          }};
}

FlagValue schedule_list(bool allows_several) {
  const std::string choices = fmt::to_string(fmt::join(schedule_names(), ", "));
  const auto store = [=](Config& config, const std::string& text) {
    config.schedules = split_list(text);
    if (!allows_several && config.schedules.size() > 1) {
      throw Expected("one schedule; millrace-compare runs several");
    }
    if (!std::ranges::all_of(config.schedules, is_schedule)) {
      throw Expected("one of " + choices);
    }
    require_each_once(config.schedules, "schedule");
  };
  const auto json = [](const Config& config) {
    return config.schedules.size() > 1 ? Json(config.schedules) : Json(config.schedule());
  };
  return {.placeholder = allows_several ? "A,B" : "NAME",
          .store = store,
          .json = json,
          .choices = choices};
}

/// Images keep their size unless the flag is given, so Config's default does not apply.
FlagValue resized_side() {
  FlagValue value = integer(&Config::resolution, 1, kLongestSide);
  value.json = [](const Config& config) { return null_if_empty(config.resize_to()); };
  return value;
}

std::string model_help(const std::vector<std::string>& names) {
  return fmt::format(
      "A file of millrace.export, a TorchScript nn.Sequential (code: use only files that you "
      "trust), or one of {}",
      fmt::join(names, ", "));
}

// The table.

std::vector<Flag> model_flags() {
  return {
      {"--model", kWithData, verbatim("NAME|FILE", &Config::model),
       model_help(models::image_model_names()), Flag::fixed},
      {"--model", kTiming, verbatim("NAME|FILE", &Config::model), model_help(models::names())},
      {"--dtype", kAll, choice(&Config::dtype, {"float32", "float64", "bfloat16"}),
       "Precision, with bfloat16 by autocast: {}", Flag::fixed},
      {"--tf32", kAll, on_or_off(&Config::tf32), "TensorFloat-32 on GPUs [for convolutions only]"},
      {"--cudnn-benchmark", kAll, on_or_off(&Config::cudnn_benchmark),
       "Let cuDNN time its kernels and take the fastest"},
      {"--depth", kTiming, integer(&Config::depth, 1, kDeepest),
       fmt::format("Layers of pixelnet and framenet [{}]", models::Shape().depth)},
      {"--pool-every", kTiming, integer(&Config::pool_every),
       fmt::format("Make every Nth of framenet's a pool [{}]", models::Shape().pool_every)},
      {"--init", kTraining, verbatim("FILE", &Config::init),
       "Starting weights, as safetensors; a normalisation stored with them applies", Flag::fixed},
      {"--init", kEval, verbatim("FILE", &Config::init),
       "The weights to test, as safetensors; a normalisation stored with them applies"},
      {"--init-partial", kTraining, toggle(&Config::init_partial),
       "Take from --init only the tensors whose names and shapes match"},
      {"--freeze", kTraining, parsed("PATTERNS", &Config::freeze, split_list),
       "Parameters or modules that do not train, such as conv1,bn1,layer1.*", Flag::fixed},
  };
}

std::vector<Flag> random_input_flags() {
  return {
      {"--batch-size", kTiming, integer(&Config::batch_size), "Samples in one step"},
      {"--resolution", kTiming, integer(&Config::resolution, 1, kLongestSide),
       "Height and width of the images, or length of the token sequences"},
      {"--outputs", kTiming, integer(&Config::outputs, 1, kMostOutputs),
       "Classes, outputs or vocabulary"},
      {"--input-shape", kTiming, parsed("LIST", &Config::input_shape, parse_shape),
       "The shape of one sample, such as 1,28,28, in place of --resolution"},
      {"--dataset", kTiming,
       choice(&Config::dataset, {"shapes", "cifar10", "mnist", "fashion-mnist", "folder"}),
       "Take the shape and the classes from this data set: {} [shapes]"},
      {"--data", kTiming, verbatim("DIR", &Config::data), "Where that data set is", Flag::per_rank},
      {"--seed", kTiming, parsed("N", &Config::seed, parse_seed), "Decides weights and input"},
  };
}

std::vector<Flag> timing_flags() {
  return {
      {"--mode", kTiming, choice(&Config::mode, {"train", "infer"}), "What a step does: {}"},
      {"--seconds", kTiming, parsed("S", &Config::seconds, parse_duration),
       "How long to time each cut or number of stages"},
      {"--max-in-flight", kSpeedup, integer(&Config::max_in_flight, 1, kMostMicrobatches),
       "Unfinished batches at once; fewer lower the latency [enough to fill the stages]"},
  };
}

std::vector<Flag> data_flags() {
  return {
      {"--dataset", kWithData,
       choice(&Config::dataset,
              {"shapes", "cifar10", "mnist", "fashion-mnist", "folder", "tensors"}),
       "Synthetic shapes, or what --data holds, which is usually recognised: {} [shapes]"},
      {"--data", kWithData, verbatim("PATH", &Config::data),
       "The data set's folder, its parent, or its file", Flag::fixed | Flag::per_rank},
      {"--download", kWithData, toggle(&Config::download),
       "Fetch --dataset into --data, unless it is there"},
      {"--mirror", kWithData, verbatim("URL", &Config::mirror),
       "Fetch from here, not from the official site", Flag::unrecorded},
      {"--resolution", kWithData, resized_side(), "Resize the images to N by N pixels"},
      {"--samples", kWithData, integer(&Config::samples), "Use the first N training samples [all]",
       Flag::fixed},
      {"--test-samples", kWithData, integer(&Config::test_samples), "Test on the first N [all]",
       Flag::fixed},
      {"--data-cache", kWithData, parsed("SIZE", &Config::data_cache, parse_bytes),
       "Keep a split's decoded images in memory up to this size [256MiB]"},
      {"--normalize", kWithData, toggle(&Config::normalize),
       "Give each channel mean 0 and deviation 1", Flag::fixed},
      {"--mean", kWithData, parsed("R,G,B", &Config::mean, parse_reals),
       "Subtract this from each channel, whose pixels go from 0 to 1", Flag::fixed},
      {"--std", kWithData, parsed("R,G,B", &Config::stddev, parse_deviations),
       "Then divide it by this", Flag::fixed},
      {"--augment", kTraining, toggle(&Config::augment),
       "Crop after 4 pixels of padding, and flip, at random", Flag::fixed},
      {"--stream", kTraining, choice(&Config::stream, {"batches", "window"}),
       "A fresh batch each step, or one new sample: {}", Flag::fixed},
      {"--batch-size", kTraining, integer(&Config::batch_size), "Samples in one update",
       Flag::fixed},
      {"--drop-last", kTraining, toggle(&Config::drop_last),
       "Leave out each epoch's short last batch", Flag::fixed},
      {"--no-shuffle", kTraining, toggle(&Config::no_shuffle), "Keep the data set's order",
       Flag::fixed},
      {"--seed", kTraining, parsed("N", &Config::seed, parse_seed),
       "Decides weights, order and dropout", Flag::fixed},
      {"--seeds", kCompare, seed_list(),
       "Repeat everything with each of these, and give means and standard errors",
       Flag::unrecorded},
  };
}

std::vector<Flag> loss_flags() {
  return {
      {"--loss", kWithData, choice(&Config::loss, {"cross-entropy", "mse"}),
       "What to minimise: {} [by the targets]", Flag::fixed},
      {"--label-smoothing", kWithData, parsed("X", &Config::label_smoothing, parse_smoothing),
       "Spread this share of each label over all classes", Flag::fixed},
  };
}

std::vector<Flag> pipeline_flags() {
  return {
      {"--stages", kTrain | kEval | kBalance, stage_count(),
       fmt::format("Stages [one per process or GPU, or {} on the CPU]", kDefaultCpuStages)},
      {"--stages", kCompare, stages_to_compare(),
       fmt::format(
           "Numbers of stages, such as 4 or 2,4,8 [one per process or GPU, or {} on the CPU]",
           kDefaultCpuStages)},
      {"--stages", kSpeedup, stages_to_time(),
       fmt::format("Numbers of stages, such as 1,2,4 [1, and one per process or GPU, or {}]",
                   kDefaultCpuStages)},
      {"--replicas", kEval, integer(&Config::replicas), "Copies of the pipeline [1]"},
      {"--replicas", kAllButEval, integer_or_auto(&Config::replicas, &Config::auto_replicas),
       "Copies of the pipeline, which share out the micro-batches [1]"},
      {"--balance", kAll, balance_or_equal(),
       "Layers per stage, such as 3,3,3,-1 (-1: the rest), or equal [measured]"},
      {"--plan", kAll, verbatim("FILE", &Config::plan), "The plan.json of an earlier run"},
      {"--devices", kAll, parsed("LIST", &Config::devices, parse_devices),
       "auto, cpu, cuda, or a list such as cuda:0,cuda:1 [auto]"},
      {"--threads", kAll, integer(&Config::threads),
       "CPU threads in all, at least one a stage [all that the process may use]"},
      {"--max-microbatch-size", kAll, integer(&Config::max_microbatch_size),
       "Split each batch so that no pass has more samples than this"},
      {"--memory-limit", kAll, parsed("SIZE", &Config::memory_limit, parse_bytes),
       "What each stage's tensors may take, such as 512MiB [its share of its device]"},
      {"--kernels", kAll, choice(&Config::own_kernels, {"own", "libtorch"}, {true, false}),
       "Whose CPU kernels to prefer: {}"},
      {"--executor", kAll, choice(&Config::compile, {"compiled", "eager"}, {true, false}),
       "How CPU stages run the layers that allow both: {}"},
      {"--link", kAll,
       choice(&Config::link, {"auto", "nccl", "copy"}, {Link::automatic, Link::nccl, Link::copy}),
       "What connects stages on GPUs: {}"},
      {"--layout", kAll,
       choice(&Config::layout, {"auto", "contiguous", "channels-last"},
              {Layout::automatic, Layout::contiguous, Layout::channels_last}),
       "Memory format: {}"},
  };
}

std::vector<Flag> schedule_flags() {
  const OnlineRule usual;
  return {
      {"--schedule", kTrain | kTiming, schedule_list(/*allows_several=*/false),
       "{} (the fastest exact one)"},
      {"--schedule", kCompare, schedule_list(/*allows_several=*/true),
       "{} (the fastest exact one)"},
      {"--microbatches", kAllButEval, integer(&Config::microbatches, 1, kMostMicrobatches),
       fmt::format(
           "Micro-batches of a batch [{} under the exact pipelined schedules; under online, by the "
           "batch and the stages; else 1]",
           kDefaultMicrobatches)},
      {"--chunks", kAllButEval, integer(&Config::chunks),
       fmt::format("Chunks per stage under interleaved [{}]", kDefaultInterleavedChunks)},
      {"--recompute", kAllButEval, toggle(&Config::recompute),
       "Save memory by running each forward pass twice"},
      {"--online-delay", kAllButEval, integer(&Config::online_delay),
       "Under online, the micro-batches of delay per later stage [1 or 2]"},
      {"--online-damping", kAllButEval, real(&Config::online_damping),
       fmt::format(
           "Under online, how far weights are predicted, from 0 to 1 [{}, or {} with a reach]",
           usual.damping, kPartlyGivenRule.damping)},
      {"--online-reach", kAllButEval, real(&Config::online_reach),
       fmt::format("Under online, a factor on that [{}, or {} with a damping]", usual.reach,
                   kPartlyGivenRule.reach)},
      {"--online-ramp", kAllButEval, integer(&Config::online_ramp, 0),
       fmt::format("Under online, the steps of warm-up for each update of a stage's delay [{}]",
                   usual.ramp)},
      {"--cuda-graphs", kAllButEval, on_or_off(&Config::cuda_graphs),
       "Replay GPU stages from CUDA graphs"},
  };
}

std::vector<Flag> optimizer_flags() {
  return {
      {"--optimizer", kAllButEval, choice(&Config::optimizer, {"adam", "adamw", "sgd", "adadelta"}),
       "As in PyTorch: {}", Flag::fixed},
      {"--momentum", kAllButEval, real(&Config::momentum),
       fmt::format("For sgd [{}]", SGD().momentum), Flag::fixed},
      {"--weight-decay", kAllButEval, real(&Config::weight_decay),
       fmt::format("[{} for adamw, else {}]", AdamW().weight_decay, Adam().weight_decay),
       Flag::fixed},
      {"--clip-norm", kAllButEval, real(&Config::clip_norm), "Clip the whole gradient to this norm",
       Flag::fixed},
      {"--lr", kTraining, real(&Config::lr),
       fmt::format("Learning rate [{}, or {} for adadelta]", Config().lr, Adadelta().lr),
       Flag::fixed},
      {"--lr-schedule", kTraining,
       choice(&Config::lr_schedule, {"constant", "linear", "cosine", "step"}),
       "How the rate falls: {}", Flag::fixed},
      {"--gamma", kTraining, real(&Config::gamma),
       fmt::format("Factor per epoch for --lr-schedule step [{}]", kDefaultGamma), Flag::fixed},
      {"--warmup-steps", kTraining, integer(&Config::warmup_steps, 0),
       "Raise the rate linearly over the first N steps", Flag::fixed},
      {"--epochs,--max-epochs", kTraining, integer(&Config::epochs), "Passes over the data"},
      {"--steps", kTraining, integer(&Config::steps), "Batches to train on; wins over --epochs"},
      {"--on-nonfinite", kTraining,
       choice(&Config::on_nonfinite, {"stop", "skip"}, {OnNonFinite::stop, OnNonFinite::skip}),
       "At a batch whose loss or gradient is NaN or infinite: {}", Flag::fixed},
  };
}

std::vector<Flag> prediction_flags() {
  return {
      {"--profile", kBalance, verbatim("FILE", &Config::profile),
       "Predict from this profile.json, with a device for each stage, and run nothing"},
      {"--device-count", kBalance, integer(&Config::device_count, 1, kMostDevices),
       fmt::format("For the stages and replicas to share [as --devices lists; under auto, {}]",
                   kDefaultDeviceCount)},
      {"--link-bandwidth", kBalance, parsed("RATE", &Config::link_bandwidth, parse_bandwidth),
       "Between stages, such as 25GB/s or 100Gbit/s [as profiled]"},
      {"--link-latency", kBalance, parsed("TIME", &Config::link_latency, parse_duration),
       "Between stages, such as 5us [as profiled]"},
  };
}

std::vector<Flag> process_flags() {
  return {
      {"--timeout", kAll, parsed("S", &Config::timeout, parse_timeout),
       fmt::format("Give up on a rank that does not join, or falls silent, within this time [{}]",
                   Options().timeout / std::chrono::seconds(1))},
      {"--alone", kAll, toggle(&Config::alone), "Keep to this process, whatever the launcher says"},
  };
}

std::vector<Flag> output_flags() {
  return {
      {"--eval-every", kTraining, integer(&Config::eval_every),
       "Test after every N new samples [after each epoch]"},
      {"--log-every", kTraining, integer(&Config::log_every),
       fmt::format("Add a row to train.csv after every N steps [about {} rows a run]",
                   kDefaultTrainRows)},
      {"--target-accuracy", kTraining, parsed("X", &Config::target_accuracy, parse_share),
       "Report the training time until a test first reaches this, such as 0.6 or 60%"},
      {"--checkpoint-every", kTraining, integer(&Config::checkpoint_every),
       "Save after every N steps [after each epoch]"},
      {"--checkpoint-seconds", kTraining, parsed("S", &Config::checkpoint_seconds, parse_duration),
       "Save this often"},
      {"--resume", kTraining, toggle(&Config::resume),
       "Go on from the checkpoint in --out, if it has one"},
      {"--predictions", kEval, verbatim("FILE", &Config::predictions),
       "Write each sample's name, class and probability as CSV; it needs no labels",
       Flag::unrecorded},
      {"--out", kAll, verbatim("DIR", &Config::out), "Where results go [a new folder under runs/]",
       Flag::per_rank},
      {"--overwrite", kAll, toggle(&Config::overwrite), "Replace an earlier run in --out"},
      {"--trace", kAllButEval, toggle(&Config::trace),
       "Write a timeline of every action and transfer, for Perfetto"},
  };
}

/// The values of the recorded flags that `is_wanted`, by name. The programs with data all record
/// the same flags, and so do the timing programs. Of two rows for one flag, the later one counts.
Json recorded_flags(
    Program program, const Config& config,
    bool (*is_wanted)(const Flag&) = [](const Flag&) { return true; }) {
  const unsigned programs = is_timing(program) ? kTiming : kWithData;
  Json values = Json::object();
  for (const FlagGroup& group : flag_table()) {
    for (const Flag& flag : group.flags) {
      if ((flag.programs & programs) != 0 && (flag.traits & Flag::unrecorded) == 0 &&
          is_wanted(flag)) {
        values[flag.name()] = flag.value.json(config);
      }
    }
  }
  return values;
}

}  // namespace

const std::vector<FlagGroup>& flag_table() {
  static const std::vector<FlagGroup> kTable{
      {"OPTIONS",
       {{"--config,--config-file", kAll, verbatim("FILE", &Config::config_file),
         "The same options from a YAML file; flags win", Flag::per_rank}}},
      {"Model", model_flags()},
      {"Random input", random_input_flags()},
      {"Timing", timing_flags()},
      {"Data", data_flags()},
      {"Loss", loss_flags()},
      {"Pipeline", pipeline_flags()},
      {"Schedule", schedule_flags()},
      {"Training", optimizer_flags()},
      {"Hardware that is not here", prediction_flags()},
      {"Under torchrun, mpirun or srun", process_flags()},
      {"Output", output_flags()}};
  return kTable;
}

bool Flag::is_for(Program program) const { return (programs & bit_of(program)) != 0; }

std::string Flag::help_text() const {
  const std::string text =
      value.choices.empty() ? help : fmt::format(fmt::runtime(help), value.choices);
  const Json usual = value.json(Config());
  return usual.is_null() || usual.is_boolean() || text.ends_with(']')
             ? text
             : fmt::format("{} [{}]", text, as_typed(usual));
}

Json flags_json(Program program, const Config& config) {
  const Json values = recorded_flags(program, config);
  Json json;
  for (const auto& flag : values.items()) {
    std::string key = flag.key().substr(2);
    std::ranges::replace(key, '-', '_');
    json[key] = flag.value();
  }
  return json;
}

std::vector<std::pair<std::string, std::string>> flags_in_use(Program program,
                                                              const Config& config) {
  const Json values = recorded_flags(program, config);
  std::vector<std::pair<std::string, std::string>> in_use;
  for (const auto& flag : values.items()) {
    if (!flag.value().is_null() && flag.value() != false) {
      in_use.emplace_back(flag.key(), as_typed(flag.value()));
    }
  }
  return in_use;
}

Json shared_flags(Program program, const Config& config) {
  return recorded_flags(program, config,
                        [](const Flag& flag) { return (flag.traits & Flag::per_rank) == 0; });
}

std::map<std::string, std::string> fixed_flags(const Config& config) {
  const Json values = recorded_flags(
      Program::train, config, [](const Flag& flag) { return (flag.traits & Flag::fixed) != 0; });
  std::map<std::string, std::string> texts;
  for (const auto& flag : values.items()) {
    texts[flag.key()] = as_typed(flag.value());
  }
  return texts;
}

}  // namespace millrace::experiments
