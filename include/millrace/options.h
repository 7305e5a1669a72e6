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
/// With the default damping and reach, a stage that has part of the one missing update's gradient
/// runs on what the optimizer would make of that instead.
struct OnlineRule {
  /// With 2, transfers and jitter hold no stage up, at some cost in accuracy. 0: 2 if D > 4 and the
  /// first batch since a drain gives each replica 2 D micro-batches, or under `max_unlabelled`;
  /// else 1.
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
  automatic,  ///< channels-last where it pays and a trial run shows that the model allows it
  contiguous,
  channels_last,
};

enum class OnNonFinite : std::uint8_t {
  stop,  ///< throw NonFiniteLoss
  skip,  ///< leave that batch out; on a GPU this costs a host synchronisation per step
};

/// New fields are only ever appended, so designated initializers keep compiling.
struct Options {
  /// 0: as the plan or `balance` says, else one per process or GPU, or 2 on the CPU. Replicas share
  /// the processes and GPUs.
  int stages = 0;
  /// Without one, the pipeline only infers.
  Loss loss{};
  Optimizer optimizer = Adam{};
  /// Asynchronous: "online", "pipedream", "partime". Exact: "sequential" (one stage), "gpipe",
  /// "1f1b", "interleaved", "zero-bubble". With "auto", `balance()` picks the fastest exact one
  /// that fits in memory, with or without recomputation, and records that in the plan.
  std::string schedule = "online";
  /// Empty: the GPUs if there are any, else the CPU. Otherwise {"cpu"}, {"cuda"} or a list such as
  /// {"cuda:0", "cuda:1"}. Neighbouring stages share a device when there are too few.
  std::vector<std::string> devices{};
  /// For `balance()`: take this cut in place of a measured one. One entry may be -1, for the rest.
  std::vector<int> balance{};
  /// Pieces of a batch. 0: 4 under the exact pipelined schedules. Under "online", a replica's part
  /// of a training batch is split from 64 samples on, into pieces of at least 16 and up to two for
  /// each stage; or four, in sequences, where each labelled token is a sample. Otherwise 1.
  int microbatches = 0;
  /// Pieces of the model per stage. 0: 2 under "interleaved", else 1.
  int chunks = 0;
  /// CPU compute threads in all, at least one a stage. 0: as many as the process may use.
  int threads = 0;
  /// Decides the layers' random draws, such as dropout masks.
  std::uint64_t seed = 0;
  /// The factor on the learning rate for a training batch, counted from 0. Called by `push`.
  std::function<double(std::int64_t step)> lr_schedule{};
  /// Called once per parameter, with its dotted name.
  std::function<ParameterOptions(const std::string& name, const at::Tensor& parameter)>
      parameter_options{};
  /// Clip the whole model's gradient to this 2-norm. 0: do not. Needs "online" or an exact
  /// schedule.
  double clip_norm = 0;
  /// Keep only each stage's input, and run its forward pass again before the backward one.
  bool recompute = false;
  /// Compute in bfloat16 where autocast does; weights stay as they are.
  bool autocast_bfloat16 = false;
  OnNonFinite on_nonfinite = OnNonFinite::stop;
  /// If false, pushes give no results to pop.
  bool keep_results = true;
  /// Pushed batches that may be unfinished at once. 0: enough to keep every stage busy.
  int max_in_flight = 0;
  OnlineRule online{};
  Link link = Link::automatic;
  /// For `balance()`, which records its choice in the plan.
  Layout layout = Layout::automatic;
  /// For `balance()`: take as many stages as are fastest, up to one a GPU or CPU thread.
  bool auto_stages = false;
  /// For `balance()`: the bytes that each stage's tensors may take. 0: its device's memory, shared
  /// equally among the stages there.
  std::int64_t memory_limit = 0;
  /// Record every action and transfer, for `Pipeline::trace()`.
  bool trace = false;
  /// GraphedPass GPU stages from CUDA graphs, which the first push captures. They outlive a drain,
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
  /// Keep to this process, although torchrun, mpirun or srun has started several.
  bool alone = false;
  /// Across processes: how long to wait for a rank that does not join, or has fallen silent. The
  /// value of the process's first call counts.
  std::chrono::milliseconds timeout = std::chrono::minutes(2);
  /// If false, the result of a batch that has a loss comes without outputs, which spares their
  /// copy to the host.
  bool keep_outputs = true;
  /// Summed over the micro-batches of each batch that has a loss, for `Result::metric`.
  Metric metric{};
  /// Under "online": a push without a target runs in training mode and keeps its activations, for
  /// `Pipeline::label`. When this many wait for a label, the oldest makes room for the next.
  int max_unlabelled = 0;
  /// For `balance()`: gets a few words whenever it goes on to another layer or cut. It is called
  /// from any thread, but only from one at a time.
  std::function<void(const std::string& progress)> on_planning{};
};

}  // namespace millrace
