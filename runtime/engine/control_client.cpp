#include "runtime/engine/control_client.h"

#include <algorithm>

#include "runtime/comm/serialize.h"
#include "runtime/model/placement.h"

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
        for_each_tensor(spec.layers_of(chunk),
                        [&](const NamedTensor& named) { names_[rank].insert(named.name); });
      }
    }
  }
  channel.offer_packets_to([this, &merger](int rank, Packet& packet) {
    const Json& kind = packet.text.at("kind");
    if (kind == "result") {
      merger.add(packet.text.at("job"), packet.text.at("replica"), std::move(packet.tensors));
    } else if (kind == "following") {
      const std::lock_guard lock(mutex_);
      following_.insert(rank);
    }
    return kind != "answer";
  });
}

ControlClient::~ControlClient() { channel_.end(); }

std::vector<Packet> ControlClient::ask(c10::function_ref<Packet(int rank)> packet_for) {
  for (int rank = 1; rank < std::ssize(names_); ++rank) {
    channel_.send(rank, packet_for(rank));
  }
  std::vector<Packet> answers;
  for (int rank = 1; rank < std::ssize(names_); ++rank) {
    answers.push_back(channel_.receive(rank).value());
  }
  return answers;
}

bool ControlClient::is_needed(const std::string& name) const {
  return std::ranges::any_of(names_, [&](const auto& names) { return names.contains(name); });
}

void ControlClient::take_net() {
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
  ask([&](int rank) {
    TensorMap own = changed;
    std::erase_if(own, [&](const auto& named) { return !names_[rank].contains(named.first); });
    Packet packet = packet_of_kind("take");
    packet.text["weights"] = enclose(own, packet);
    packet.text["trainable"] = trainable;
    packet.text["modes"] = modes;
    return packet;
  });
}

void ControlClient::start(const Job& job, const std::vector<DeviceBatch>& microbatches) {
  const Placement& placement = spec_.placement;
  Packet common = packet_of_kind("job");
  common.text["job"] = job_json(job);
  common.text["inputs"] = common.text["targets"] = Json::array();
  std::vector<Packet> packets(names_.size(), common);
  for (int replica = 0; replica < placement.replicas; ++replica) {
    const ReplicaProgram& replica_program = job.step_program->replica_programs[replica];
    Packet& first = packets[placement.ranks[placement.worker_of(replica, 0)]];
    Packet& last = packets[placement.ranks[placement.worker_of(replica, placement.stages() - 1)]];
    for (int i = replica_program.first; i < replica_program.first + replica_program.count; ++i) {
      first.text["inputs"].push_back({i, replica, enclose(microbatches[i].input, first)});
      last.text["targets"].push_back({i, replica, enclose(microbatches[i].target, last)});
    }
  }
  for (int rank = 1; rank < std::ssize(packets); ++rank) {
    channel_.send(rank, std::move(packets[rank]));
  }
}

void ControlClient::settle(bool give_net_back, const Stats& counters, Trace* trace) {
  const std::vector<Packet> answers = ask([&](int /*rank*/) {
    Packet packet = packet_of_kind(give_net_back ? "give back" : "settle");
    packet.text["counters"] = stats_json(counters);
    return packet;
  });
  const Placement& placement = spec_.placement;
  for (int rank = 1; rank < std::ssize(names_); ++rank) {
    const Json& answer = answers[rank - 1].text;
    if (trace != nullptr) {
      trace->merge(rank, answer.at("trace").get<std::string>());
    }
    const Stats stats = stats_from(answer.at("stats"));
    const std::lock_guard lock(mutex_);
    for (int stage = 0; stage < placement.stages(); ++stage) {
      if (placement.ranks[stage] == rank) {
        times_[stage] = stats.stages.at(stage);
      }
    }
  }
}

TensorMap ControlClient::gather(std::string_view kind) {
  TensorMap all;
  for (const Packet& answer : ask([&](int /*rank*/) { return packet_of_kind(kind); })) {
    all.merge(enclosed_tensors(answer.text.at("tensors"), answer));
  }
  return all;
}

TensorMap ControlClient::copy_weights() { return gather("weights"); }

void ControlClient::remember(const TensorMap& weights) {
  for (const auto& [name, tensor] : weights) {
    if (is_needed(name)) {
      known_[name] = tensor;
    }
  }
}

void ControlClient::export_optimizer(TensorMap& into) { into.merge(gather("export optimizer")); }

void ControlClient::import_optimizer(const TensorMap& saved) {
  ask([&](int rank) {
    TensorMap own;
    for (const std::string& name : names_[rank]) {
      for (auto each = saved.lower_bound(name + ".");
           each != saved.end() && each->first.starts_with(name + "."); ++each) {
        own.insert(*each);
      }
    }
    Packet packet = packet_of_kind("import optimizer");
    packet.text["tensors"] = enclose(own, packet);
    return packet;
  });
}

void ControlClient::conclude(std::string_view call, const Json& outcome,
                             const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  for (int rank = 1; rank < channel_.world().size(); ++rank) {
    if (!following_.contains(rank)) {
      Packet packet = packet_of_kind("conclusion");
      packet.text["call"] = call;
      packet.text["outcome"] = outcome;
      packet.text["failure"] = failure ? failure_json(failure) : Json();
      channel_.send(rank, std::move(packet));
    }
  }
}

void ControlClient::add_times(std::vector<StageStats>& stages) const {
  const std::lock_guard lock(mutex_);
  for (const auto& [stage, times] : times_) {
    stages[stage] = times;
  }
}

}  // namespace millrace
