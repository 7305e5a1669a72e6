#include "partition/measure/context.h"

#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <chrono>

#include "partition/measure/timed_run.h"
#include "runtime/comm/agreement.h"
#include "runtime/comm/connection.h"
#include "runtime/engine/control_server.h"
#include "runtime/util/numbers.h"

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

// Rank 0's commands. Its last one is the Plan.

struct TimeLink {
  int peer = 0;
  /// The peer's device.
  std::string device{};
  /// Names the connection, and so differs each time.
  std::int64_t serial = 0;

  friend auto fields_of(TimeLink& self) { return std::tie(self.peer, self.device, self.serial); }
};

struct LinkTimed {};

struct JoinTimedRun {
  Plan plan{};
  PlainOptions options{};

  friend auto fields_of(JoinTimedRun& self) { return std::tie(self.plan, self.options); }
};

/// Rank 0 and the peer call it.
LinkProfile time_link(const PlannerContext& context, const TimeLink& command, at::Device device) {
  ControlChannel& channel = *context.channel;
  World& world = channel.world();
  Connection connection(world, fmt::format("{}/link {}", channel.name(), command.serial),
                        {0, command.peer}, context.backend, device);
  channel.on_failure([&](const std::exception_ptr& /*failure*/) { connection.close(); });
  const auto end = c10::make_scope_exit([&] {
    channel.on_failure({});
    connection.close();
  });
  try {
    LinkProfile link = time_connection(connection, world.leads(), context.backend, device);
    link.from = "rank 0";
    link.to = fmt::format("rank {}", command.peer);
    // A connection that closes may lose what it has sent last.
    if (world.leads()) {
      channel.send(command.peer, LinkTimed());
    } else {
      channel.receive<LinkTimed>(0);
    }
    return link;
  } catch (...) {
    std::rethrow_exception(world.give_up(std::current_exception()));
  }
}

void join_timed_run(const PlannerContext& context, const Plan& plan, const Options& options) {
  const ScratchState state(context.layers, at::kCPU, plan.channels_last);
  try {
    ControlServer(context.layers, plan, options, context.cluster()).serve_to_the_end();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): rank 0 has it too, and judges it.
  }
}

Plan serve_planner(const PlannerContext& context, const Options& options) {
  while (true) {
    const auto command = context.channel->receive_any<TimeLink, JoinTimedRun, Plan>(0);
    if (const auto* link = std::get_if<TimeLink>(&command)) {
      time_link(context, *link, at::Device(link->device));
    } else if (const auto* run = std::get_if<JoinTimedRun>(&command)) {
      join_timed_run(context, run->plan, run->options.applied_to(for_timed_run(options)));
    } else {
      return std::get<Plan>(command);
    }
  }
}

}  // namespace

Plan plan_on_all_ranks(const Model& model, const Batch& sample, const Options& options,
                       c10::function_ref<Plan(const PlannerContext&)> decide) {
  PlannerContext context{model.layers(), sample, system_backend()};
  World* const world = world_of(options);
  if (world == nullptr) {
    return decide(context);
  }
  ControlChannel channel(*world);
  context.channel = &channel;
  require_agreement(channel, [&] {
    Json terms = PlainOptions::of(options).fields;
    terms["the call"] = "balance()";
    terms["the number of layers"] = context.layers.size();
    return terms;
  });
  if (!world->leads()) {
    return serve_planner(context, options);
  }
  try {
    return channel.share(decide(context));
  } catch (...) {
    const std::exception_ptr failure =
        world->failure() ? world->failure() : std::current_exception();
    channel.fail(failure);
    std::rethrow_exception(failure);
  }
}

void announce_timed_run(const PlannerContext& context, const Plan& plan, const Options& options) {
  if (context.channel != nullptr) {
    context.channel->broadcast(JoinTimedRun{plan, PlainOptions::of(options)});
  }
}

LinkProfile measure_link_between_ranks(const PlannerContext& context, const Placement& placement) {
  static std::atomic<std::int64_t> serial = 0;
  const TimeLink command{placement.ranks.back(), placement.devices.back().str(), ++serial};
  context.channel->send(command.peer, command);
  return time_link(context, command, placement.devices.front());
}

}  // namespace millrace
