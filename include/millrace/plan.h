#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

/// Chunks are dealt out to the stages in turn; in a V, the second turn goes back up.
constexpr int stage_of_chunk(int chunk, int stages, bool v_shaped) {
  return v_shaped && chunk >= stages ? (2 * stages) - 1 - chunk : chunk % stages;
}

/// Where a model is cut and where the chunks run. `balance()` makes one; so can you:
/// `Plan{.balance = {3, 3, 3, 5}}`.
struct Plan {
  /// How many layers each chunk has, in order.
  std::vector<int> balance{};
  /// One device per stage, replica by replica: "cpu" or "cuda:N". May be empty; `Options::devices`,
  /// if given, wins.
  std::vector<std::string> devices{};
  /// Chunks per stage; 2 under `zbv` and `v-half`, and any number under `interleaved`.
  int chunks = 1;
  /// Keep 4-D inputs and weights channels-last. This breaks modules that call `view()`.
  bool channels_last = false;
  /// The flattened layers' names. If given, a model with other layers is refused.
  std::vector<std::string> layers{};
  /// The predicted time of each chunk for one batch. For information; may be empty.
  std::vector<double> seconds{};
  /// How many parameters each layer has. If given, a model with other counts is refused.
  std::vector<std::int64_t> parameters{};
  /// What the schedule "auto" stands for. Empty unless `balance()` was asked to choose.
  std::string schedule{};
  bool recompute = false;
  /// The predicted time from one batch to the next. For information; may be 0.
  double step_seconds = 0;
  /// Under "auto", a number of micro-batches that is predicted to be faster, or 0. It is only
  /// advice, because that number changes what batch norm computes.
  int advised_microbatches = 0;
  /// Copies of the pipeline. `Options::replicas`, if given, overrides it.
  int replicas = 1;
  /// Between GPUs of one process, peer copies were measured to be faster than NCCL.
  /// `Options::link`, if given, wins.
  bool peer_copies = false;
  /// Whether the first and the last chunk share a stage. For information: the schedule decides.
  bool v_shaped = false;

  [[nodiscard]] int stages() const {
    return chunks > 0 ? static_cast<int>(balance.size()) / chunks : 0;
  }
  [[nodiscard]] int stage_of(int chunk) const { return stage_of_chunk(chunk, stages(), v_shaped); }
  bool operator==(const Plan&) const = default;
};

/// The versioned text of a `plan.json`.
std::string to_json(const Plan& plan);
/// Throws InvalidArgument, naming the field at fault.
Plan plan_from_json(std::string_view text);

}  // namespace millrace
