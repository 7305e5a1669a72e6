#include "runtime/engine/control_server.h"

#include <fmt/format.h>

#include "runtime/engine/state_transfer.h"

namespace millrace {
namespace {

constexpr const char* kDestructor = "~Pipeline";

}  // namespace

ControlServer::ControlServer(std::vector<Layer> layers, const Plan& plan, const Options& options,
                             const Cluster& cluster)
    : channel_(*cluster.world),
      spec_(PipelineSpec::agreed(std::move(layers), plan, options, cluster, &channel_)),
      tracker_(spec_.max_in_flight),
      workers_(spec_, cluster.backend, tracker_, &channel_,
               [this](const Job& job, int replica, Tensors part) {
                 channel_.send(0, commands::ResultPart{job.serial, replica, std::move(part)});
               }) {
  serve("Pipeline");
}

ControlServer::~ControlServer() {
  // Rank 0 may yet pop results that need this process.
  try {
    serve(kDestructor);
  } catch (...) {  // NOLINT(bugprone-empty-catch): rank 0 throws it.
  }
}

commands::ReturnValue ControlServer::serve(const std::string& method) {
  const std::lock_guard turn(turn_);
  commands::Return returned = serve_until_return();
  require_same_method(method, returned.method);
  if (returned.failure) {
    std::rethrow_exception(returned.failure);
  }
  return std::move(returned.value);
}

void ControlServer::serve_to_the_end() {
  const std::lock_guard turn(turn_);
  channel_.send(0, commands::Following());
  while (serve_until_return().method != kDestructor) {
  }
}

void ControlServer::require_same_method(const std::string& own, const std::string& leaders) {
  if (own != leaders) {
    const World& world = channel_.world();
    const auto failure = std::make_exception_ptr(Error(fmt::format(
        "{} is in {}(), but rank 0 in {}(); all ranks make the same calls, or the others follow()",
        world.name_of(world.rank()), own, leaders)));
    workers_.fail(failure);
    std::rethrow_exception(failure);
  }
}

commands::Return ControlServer::serve_until_return() {
  std::optional<commands::Return> returned;
  const Overloaded handle{
      [&](const commands::Return& message) { returned = message; },
      [&](ControlChannel::Closed /*message*/) { returned = {.method = kDestructor}; },
      [&](const auto& command) {
        try {
          // What rank 0 has abandoned need not start.
          if (!channel_.is_closed()) {
            run(command);
          }
        } catch (...) {
          workers_.fail(std::current_exception());
        }
      }};
  while (!returned) {
    channel_.throw_if_failed();
    std::visit(handle,
               channel_.receive_any<commands::StartJob, commands::Return, commands::TakeModel,
                                    commands::Settle, commands::CopyWeights, commands::LoadRows,
                                    commands::StateRequest, ControlChannel::Closed>(0));
  }
  return std::move(*returned);
}

void ControlServer::run(const commands::TakeModel& command) {
  workers_.put(StatePart::weights, command.weights);
  std::size_t next = 0;
  for (const Layer& layer : spec_.layers) {
    for (const auto& [name, parameter] : layer.parameters) {
      parameter.set_requires_grad(command.trainable.at(next++));
    }
  }
  Modes(spec_.layers).impose(command.modes);
  workers_.take_model();
  channel_.send(0, commands::Done());
}

void ControlServer::run(const commands::StartJob& command) {
  const auto job = std::make_shared<Job>(command.job);
  job->step_program = workers_.step_program_for(job->call);

  if (job->is_loaded_locally) {
    workers_.start(job, loaded_.for_job(*job));
    return;
  }
  // This process has one device, so any of its workers will do for the upload.
  const Placement& placement = spec_.placement;
  const int worker = placement.workers_here().front();
  const auto upload = [&](const Message& message, bool channels_last) {
    return placement.devices[worker].is_cpu()
               ? message
               : workers_.to_device(unpack(message.packed()), worker, channels_last);
  };
  std::vector<DeviceBatch> microbatches(job->shares.size());
  for (const auto& [number, input] : command.inputs) {
    microbatches.at(number).input = upload(input, spec_.plan.channels_last);
  }
  for (const auto& [number, target] : command.targets) {
    microbatches.at(number).target = upload(target, /*channels_last=*/false);
  }
  workers_.start(job, std::move(microbatches));
}

void ControlServer::run(const commands::Settle& command) {
  workers_.settle();
  if (command.gives_model_back) {
    workers_.give_model_back();
  }
  tracker_.restore(command.counters);
  Trace* const trace = workers_.trace();
  channel_.send(0, commands::Settled{stats(), trace != nullptr ? trace->take_news() : ""});
}

void ControlServer::run(const commands::CopyWeights& command) {
  channel_.send(0, workers_.copy_weights(/*of_all_layers=*/false, command.with_deferred));
}

void ControlServer::run(const commands::LoadRows& command) {
  try {
    loaded_ = workers_.load_rows(command.request);
    channel_.send(0, commands::RowsLoaded{loaded_.weights});
  } catch (...) {
    channel_.send(0, commands::RowsLoaded{.failure = std::current_exception()});
  }
}

void ControlServer::run(const commands::StateRequest& command) {
  channel_.send(0, answer(command, spec_, workers_));
}

void ControlServer::throw_if_failed() const {
  // The end of rank 0's pipeline stops the workers as a failure would.
  try {
    tracker_.throw_if_failed();
  } catch (...) {
    if (!channel_.is_closed()) {
      throw;
    }
  }
}

Stats ControlServer::stats() {
  Stats stats = tracker_.stats();
  stats.stages.resize(spec_.placement.stages());
  workers_.add_stage_stats(stats.stages);
  return stats;
}

}  // namespace millrace
