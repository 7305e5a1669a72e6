#pragma once

#include <millrace/options.h>

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/kernels/microkernels.h"
#include "runtime/model/layers.h"
#include "runtime/stage/optimizer_settings.h"

namespace millrace {

/// `gradient` as an update needs it: dense, with the weight's strides, and shared with nobody. The
/// fused kernels ignore strides, so any others would give a wrong result without an error.
at::Tensor conform(at::Tensor gradient, const at::Tensor& weight);

/// Applies the optimizer to some parameters, and keeps its state for each.
class Updater {
 public:
  Updater(const Options& options, std::span<const NamedTensor> parameters, bool on_cpu);

  /// See `Pipeline::set_groups`. The rate of a step is then a factor on theirs. Without any
  /// groups, nothing changes.
  void set_groups(std::span<const Optimizer> settings);
  /// Both lists go by the parameters. One whose gradient is undefined is left alone altogether.
  void step(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients, double lr);
  /// Whether millrace's own kernel takes the steps: Adam, AdamW or SGD, in float32 on the CPU.
  [[nodiscard]] bool runs_own_kernel() const { return runs_own_kernel_; }
  /// Only if it does: a `step` that also writes `w + lookahead * (w - w_previous)` to each of
  /// `predicted` that is defined.
  void step_and_predict(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
                        double lr, std::span<const at::Tensor> predicted, double lookahead);
  /// Writes to `results` what `step` would make of the weights, with the gradients times `scale`.
  /// It changes nothing else. Not for a CustomOptimizer, which may keep state of its own.
  void try_step(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
                const at::Tensor& scale, double lr, std::span<const at::Tensor> results);

  // For a graph, in which neither the rate nor anything else may come from the host.
  /// Not a user's own rule, nor float64, which the float32 rate would spoil.
  [[nodiscard]] bool takes_rate_as_tensor() const;
  /// Makes what the first step would.
  void make_state(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients);
  void step(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
            const at::Tensor& lr);

  // In a checkpoint, each tensor of the state is named "<parameter>.<PyTorch's key>".
  /// Adds the tensors themselves.
  void export_state(TensorMap& into) const;
  /// Throws InvalidArgument unless `import_state` can take it.
  void check_state(const TensorMap& saved, std::span<const NamedTensor> parameters) const;
  void forget_state();
  /// Adds copies of its parameters' part of `saved`.
  void import_state(const TensorMap& saved, std::span<const at::Tensor> weights);

 private:
  struct State {
    std::string name;
    /// Only for a CustomOptimizer.
    std::int64_t updates = 0;
    /// Named as in PyTorch; made on the first update.
    TensorMap tensors{};
  };

  /// Parameters that one fused call can update.
  struct Group {
    at::ScalarType type{};
    double lr_scale = 1;
    double weight_decay = 0;
    /// `ParameterOptions::group`, and the settings that go with it.
    int number = 0;
    Optimizer settings{};
    std::vector<std::size_t> members{};
    /// Adam's count of each member's updates, in one tensor so that one operation advances all.
    at::Tensor counts{};
  };

  /// The members of a group that have a gradient.
  struct Due {
    std::vector<at::Tensor> weights;
    std::vector<at::Tensor> gradients;
    std::vector<State*> states;

    /// A tensor of each member's state, zero at first.
    std::vector<at::Tensor> state(const std::string& key);
  };

  void for_each_group(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
                      c10::function_ref<void(Group&, Due&)> work);
  [[nodiscard]] bool is_adam() const {
    return std::holds_alternative<Adam>(optimizer_) || std::holds_alternative<AdamW>(optimizer_);
  }
  /// Adam's, unless the group has them.
  void make_counts(Group& group, at::Device memory);

  /// Each parameter's step starts as a copy of `common`.
  void run_own_kernel(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
                      double lr, std::span<const at::Tensor> predicted,
                      const kernels::OptimizerStep& common);

  // `Rate` is a double or a tensor.
  template <class AdamLike, class Rate>
  void apply(const AdamLike& adam, Group& group, Due& due, const Rate& lr);
  template <class Rate>
  static void apply(const SGD& sgd, Group& group, Due& due, const Rate& lr);
  template <class Rate>
  static void apply(const Adadelta& adadelta, Group& group, Due& due, const Rate& lr);
  static void apply(const CustomOptimizer& custom, Group& group, Due& due, double lr);

  Optimizer optimizer_;
  bool runs_own_kernel_;
  std::vector<State> states_;
  std::vector<Group> groups_;
};

}  // namespace millrace
