#pragma once

#include <millrace/loss.h>
#include <millrace/optimizer.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace millrace {

/// The `online` schedule's rule. Of D stages, stage s runs a micro-batch backward
/// `delay = delay_per_stage * (D - 1 - s)` micro-batches after it ran forward, and updates once a
/// batch. If n earlier batches have yet to be applied at the forward pass, both passes run on
/// `w + h * (w - w_previous)`, where `h = reach * (damping + ... + damping^n)`.
///
/// With the default damping and reach there is a better prediction for n = 1. Once a stage has part
/// of the missing batch's gradient, it runs on the weights that the optimizer would make of that.
struct OnlineRule {
  /// A delay of 2 hides transfers and jitter, but costs some accuracy. The default, 0, chooses 2
  /// under `max_unlabelled`, or if D > 4 and the first batch since a drain gives each replica at
  /// least 2 D micro-batches. Otherwise it chooses 1.
  int delay_per_stage = 0;
  /// From 0 (no prediction) to 1.
  double damping = 0.6;
  /// With h above n, the weights overshoot where they are heading, which damps the delay's
  /// oscillation. The defaults give h = 2.4, 3.8 and 4.7 for n = 1, 2 and 3.
  double reach = 4;
  /// A stage's rate rises linearly over the first `ramp * delay / microbatches` steps, when
  /// gradients change fastest.
  int ramp = 0;
};

/// What carries tensors between stages on GPUs.
enum class Link : std::uint8_t {
  automatic,  ///< between GPUs NCCL, or peer copies if the plan says so; an event on one GPU
  nccl,       ///< NCCL, also on one GPU
  copy,       ///< peer copies, also on one GPU
};

enum class Layout : std::uint8_t {
  automatic,  ///< channels-last where it pays and a dry run shows that the model allows it
  contiguous,
  channels_last,
};

enum class OnNonFinite : std::uint8_t {
  stop,  ///< throw NonFiniteLoss
  skip,  ///< leave that batch out; on a GPU this costs a host synchronisation per step
};

/// New fields are only ever appended, so designated initializers keep compiling.
struct Options {
  /// The number of stages. 0: as the plan or `balance` says; failing that, one per process or GPU
  /// (divided by the replicas), or 2 on the CPU.
  int stages = 0;
  /// Without a loss, the pipeline only predicts.
  Loss loss{};
  Optimizer optimizer = Adam{};
  /// Asynchronous: "online", "pipedream", "partime". Exact (synchronous): "sequential" (one stage),
  /// "gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "v-half". With "auto", `balance()` picks
  /// the fastest exact one that fits in memory, with or without recomputation, and records that in
  /// the plan.
  std::string schedule = "online";
  /// Empty: the GPUs if there are any, else the CPU. Otherwise {"cpu"}, {"cuda"} or a list such as
  /// {"cuda:0", "cuda:1"}. Neighbouring stages share a device when there are too few.
  std::vector<std::string> devices{};
  /// For `balance()`: take this cut in place of a measured one. One entry may be -1, for the rest.
  std::vector<int> balance{};
  /// How many micro-batches a batch is split into. 0 chooses 4 under the exact pipelined schedules.
  /// Under "online" it splits a replica's share of a training batch if that has 64 samples or more:
  /// into micro-batches of at least 16, and at most two per stage. In token sequences each labelled
  /// token counts as a sample, and the limit is four per stage. In all other cases it chooses 1.
  int microbatches = 0;
  /// How many chunks of the model each stage has. 0: 2 under "interleaved", "zbv" and "v-half",
  /// else 1.
  int chunks = 0;
  /// The compute threads of all CPU stages together; each gets at least one. 0: as many as the
  /// process may use.
  int threads = 0;
  /// Decides the layers' random draws, such as dropout masks.
  std::uint64_t seed = 0;
  /// The factor on the learning rate for a training batch, counted from 0. Called by `push`.
  std::function<double(std::int64_t step)> lr_schedule{};
  /// Called once per parameter, with its dotted name.
  std::function<ParameterOptions(const std::string& name, const at::Tensor& parameter)>
      parameter_options{};
  /// Clips the whole model's gradient to this 2-norm; 0 turns that off. Needs "online" or an exact
  /// schedule.
  double clip_norm = 0;
  /// Activation checkpointing: keep only each stage's input, and run its forward pass again before
  /// the backward one.
  bool recompute = false;
  /// Compute in bfloat16 where autocast does; weights stay as they are.
  bool autocast_bfloat16 = false;
  OnNonFinite on_nonfinite = OnNonFinite::stop;
  /// If false, pushes give no results to pop.
  bool keep_results = true;
  /// How many pushed batches may be unfinished at once. 0: enough to keep every stage busy.
  int max_in_flight = 0;
  OnlineRule online{};
  Link link = Link::automatic;
  /// For `balance()`: the memory format of images. It records its choice in the plan.
  Layout layout = Layout::automatic;
  /// For `balance()`: take as many stages as are fastest, up to one a GPU or CPU thread.
  bool auto_stages = false;
  /// For `balance()`: the bytes that each stage's tensors may take. 0: its device's memory, shared
  /// equally among the stages there.
  std::int64_t memory_limit = 0;
  /// Record every action and transfer, for `Pipeline::trace()`.
  bool trace = false;
  /// Replay GPU stages from CUDA graphs, which the first push captures. They outlive a drain,
  /// unless a tensor's memory, a mode or the batches' shape changes. The layers and the loss must
  /// then do the same for every batch of one shape, and keep no state on the host.
  /// What cannot be captured runs as usual; `StageStats` says why.
  bool cuda_graphs = false;
  /// Let CPU stages use millrace's kernels where they beat libtorch's. Only the rounding differs.
  bool own_kernels = true;
  /// With `trace`: how many actions and transfers to keep, from the start. The default is about as
  /// many as Perfetto opens.
  std::size_t trace_limit = 1'000'000;
  /// Copies of the pipeline, which share out each batch's micro-batches and add up their gradients.
  /// Needs "online" or an exact schedule, and a micro-batch for each. 0: as the plan says, else 1.
  int replicas = 0;
  /// For `balance()`: take as many replicas as are fastest on the devices at hand, and as many
  /// stages too unless `stages` or `balance` says.
  bool auto_replicas = false;
  /// Run in this process alone, even if torchrun, mpirun or srun has started several.
  bool alone = false;
  /// Across processes: how long to wait for a rank that does not join, or has fallen silent. The
  /// value of the process's first call counts.
  std::chrono::milliseconds timeout = std::chrono::minutes(2);
  /// If false, the result of a batch that has a loss comes without outputs, which spares their
  /// copy to the host.
  bool keep_outputs = true;
  /// Computed for each micro-batch that has a loss. `Result::metric` is the sum over the batch.
  Metric metric{};
  /// Under "online": a push without a target runs in training mode and keeps its activations, for
  /// `Pipeline::label`. At most this many pushes wait for a label; a further one replaces the
  /// oldest.
  int max_unlabelled = 0;
  /// For `balance()`: reports its progress in a few words, at each layer and each timed run. It may
  /// be called from any thread, but only from one at a time.
  std::function<void(const std::string& progress)> on_planning{};
  /// For `Pipeline::push_rows`: gives `count` rows of a batch, from `first` on. Each process calls
  /// it for the rows that its own stages take, on the thread that is in the call or in `follow`.
  std::function<Batch(std::int64_t batch, std::int64_t first, std::int64_t count)> load_rows{};
  /// With `own_kernels`: let a CPU stage whose layers are all static (`Layer::is_static`) compile
  /// its passes for each shape. Only the rounding differs. `StageStats` says what ran, and why.
  bool compile = true;
};

}  // namespace millrace
