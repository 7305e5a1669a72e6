#include "runtime/engine/control_server.h"

#include <fmt/format.h>

#include "runtime/comm/serialize.h"

namespace millrace {

ControlServer::ControlServer(std::vector<Layer> layers, const Plan& plan, const Options& options,
                             Backend& backend)
    : channel_(ControlChannel::open(options)),
      spec_(agreed_spec(channel_.get(), std::move(layers), plan, options, backend)),
      tracker_(spec_.placement.max_in_flight),
      worker_group_(spec_, backend, tracker_, channel_.get(),
                    [this](const Job& job, int replica, Tensors part) {
                      channel_->send(
                          0, {{{"kind", "result"}, {"job", job.serial}, {"replica", replica}},
                              std::move(part)});
                    }) {
  follow_until("Pipeline");
}

ControlServer::~ControlServer() {
  // Rank 0 may yet pop results that need this process.
  try {
    if (const std::optional<Json> conclusion = obey_until_conclusion()) {
      fail("~Pipeline", conclusion->at("call"));
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): rank 0 throws it.
  }
}

Json ControlServer::follow_until(std::string_view call) {
  const std::lock_guard turn(turn_);
  const std::optional<Json> conclusion = obey_until_conclusion();
  if (!conclusion || conclusion->at("call") != call) {
    fail(std::string(call), conclusion ? conclusion->at("call") : "~Pipeline");
  }
  if (const Json& failure = conclusion->at("failure"); !failure.is_null()) {
    std::rethrow_exception(failure_from(failure));
  }
  return conclusion->at("outcome");
}

void ControlServer::follow_to_the_end() {
  const std::lock_guard turn(turn_);
  channel_->send(0, packet_of_kind("following"));
  while (obey_until_conclusion()) {
  }
}

void ControlServer::fail(const std::string& own_call, const std::string& leaders_call) {
  const World& world = channel_->world();
  const auto failure = std::make_exception_ptr(Error(fmt::format(
      "{} is in {}(), but rank 0 in {}(); all ranks make the same calls, or the others follow()",
      world.name_of(world.rank()), own_call, leaders_call)));
  worker_group_.fail(failure);
  std::rethrow_exception(failure);
}

std::optional<Json> ControlServer::obey_until_conclusion() {
  while (std::optional<Packet> order = channel_->receive(0)) {
    if (order->text.at("kind") == "conclusion") {
      return std::move(order->text);
    }
    try {
      // What rank 0 has abandoned need not start.
      if (!channel_->has_ended()) {
        obey(*order);
      }
    } catch (...) {
      worker_group_.fail(std::current_exception());
    }
  }
  return std::nullopt;
}

void ControlServer::obey(const Packet& order) {
  const std::string kind = order.text.at("kind");
  if (kind == "job") {
    start(order);
    return;
  }
  Packet answer = packet_of_kind("answer");
  if (kind == "take") {
    take_net(order);
  } else if (kind == "settle" || kind == "give back") {
    answer = settle(order);
  } else if (kind == "weights") {
    answer.text["tensors"] = enclose(worker_group_.copy_weights(/*of_all_layers=*/false), answer);
  } else if (kind == "export optimizer") {
    TensorMap state;
    worker_group_.export_optimizer(state);
    answer.text["tensors"] = enclose(state, answer);
  } else {
    worker_group_.import_optimizer(enclosed_tensors(order.text.at("tensors"), order));
  }
  channel_->send(0, std::move(answer));
}

void ControlServer::take_net(const Packet& order) {
  worker_group_.overwrite_weights(enclosed_tensors(order.text.at("weights"), order));
  std::size_t next = 0;
  for (const Layer& layer : spec_.layers) {
    for (const auto& [name, parameter] : layer.parameters) {
      parameter.set_requires_grad(order.text.at("trainable").at(next++));
    }
  }
  Modes(spec_.layers).impose(order.text.at("modes"));
  worker_group_.take_net();
}

void ControlServer::start(const Packet& order) {
  const std::shared_ptr<Job> job = job_from(order.text.at("job"));
  job->step_program = worker_group_.step_program_for(job->call);
  const auto to_device = [&](const Json& entry, int chunk, bool channels_last) {
    const Message message = enclosed_message(entry.at(2), order);
    const bool stays_on_host = spec_.placement.devices.front().is_cpu();
    return stays_on_host ? message
                         : worker_group_.to_device(unpack(message.packed()), entry.at(1), chunk,
                                                   channels_last);
  };
  std::vector<DeviceBatch> microbatches(job->shares.size());
  for (const Json& entry : order.text.at("inputs")) {
    microbatches.at(entry.at(0)).input = to_device(entry, 0, spec_.plan.channels_last);
  }
  for (const Json& entry : order.text.at("targets")) {
    microbatches.at(entry.at(0)).target = to_device(entry, spec_.placement.chunks() - 1, false);
  }
  worker_group_.start(job, std::move(microbatches));
}

Packet ControlServer::settle(const Packet& order) {
  worker_group_.settle();
  if (order.text.at("kind") == "give back") {
    worker_group_.give_net_back();
  }
  tracker_.restore(stats_from(order.text.at("counters")));
  Packet answer = packet_of_kind("answer");
  answer.text["stats"] = stats_json(stats());
  if (Trace* const trace = worker_group_.trace()) {
    answer.text["trace"] = trace->take_news();
  }
  return answer;
}

void ControlServer::throw_if_failed() const {
  // The end of rank 0's pipeline stops the worker group as a failure would.
  try {
    tracker_.throw_if_failed();
  } catch (...) {
    if (!channel_->has_ended()) {
      throw;
    }
  }
}

Stats ControlServer::stats() {
  Stats stats = tracker_.stats();
  stats.stages.resize(spec_.placement.stages());
  worker_group_.add_times(stats.stages);
  return stats;
}

const Trace& ControlServer::trace() { return require_trace(worker_group_.trace()); }

}  // namespace millrace
