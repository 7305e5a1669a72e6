// Between a pipeline's state and a Snapshot of it.

#include <millrace/error.h>

#include <c10/core/InferenceMode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/engine/engine.h"
#include "runtime/remote/followers.h"

namespace millrace {
namespace {

void require_finite(const TensorMap& tensors, const std::set<std::string>& may_be_infinite) {
  for (const auto& [name, tensor] : tensors) {
    if (may_be_infinite.contains(name) ? tensor.isnan().any().item<bool>()
                                       : !all_finite({&tensor, 1})) {
      throw NonFiniteState(fmt::format("'{}' is not finite, so nothing was saved", name));
    }
  }
}

std::string kind_of(const at::Tensor& tensor) {
  return fmt::format("{} [{}]", c10::toString(tensor.scalar_type()),
                     fmt::join(tensor.sizes(), ", "));
}

void require_same_tensors(std::span<const Layer> layers, TensorMap saved) {
  const auto require = [&](const NamedTensor& own, bool may_grow) {
    const auto found = saved.extract(own.name);
    if (!found) {
      throw InvalidArgument(fmt::format("it lacks the model's '{}'", own.name));
    }
    const at::Tensor& theirs = found.mapped();
    if (theirs.scalar_type() != own.tensor.scalar_type() ||
        (!may_grow && theirs.sizes() != own.tensor.sizes())) {
      throw InvalidArgument(fmt::format("its '{}' is {}, but the model's is {}", own.name,
                                        kind_of(theirs), kind_of(own.tensor)));
    }
  };
  for (const Layer& layer : layers) {
    for (const NamedTensor& parameter : layer.parameters) {
      require(parameter, /*may_grow=*/false);
    }
    for (const NamedTensor& buffer : layer.buffers) {
      require(buffer, /*may_grow=*/true);
    }
  }
  if (!saved.empty()) {
    throw InvalidArgument(fmt::format("the model lacks its '{}'", saved.begin()->first));
  }
}

}  // namespace

void Engine::save(const std::filesystem::path& folder, const std::string& notes,
                  const std::map<std::string, std::string>& metadata) {
  const std::lock_guard turn(turn_);
  finish_stream();
  const Topology& topology = blueprint_.topology;
  OnlineRule online = blueprint_.options.online;
  online.delay_per_stage =
      online_delay_per_stage(topology, (microbatches_ + topology.replicas - 1) / topology.replicas);
  Snapshot snapshot{
      .about = {.plan = plan(), .online = online, .notes = notes, .microbatches = microbatches_},
      .counters = ledger_.stats(),
      .seed = seed_,
      .lr = lr_,
      .optimizer = name_of(blueprint_.options.optimizer),
      .weights = crew_.copy_weights(/*of_all_layers=*/true)};
  crew_.export_optimizer(snapshot.optimizer_state);
  if (followers_) {
    followers_->export_optimizer(snapshot.optimizer_state);
  }
  require_finite(snapshot.weights, infinite_at_first_);
  require_finite(snapshot.optimizer_state, {});
  write_snapshot(folder, snapshot, metadata);
}

Checkpoint Engine::load(const std::filesystem::path& folder) {
  const std::lock_guard turn(turn_);
  ledger_.throw_if_failed();
  const c10::InferenceMode trainable_tensors(false);
  const Snapshot snapshot = read_snapshot(folder);
  try {
    require_fits(snapshot);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(
        fmt::format("the checkpoint in {} does not fit: {}", folder.string(), error.what()));
  }

  finish_stream();
  crew_.overwrite_weights(snapshot.weights);
  take_net();
  if (blueprint_.options.loss) {
    crew_.import_optimizer(snapshot.optimizer_state);
  }
  if (blueprint_.options.loss && followers_) {
    followers_->import_optimizer(snapshot.optimizer_state);
  }
  ledger_.restore(snapshot.counters);
  give_net_back();
  crew_.await_callers_streams();  // As after a drain, the weights may then be used on any stream.
  seed_ = snapshot.seed;
  lr_ = snapshot.lr;
  microbatches_ = snapshot.about.microbatches;
  return snapshot.about;
}

void Engine::require_fits(const Snapshot& snapshot) const {
  require_same_tensors(blueprint_.layers, snapshot.weights);
  const Options& options = blueprint_.options;
  if (options.loss && snapshot.optimizer != name_of(options.optimizer)) {
    throw InvalidArgument(fmt::format("its optimizer is {}, but the pipeline's is {}",
                                      snapshot.optimizer, name_of(options.optimizer)));
  }
  const Updater any(options, {});
  for (const Layer& layer : options.loss ? blueprint_.layers : std::vector<Layer>()) {
    any.check_state(snapshot.optimizer_state, layer.parameters);
  }
}

}  // namespace millrace
