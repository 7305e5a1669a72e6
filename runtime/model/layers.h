#pragma once

#include <millrace/model.h>

#include <span>
#include <utility>

#include "runtime/util/tensors.h"

namespace millrace {

std::vector<std::string> names_of(std::span<const Layer> layers);
std::vector<std::int64_t> parameter_counts(std::span<const Layer> layers);

/// Visits the parameters and buffers. A tied one is visited under each of its names.
template <class Visit>
void for_each_tensor(std::span<const Layer> layers, Visit&& visit) {
  for (const Layer& layer : layers) {
    for (const auto* tensors : {&layer.parameters, &layer.buffers}) {
      for (const NamedTensor& named : *tensors) {
        visit(named);
      }
    }
  }
}

/// Whether two of the groups have a TrainingMode in common, as when both run one module.
bool share_a_mode(const std::vector<std::span<const Layer>>& groups);

/// Remembers the modes that the user has given some layers, and switches between those and
/// evaluation.
class Modes {
 public:
  Modes() = default;
  explicit Modes(std::span<const Layer> layers);

  /// Costs nothing unless it changes something.
  void set_evaluating(bool evaluating);
  [[nodiscard]] bool evaluating() const { return evaluating_; }

  /// For each TrainingMode, whether the user has it in training.
  [[nodiscard]] std::vector<bool> flags() const;
  /// Takes over the `flags` of another rank's copy of the model.
  void impose(const std::vector<bool>& flags);

 private:
  std::vector<std::pair<std::shared_ptr<TrainingMode>, bool>> training_;
  bool evaluating_ = false;
};

}  // namespace millrace
