#include "runtime/engine/control_client.h"

#include <algorithm>

namespace millrace {
namespace {

bool has_same_numbers(const at::Tensor& tensor, const at::Tensor& on_host) {
  return tensor.scalar_type() == on_host.scalar_type() &&
         tensor.variable_data().cpu().equal(on_host);
}

}  // namespace

ControlClient::ControlClient(const PipelineSpec& spec, ControlChannel& channel,
                             ResultMerger& merger)
    : spec_(spec), channel_(channel), names_(spec.placement.processes()) {
  const Placement& placement = spec.placement;
  for (int replica = 0; replica < placement.replicas; ++replica) {
    for (int chunk = 0; chunk < placement.chunks(); ++chunk) {
      if (const int rank = placement.ranks[placement.worker_of(replica, chunk)]; rank > 0) {
        for_each_tensor(spec.layers_of(chunk), [&](const NamedTensor& named) {
          if (!spec.is_deferred(named.tensor)) {
            names_[rank].insert(named.name);
          }
        });
      }
    }
  }
  channel.on<commands::ResultPart>([&merger](int /*rank*/, commands::ResultPart part) {
    merger.add(part.job, part.replica, std::move(part.tensors));
  });
  channel.on<commands::Following>([this](int rank, commands::Following /*message*/) {
    const std::lock_guard lock(mutex_);
    following_.insert(rank);
  });
}

bool ControlClient::is_needed(const std::string& name) const {
  return std::ranges::any_of(names_, [&](const auto& names) { return names.contains(name); });
}

void ControlClient::take_model() {
  TensorMap changed;
  const auto compare = [&](const NamedTensor& named, bool may_differ_anyway) {
    const auto& [name, tensor] = named;
    if (is_needed(name) && (may_differ_anyway || !known_.contains(name) ||
                            !has_same_numbers(tensor, known_.at(name)))) {
      known_[name] = changed[name] =
          placed(tensor, at::kCPU, /*channels_last=*/false, /*copy=*/true);
    }
  };
  std::vector<bool> trainable;
  for (const Layer& layer : spec_.layers) {
    for (const NamedTensor& parameter : layer.parameters) {
      compare(parameter, false);
      trainable.push_back(parameter.tensor.requires_grad());
    }
    for (const NamedTensor& buffer : layer.buffers) {
      compare(buffer, spec_.placement.replicas > 1);
    }
  }
  const std::vector<bool> modes = Modes(spec_.layers).flags();
  ask<commands::Done>([&](int rank) {
    TensorMap own = changed;
    std::erase_if(own, [&](const auto& named) { return !names_[rank].contains(named.first); });
    return commands::TakeModel{own, trainable, modes};
  });
}

void ControlClient::start(const Job& job, const std::vector<DeviceBatch>& microbatches) {
  const Placement& placement = spec_.placement;
  std::vector<commands::StartJob> by_rank(names_.size(), {.job = static_cast<const JobInfo&>(job)});
  for (int replica = 0; !job.is_loaded_locally && replica < placement.replicas; ++replica) {
    const ReplicaProgram& program = job.step_program->replica_programs[replica];
    const int first = placement.ranks[placement.worker_of(replica, 0)];
    const int last = placement.ranks[placement.worker_of(replica, placement.chunks() - 1)];
    for (int i = program.first; i < program.first + program.count; ++i) {
      by_rank[first].inputs[i] = microbatches[i].input;
      by_rank[last].targets[i] = microbatches[i].target;
    }
  }
  for (int rank = 1; rank < std::ssize(by_rank); ++rank) {
    channel_.send(rank, by_rank[rank]);
  }
}

void ControlClient::settle(bool gives_model_back, const Stats& counters, Trace* trace) {
  const std::vector<commands::Settled> answers = ask<commands::Settled>(
      [&](int /*rank*/) { return commands::Settle{gives_model_back, counters}; });
  for (int rank = 1; trace != nullptr && rank < std::ssize(names_); ++rank) {
    trace->merge(rank, answers[rank - 1].trace);
  }
  const std::lock_guard lock(mutex_);
  for (int stage = 0; stage < spec_.placement.stages(); ++stage) {
    if (const int rank = spec_.placement.ranks[stage]; rank > 0) {
      stage_stats_[stage] = answers[rank - 1].stats.stages.at(stage);
    }
  }
}

void ControlClient::remember(const TensorMap& weights) {
  for (const auto& [name, tensor] : weights) {
    if (is_needed(name)) {
      known_[name] = tensor;
    }
  }
}

TensorMap ControlClient::copy_weights(bool with_deferred) {
  TensorMap all;
  for (TensorMap& part :
       ask<TensorMap>([&](int) { return commands::CopyWeights{with_deferred}; })) {
    all.merge(part);
  }
  return all;
}

std::map<int, double> ControlClient::load_rows(
    const RowRequest& request, c10::function_ref<std::map<int, double>()> load_own) {
  for (int rank = 1; rank < std::ssize(names_); ++rank) {
    channel_.send(rank, commands::LoadRows{request});
  }
  commands::RowsLoaded all;
  try {
    all.weights = load_own();
  } catch (...) {
    all.failure = std::current_exception();
  }
  for (int rank = 1; rank < std::ssize(names_); ++rank) {
    auto [weights, failure] = channel_.receive<commands::RowsLoaded>(rank);
    all.weights.merge(weights);
    if (failure && !all.failure) {
      all.failure =
          serialization::with_prefix("in " + channel_.world().name_of(rank) + ": ", failure);
    }
  }
  if (all.failure) {
    std::rethrow_exception(all.failure);
  }
  return all.weights;
}

void ControlClient::send_return(const commands::Return& message) {
  const std::lock_guard lock(mutex_);
  for (int rank = 1; rank < channel_.world().size(); ++rank) {
    if (!following_.contains(rank)) {
      channel_.send(rank, message);
    }
  }
}

void ControlClient::add_stage_stats(std::vector<StageStats>& stages) const {
  const std::lock_guard lock(mutex_);
  for (const auto& [stage, stats] : stage_stats_) {
    stages[stage] = stats;
  }
}

}  // namespace millrace
