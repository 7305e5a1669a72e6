#include "partition/measure/context.h"

#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <chrono>

#include "partition/measure/timed_run.h"
#include "runtime/comm/agreement.h"
#include "runtime/comm/connection.h"
#include "runtime/engine/control_server.h"

namespace millrace {
namespace {

/// Both ends send a small and a large message back and forth.
LinkProfile time_connection(Connection& connection, bool begins, Backend& backend,
                            at::Device device) {
  const std::unique_ptr<Stream> stream = backend.current_stream(device);
  const auto typical_seconds = [&](std::int64_t bytes) {
    constexpr int kTrips = 5;
    Message message;
    stream->run([&] {
      message.payload.tensors = {
          at::zeros({bytes}, at::TensorOptions(backend.memory_of(device)).dtype(at::kByte))};
    });
    message.payload.ready = stream->record();
    std::vector<double> seconds;
    for (int trip = 0; trip < kTrips; ++trip) {
      const auto start = std::chrono::steady_clock::now();
      for (const bool sends : {begins, !begins}) {
        connection.exchange(sends ? std::vector{message} : std::vector<Message>(), !sends);
      }
      connection.synchronize();
      seconds.push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / 2);
    }
    return median(seconds);
  };
  const std::int64_t bytes = device.is_cpu() ? 4 << 20 : 32 << 20;
  const double seconds = typical_seconds(bytes);
  const double latency = typical_seconds(1);
  return {.latency = latency,
          .bandwidth = static_cast<double>(bytes) / std::max(seconds - latency, seconds / 2)};
}

/// For all ranks at once.
LinkProfile time_link(World& world, Backend& backend, int peer, at::Device device) {
  const World::Topic topic = world.new_topic();
  if (!world.leads() && world.rank() != peer) {
    return {};
  }
  Connection connection(world, fmt::format("link {}", topic), {0, peer}, backend, device);
  world.listen(topic, {.on_failure = [&](const std::exception_ptr&) { connection.close(); }});
  const auto end = c10::make_scope_exit([&] {
    world.stop_listening(topic);
    connection.close();
  });
  try {
    LinkProfile link = time_connection(connection, world.leads(), backend, device);
    link.from = "rank 0";
    link.to = fmt::format("rank {}", peer);
    // A connection that closes may lose what it has sent last.
    world.leads() ? world.send(peer, {}) : static_cast<void>(world.receive(0));
    return link;
  } catch (...) {
    std::rethrow_exception(world.give_up(std::current_exception()));
  }
}

void follow_timed_run(const PlannerContext& context, const Plan& plan, const Options& options) {
  const ScratchState state(context.layers, at::kCPU, plan.channels_last);
  try {
    ControlServer(context.layers, plan, options, context.backend).follow_to_the_end();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): rank 0 has it too, and judges it.
  }
}

Plan advise(World& world, const PlannerContext& context, const Options& options) {
  while (true) {
    const Json order = world.receive(0).text;
    if (order.contains("failure")) {
      std::rethrow_exception(failure_from(order.at("failure")));
    }
    if (order.contains("link to")) {
      time_link(world, context.backend, order.at("link to"),
                at::Device(order.at("device").get<std::string>()));
      continue;
    }
    Plan plan = plan_from_json(order.at("plan").get<std::string>());
    if (!order.contains("options")) {
      return plan;
    }
    follow_timed_run(context, plan, with_options_of(order.at("options"), for_timed_run(options)));
  }
}

}  // namespace

Plan plan_across_ranks(const PlannerContext& context, const Options& options,
                       c10::function_ref<Plan()> decide) {
  World* const world = world_of(options);
  if (world == nullptr) {
    return decide();
  }
  require_agreement(*world, [&] {
    Json terms = options_json(options);
    terms["the call"] = "balance()";
    terms["the number of layers"] = context.layers.size();
    return terms;
  });
  if (!world->leads()) {
    return advise(*world, context, options);
  }
  try {
    Plan plan = decide();
    world->broadcast({{{"plan", to_json(plan)}}});
    return plan;
  } catch (...) {
    const std::exception_ptr failure =
        world->failure() ? world->failure() : std::current_exception();
    world->broadcast({{{"failure", failure_json(failure)}}});
    std::rethrow_exception(failure);
  }
}

void call_to_timed_run(const Plan& plan, const Options& options) {
  if (World* const world = world_of(options)) {
    world->broadcast({{{"plan", to_json(plan)}, {"options", options_json(options)}}});
  }
}

LinkProfile measure_link_between_ranks(Backend& backend, const Placement& placement) {
  World& world = *world_of({});
  world.broadcast(
      {{{"link to", placement.ranks.back()}, {"device", placement.devices.back().str()}}});
  return time_link(world, backend, placement.ranks.back(), placement.devices.front());
}

}  // namespace millrace
