#pragma once

#include <millrace/defaults.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "models/registry.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
class ControlChannel;
}

namespace millrace::experiments {

enum class Program : std::uint8_t { train, compare, balance, speedup, eval };

/// Whether the program times a model on random input.
inline bool is_timing(Program program) {
  return program == Program::balance || program == Program::speedup;
}

inline constexpr double kDefaultGamma = 0.1;
/// About how many rows train.csv gets without `--log-every`.
inline constexpr std::int64_t kDefaultTrainRows = 100;
/// The rule if only one of `--online-damping` and `--online-reach` is given. The library's defaults
/// for the two work well only together.
inline constexpr OnlineRule kPartlyGivenRule{.damping = 1, .reach = 1.5};

/// The values of the flags, with their defaults. The table in flags.cpp binds each field to its
/// flag. An empty field was not given, and leaves the choice to the library.
struct Config {
  std::string model = "convnet";
  std::filesystem::path init{};
  bool init_partial = false;
  std::vector<std::string> freeze{};
  std::string dtype = "float32";
  /// Empty: only convolutions use TensorFloat-32, as in PyTorch.
  std::optional<bool> tf32{};
  bool cudnn_benchmark = true;

  std::string dataset{};
  std::filesystem::path data{};
  std::optional<std::int64_t> samples{};
  std::optional<std::int64_t> test_samples{};
  std::optional<std::int64_t> data_cache{};
  bool download = false;
  std::string mirror{};
  bool normalize = false;
  std::vector<double> mean{};
  std::vector<double> stddev{};
  bool augment = false;
  std::string stream = "batches";
  std::int64_t batch_size = 32;
  bool drop_last = false;
  bool no_shuffle = false;
  std::uint64_t seed = Options().seed;
  /// From millrace-compare's `--seeds`. `seed` is then that of the current run.
  std::vector<std::uint64_t> seeds{};

  /// Only millrace-compare takes more than one.
  std::vector<std::string> schedules{Options().schedule};
  std::optional<int> stages{};
  bool auto_stages = false;
  /// The list that `--stages` gives to millrace-speedup or millrace-compare.
  std::vector<int> stage_counts{};
  std::vector<int> balance{};
  bool equal_balance = false;
  std::filesystem::path plan{};
  std::vector<std::string> devices{};
  std::optional<int> threads{};
  std::optional<int> microbatches{};
  std::optional<int> max_microbatch_size{};
  std::optional<int> chunks{};
  bool recompute = false;
  std::optional<int> online_delay{};
  std::optional<double> online_damping{};
  std::optional<double> online_reach{};
  std::optional<int> online_ramp{};
  bool cuda_graphs = Options().cuda_graphs;
  bool own_kernels = Options().own_kernels;
  bool compile = Options().compile;
  Link link = Options().link;
  Layout layout = Options().layout;
  std::optional<std::int64_t> memory_limit{};
  std::optional<int> replicas{};
  bool auto_replicas = false;
  std::optional<double> timeout{};
  bool alone = false;

  /// Empty: cross-entropy for classes, and the mean squared error for real targets.
  std::string loss{};
  double label_smoothing = 0;
  std::string optimizer = "adam";
  double lr = Adam().lr;
  std::optional<double> momentum{};
  std::optional<double> weight_decay{};
  std::optional<double> clip_norm{};
  std::string lr_schedule = "constant";
  std::optional<double> gamma{};
  std::int64_t warmup_steps = 0;
  std::int64_t epochs = 1;
  std::optional<std::int64_t> steps{};
  OnNonFinite on_nonfinite = Options().on_nonfinite;

  std::optional<std::int64_t> eval_every{};
  std::optional<std::int64_t> log_every{};
  std::optional<double> target_accuracy{};
  std::optional<std::int64_t> checkpoint_every{};
  std::optional<double> checkpoint_seconds{};
  std::filesystem::path out{};
  std::filesystem::path predictions{};
  bool overwrite = false;
  bool resume = false;
  bool trace = false;
  std::filesystem::path config_file{};

  // For the programs that time a model on random input.
  std::int64_t resolution = models::Shape().width;
  std::int64_t outputs = models::Shape().classes;
  std::vector<std::int64_t> input_shape{};
  std::optional<std::int64_t> depth{};
  std::optional<std::int64_t> pool_every{};
  std::string mode = "train";
  double seconds = 2;
  std::optional<int> max_in_flight{};
  std::filesystem::path profile{};
  std::optional<double> link_bandwidth{};
  std::optional<double> link_latency{};
  std::optional<int> device_count{};

  /// Not a flag. It marks a comparison's sequential run, which uses only rank 0.
  bool is_baseline = false;
  /// Not a flag: the program's channel to the other ranks. Null in one process.
  ControlChannel* ranks = nullptr;
  /// The flags that were given, such as "--batch-size".
  std::set<std::string> given{};

  /// The schedule of a single run.
  [[nodiscard]] const std::string& schedule() const { return schedules.front(); }
  /// The side that the programs with data resize images to, if `--resolution` is given.
  [[nodiscard]] std::optional<std::int64_t> resize_to() const {
    return given.contains("--resolution") ? std::optional(resolution) : std::nullopt;
  }
  /// Whether millrace-compare has several seeds or numbers of stages.
  [[nodiscard]] bool is_study() const { return seeds.size() > 1 || stage_counts.size() > 1; }
};

inline std::vector<std::string_view> schedule_names() {
  std::vector<std::string_view> names;
  for (const Schedule* schedule : all_schedules()) {
    names.push_back(schedule->name);
  }
  names.emplace_back("auto");
  return names;
}

inline bool is_schedule(std::string_view name) {
  return std::ranges::count(schedule_names(), name) > 0;
}

/// Whether the schedule is synchronous: its result equals gradient accumulation on the uncut model.
inline bool is_exact(std::string_view schedule) {
  return schedule == "auto" || find_schedule(schedule).exact;
}

/// Whether the schedule supports micro-batches and gradient clipping.
inline bool accumulates(std::string_view schedule) {
  return schedule == "auto" || find_schedule(schedule).accumulates;
}

inline bool takes_replicas(std::string_view schedule) {
  return accumulates(schedule) && schedule != "sequential";
}

}  // namespace millrace::experiments
