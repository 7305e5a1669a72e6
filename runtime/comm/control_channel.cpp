#include "runtime/comm/control_channel.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/comm/agreement.h"

namespace millrace {
namespace {

Json terms_of(const PipelineSpec& spec) {
  Json terms = options_json(spec.options);
  const Plan& plan = spec.plan;
  terms["the plan's balance"] = plan.balance;
  terms["the plan's chunks"] = plan.chunks;
  terms["the plan's replicas"] = plan.replicas;
  terms["the plan's channels_last"] = plan.channels_last;
  terms["the first stage's device"] = plan.devices.front();
  terms["the number of layers"] = plan.layers.size();
  auto& tensors = terms.get_ref<Json::object_t&>();
  // A buffer may change its shape.
  for (const Layer& layer : spec.layers) {
    for (const auto& [name, tensor] : layer.parameters) {
      tensors.push_back(
          {fmt::format("'{}'", name), fmt::format("{} [{}]", c10::toString(tensor.scalar_type()),
                                                  fmt::join(tensor.sizes(), ", "))});
    }
    for (const auto& [name, tensor] : layer.buffers) {
      tensors.push_back({fmt::format("'{}'", name), c10::toString(tensor.scalar_type())});
    }
  }
  terms["the number of ties between stages"] = spec.tied_weights.size();
  return terms;
}

}  // namespace

std::unique_ptr<ControlChannel> ControlChannel::open(const Options& options) {
  World* const world = world_of(options);
  return world == nullptr ? nullptr : std::make_unique<ControlChannel>(*world);
}

ControlChannel::ControlChannel(World& world) : world_(world), topic_(world.new_topic()) {
  world.listen(topic_, {[this](int rank, Packet packet) { take(rank, std::move(packet)); },
                        [this](const std::exception_ptr& failure) { fail(failure); }});
}

ControlChannel::~ControlChannel() {
  end();
  world_.stop_listening(topic_);
}

void ControlChannel::pass_failures_to(OnFailure on_failure) {
  const std::lock_guard hooks(hooks_mutex_);
  on_failure_ = std::move(on_failure);
  std::unique_lock lock(mutex_);
  if (const std::exception_ptr earlier = failure_) {
    lock.unlock();
    on_failure_(earlier);
  }
}

void ControlChannel::offer_packets_to(OnPacket on_packet) {
  const std::lock_guard hooks(hooks_mutex_);
  on_packet_ = std::move(on_packet);
}

std::optional<Packet> ControlChannel::receive(int rank) {
  std::unique_lock lock(mutex_);
  std::deque<Packet>& mail = mail_[rank];
  changed_.wait(lock, [&] { return failure_ || has_ended_ || !mail.empty(); });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  if (mail.empty()) {
    return std::nullopt;
  }
  Packet packet = std::move(mail.front());
  mail.pop_front();
  return packet;
}

void ControlChannel::report(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (failure_ || has_ended_) {
    return;
  }
  failure_ = failure;
  changed_.notify_all();
  const Packet packet{{{"kind", "failure"}, {"failure", failure_json(failure)}}};
  world_.leads() ? world_.broadcast(packet, topic_) : send(0, packet);
}

bool ControlChannel::has_ended() const {
  const std::lock_guard lock(mutex_);
  return has_ended_;
}

void ControlChannel::end() {
  {
    const std::lock_guard hooks(hooks_mutex_);
    on_failure_ = {};
    on_packet_ = {};
  }
  if (!world_.leads()) {
    report(std::make_exception_ptr(
        Error(world_.name_of(world_.rank()) + " has left the pipeline before rank 0")));
  }
  const std::lock_guard lock(mutex_);
  if (!std::exchange(has_ended_, true) && world_.leads()) {
    world_.broadcast({{{"kind", "end"}}}, topic_);
  }
}

void ControlChannel::take(int rank, Packet packet) try {
  const std::string kind = packet.text.at("kind");
  if (kind == "failure") {
    fail(failure_from(packet.text.at("failure")));
    return;
  }
  if (kind == "end") {
    {
      const std::lock_guard lock(mutex_);
      has_ended_ = true;
      changed_.notify_all();
    }
    // It stops the workers, and is no failure here.
    fail(std::make_exception_ptr(Error("rank 0 has destroyed its pipeline")));
    return;
  }
  if (const std::lock_guard hooks(hooks_mutex_); on_packet_ && on_packet_(rank, packet)) {
    return;
  }
  const std::lock_guard lock(mutex_);
  mail_[rank].push_back(std::move(packet));
  changed_.notify_all();
} catch (...) {
  fail(std::current_exception());
}

void ControlChannel::fail(const std::exception_ptr& failure) {
  report(failure);
  const std::lock_guard hooks(hooks_mutex_);
  if (on_failure_) {
    on_failure_(failure);
  }
}

PipelineSpec agreed_spec(ControlChannel* channel, std::vector<Layer> layers, const Plan& plan,
                         const Options& options, const Backend& backend) {
  if (channel == nullptr) {
    return {std::move(layers), plan, options, backend};
  }
  std::optional<PipelineSpec> spec;
  require_agreement(channel->world(), [&] {
    return terms_of(spec.emplace(std::move(layers), plan, options, backend));
  });
  return std::move(*spec);
}

}  // namespace millrace
