#pragma once

#include <millrace/checkpoint.h>
#include <millrace/defaults.h>
#include <millrace/model.h>
#include <millrace/options.h>
#include <millrace/plan.h>
#include <millrace/value.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace millrace {

class Engine;
class ControlServer;

/// What the last stage made of one batch. Its tensors are on the CPU and belong to the caller.
struct Result {
  enum class Outcome : std::uint8_t { trained, predicted, skipped };

  /// Counts accepted pushes from 0; for `evaluate`, the position among its batches.
  std::int64_t index = 0;
  /// The first of `outputs`.
  at::Tensor output{};
  std::vector<at::Tensor> outputs{};
  /// The batch's mean loss; NaN if none was computed.
  double loss = std::numeric_limits<double>::quiet_NaN();
  Outcome outcome = Outcome::predicted;
  /// The sum of `Options::metric` over the batch; NaN if there is none.
  double metric = std::numeric_limits<double>::quiet_NaN();
  /// When it became ready to pop.
  std::chrono::steady_clock::time_point finished{};
};

/// One stage's counters. On a GPU the times are the device's, for the work that it has finished.
/// Without a trace, they are estimated from a sample of the GPU's actions.
struct StageStats {
  double busy_seconds = 0;
  /// The time spent waiting for a neighbour or for a push, except from a drain to the next push.
  double waiting_seconds = 0;
  /// Under `Options::cuda_graphs`: how many passes and updates came from a graph, and the reason
  /// why others did not.
  std::int64_t replays = 0;
  std::string graph_obstacle{};
  /// How often the stage has captured its graphs.
  std::int64_t captures = 0;
  /// How many forward passes ran compiled, and the reason why others ran eagerly. That is empty if
  /// none did, and under `Options::cuda_graphs`.
  std::int64_t compiled_passes = 0;
  std::string compile_obstacle{};
};

struct Stats {
  std::int64_t pushed = 0;
  /// Pushes that have passed the last stage.
  std::int64_t completed = 0;
  /// Training batches and late labels, including the skipped ones.
  std::int64_t steps = 0;
  /// Batches left out for a loss or a gradient that was not finite. A Result shows only a bad loss,
  /// since it is ready before the gradient.
  std::int64_t skipped = 0;
  /// The learning rate of the latest training batch.
  double lr = 0;
  std::vector<StageStats> stages{};
};

/// Streams batches through a model that is cut into stages, with a thread for each.
///
/// `pop`, `try_pop`, `stats` and `trace` may be called from any thread at any time. The other
/// methods run one at a time. After a stage has failed, every method but `stats` and `trace` throws
/// that first failure; `pop` and `try_pop` hand out the earlier results first.
///
/// Under torchrun, mpirun or srun the stages are spread over the processes. Either all ranks make
/// the same calls in the same order, apart from those four methods, or all but rank 0 call
/// `follow`. Only rank 0's data, weights and folders count, and only rank 0 gets results.
class Pipeline {
 public:
  /// Moves the model's layers to their stages' devices. Do not touch them from a push until the
  /// next drain. A submodule that is in `eval()` stays so.
  Pipeline(const Model& model, const Plan& plan, const Options& options);
  /// Abandons pending work.
  ~Pipeline();
  Pipeline(Pipeline&& other) noexcept;
  Pipeline& operator=(Pipeline&& other) noexcept;
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  /// Trains on a batch and returns its index; blocks while the pipeline is full. The tensors may
  /// be reused at once. Without a target that the loss needs, it only predicts, in `eval()` mode.
  std::int64_t push(const Value& input, const Value& target = {});
  /// Like `push`, but returns nothing instead of blocking if the pipeline is full.
  std::optional<std::int64_t> try_push(const Value& input, const Value& target = {});

  /// Like `push` for a training batch of that size, but each process gets the rows that its own
  /// stages take from `Options::load_rows`, which is given `batch`. No data then passes between the
  /// processes. The result is that of pushing the whole batch.
  std::int64_t push_rows(std::int64_t batch, BatchSize size);

  /// Trains on the push `index`, which had no target, from the activations that it has kept; see
  /// `Options::max_unlabelled`. That gives a second result with this index, a loss and no outputs.
  /// Returns false, and does nothing, if the push no longer waits: it has made room for a later
  /// one, has had its label, or came before a drain. Blocks while the pipeline is full.
  bool label(std::int64_t index, const Value& target);

  /// The next result, in the order of the calls. It needs no further push to arrive.
  std::optional<Result> pop(std::chrono::nanoseconds timeout);
  std::optional<Result> try_pop();

  /// Finishes all work: every result can be popped, and the model holds the trained weights. Those
  /// with a source stay in the processes that have them.
  void drain();

  /// Runs batches in `eval()` mode on the current weights. Does not drain, and does not affect the
  /// training.
  std::vector<Result> evaluate(const std::vector<Batch>& batches);
  Result evaluate(const Value& input, const Value& target);

  /// Contiguous CPU copies of the current parameters and buffers, named as in `state_dict()`.
  /// Does not drain.
  std::map<std::string, at::Tensor> weights();

  /// Drains, and writes the weights, buffers, optimizer state, rate, seed and counters to `folder`,
  /// with `notes` (UTF-8) of your own. An earlier checkpoint there stays until this one is whole.
  /// `metadata` goes into the weights' file. Throws NonFiniteState, or Error if it cannot write;
  /// the pipeline stays usable.
  void save(const std::filesystem::path& folder, const std::string& notes = {},
            const std::map<std::string, std::string>& metadata = {});
  /// Drains, and writes the parameters and buffers to a safetensors file, atomically. As in `save`,
  /// no process has to hold them all. Throws Error.
  void save_weights(const std::filesystem::path& path,
                    const std::map<std::string, std::string>& metadata = {});
  /// Drains, and restores all that `save` wrote. The plan and the schedule may differ. Throws
  /// InvalidArgument for a checkpoint that is missing, damaged, or of another model or kind of
  /// optimizer.
  Checkpoint load(const std::filesystem::path& folder);

  /// Replaces the optimizer's rate for later pushes. `Options::lr_schedule` still scales it.
  void set_lr(double lr);
  /// Gives each `ParameterOptions::group` its own settings for later pushes, in place of those in
  /// the Options. All must be of the pipeline's kind of optimizer, which may be no CustomOptimizer.
  /// `Options::lr_schedule` still scales the rates. From then on, `set_lr` is refused, and the
  /// update is not replayed from a CUDA graph. A checkpoint does not hold these settings.
  void set_groups(const std::vector<Optimizer>& groups);

  /// For the ranks other than 0: takes part in whatever rank 0 calls, until it destroys its
  /// pipeline. On rank 0 it throws InvalidArgument.
  void follow();

  /// The stages' times are those of the first replica. Those in other processes, and their part of
  /// the trace, are as of the last `drain` or `weights`.
  [[nodiscard]] Stats stats() const;
  /// The actions and transfers so far, as JSON that Perfetto opens. Needs `Options::trace`.
  [[nodiscard]] std::string trace() const;
  /// The plan that runs, with its devices and layers filled in.
  [[nodiscard]] const Plan& plan() const;

 private:
  // Rank 0 has the one, and each other rank the other.
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<ControlServer> server_;
};

}  // namespace millrace
