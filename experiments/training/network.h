#pragma once

#include <millrace/loss.h>
#include <millrace/model.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "experiments/cli/config.h"
#include "models/registry.h"

namespace millrace::experiments {

enum class LossKind : std::uint8_t {
  cross_entropy,
  squared_error,
  /// For timing: the squared distance from a number between 0 and 1 for each sample.
  distance_from_label,
  /// For timing a model whose output is not known in advance: cross-entropy if the output looks
  /// like class scores, else `distance_from_label`.
  whichever_fits,
};

struct LossSpec {
  LossKind kind = LossKind::cross_entropy;
  double label_smoothing = 0;
  /// Whether some targets are kNoLabel. A batch without any label then has a loss of 0.
  bool has_ignored_labels = false;
};

/// Labels are below `classes`.
Loss make_loss(const LossSpec& spec, std::int64_t classes);
/// Counts the right predictions, if the targets are classes or their probabilities.
Metric make_metric(const LossSpec& spec);

/// As `--loss` names it.
std::string name_of(LossKind kind);

using NamedTensors = std::map<std::string, at::Tensor>;

/// What another process needs to build the same network.
struct NetworkSpec {
  /// The name of a built-in model, or the path of a file.
  std::string name{};
  models::Shape shape{};
  /// Empty leaves the weights as they are.
  std::optional<at::ScalarType> dtype{};
  LossSpec loss{};
  /// The patterns of `--freeze`.
  std::vector<std::string> frozen{};
  std::uint64_t seed = 0;
  /// Whether it starts from `--init`, which only rank 0 reads.
  bool has_init = false;
};

struct Network {
  std::vector<Layer> layers{};
  /// The network's parameters and buffers, not copies, named as in `state_dict()`.
  NamedTensors state{};
  std::int64_t parameter_count = 0;
  std::int64_t frozen_count = 0;
  std::vector<std::string> warnings{};
  NetworkSpec spec{};

  /// Gives a parameter or a buffer another starting value.
  void start_from(const std::string& name, const TensorSource& source);
  [[nodiscard]] Model model() const { return Model(layers); }
  [[nodiscard]] Loss loss() const { return make_loss(spec.loss, spec.shape.classes); }
  [[nodiscard]] Metric metric() const { return make_metric(spec.loss); }
};

/// Applies `--tf32` and `--cudnn-benchmark`, which libtorch keeps for the whole process.
void configure_libtorch(const Config& config);

bool is_built_in(const std::string& model);
/// Whether it names a file of `millrace.export`, and not a TorchScript file.
bool is_exported(const std::string& model);

/// Builds a built-in model, or opens the file. Where it can, it leaves the parameters to be drawn
/// or read by the processes that need them. Throws InvalidArgument.
Network make_network(const NetworkSpec& spec);

}  // namespace millrace::experiments
