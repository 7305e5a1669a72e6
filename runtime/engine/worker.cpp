#include "runtime/engine/worker.h"

#include <millrace/error.h>

#include <c10/util/thread_name.h>
#include <fmt/format.h>

#include <algorithm>

#include "runtime/device/threads.h"
#include "runtime/engine/reduction.h"
#include "runtime/kernels/huge_pages.h"
#include "runtime/kernels/own_kernels.h"
#include "runtime/model/run.h"
#include "runtime/util/errors.h"

namespace millrace {

std::string name_of_stage(int stage, int replica) {
  return replica == 0 ? fmt::format("stage {}", stage)
                      : fmt::format("stage {} of replica {}", stage, replica);
}

Worker::Worker(const PipelineSpec& spec, int number, Backend& backend, Router& router,
               JobTracker& tracker, OutputGatherer* gatherer, Trace* trace,
               CommThread::OnFailure on_failure)
    : spec_(spec),
      number_(number),
      replica_(number / spec.placement.stages()),
      stage_(number % spec.placement.stages()),
      router_(router),
      tracker_(tracker),
      trace_(trace),
      on_failure_(std::move(on_failure)),
      stream_(backend.new_stream(spec.placement.devices[number], Backend::Purpose::compute)),
      stopwatch_(*stream_, trace,
                 fmt::format("{} ({})", name_of_stage(stage_, replica_), stream_->device().str())) {
  for (const int index : spec.topology.chunks_of(stage_)) {
    chunks_.emplace_back(spec, ChunkId{replica_, index}, backend.memory_of(stream_->device()),
                         *stream_, gatherer);
  }
  thread_ = start_compute_thread(spec.placement.threads_on(stream_->device()), [this] { work(); });
}

Worker::~Worker() { stop(); }

void Worker::stop() {
  router_.inbox(number_).close();
  if (thread_.joinable()) {
    thread_.join();
  }
}

void Worker::work() {
  JobPtr job;
  const Action* action = nullptr;
  try {
    // Linux keeps 15 letters.
    c10::setThreadName(replica_ == 0 ? name_of_stage(stage_) : fmt::format("replica {}", replica_));
    node_numbers::track();
    const OwnKernels kernels(spec_.options.own_kernels && stream_->device().is_cpu());
    const HugePages huge_pages(spec_.options.own_kernels && stream_->device().is_cpu());
    std::optional<SpinLimiter> spin_limiter;
    if (spec_.placement.threads_on(stream_->device()) > 1) {
      spin_limiter.emplace();
    }
    stream_->run([&] {
      while (true) {
        job = router_.inbox(number_).take_job();
        for (const EventPtr& event : job->fence) {
          stream_->wait(event);
        }
        for (Chunk& each : chunks_) {
          each.begin(*job);
        }
        const Program& program = (*job->step_program->replica_programs[replica_].round)[stage_];
        for (std::size_t position = 0; position < program.size(); ++position) {
          action = &program[position];
          perform(program, position, job);
          if (spin_limiter) {
            spin_limiter->poll();
          }
        }
        action = nullptr;
        tracker_.finish(*job);
      }
    });
  } catch (const Stopped&) {
    return;
  } catch (...) {
    on_failure_(locate_failure(action));
  }
}

void Worker::perform(const Program& program, std::size_t position, const JobPtr& job) {
  const Action& action = program[position];
  if (action.op == Op::exchange) {
    // A worker does nothing to receive: the action that needs a message waits.
    for (const MessageId& id : action.out) {
      send(id, *job);
    }
    return;
  }

  TraceEntry entry = entry_for(action.op, name_of(action.op), action.work, *job);
  if (action.op == Op::reduce) {
    stopwatch_.time(
        entry, [&] { reduce_gradients(spec_.placement, number_, chunks_, router_, *stream_); });
    return;
  }
  Messages in;
  for (const MessageId& id : action.in) {
    in.push_back(router_.inbox(number_).take(id));
    open(in.back().payload, *stream_);
    entry.arrow = std::max(entry.arrow, in.back().arrow);
  }
  // The first chunk hears of every skip. One for a bad loss is counted with its result.
  if (action.op == Op::update && number_ == 0 && action.work.chunk == 0 &&
      chunk(0).skip() == Skip::bad_gradient) {
    tracker_.count_skipped_update();
  }
  Messages out;
  const auto run = [&] {
    out = chunk(action.work.chunk)
              .run(action, job, std::move(in), is_followed_by_its_backward(program, position));
  };
  job->kind == Job::Kind::capture ? run() : stopwatch_.time(entry, run);
  const EventPtr ready = out.empty() ? nullptr : stream_->record();
  for (std::size_t i = 0; i < out.size(); ++i) {
    const MessageId& id = action.out[i];
    out[i].payload.ready = ready;
    if (spec_.topology.crosses(id)) {
      outbox_.emplace(id, std::move(out[i]));
    } else {
      router_.inbox(number_).put(id, std::move(out[i]));
    }
  }
}

void Worker::send(const MessageId& id, const Job& job) {
  Message message = std::move(outbox_.extract(id).mapped());
  const int receiver = spec_.placement.worker_of(replica_, id.to);
  const auto hand_over = [&] { router_.send(number_, receiver, id, std::move(message)); };
  if (trace_ == nullptr || job.kind == Job::Kind::capture) {
    hand_over();
    return;
  }
  TraceEntry entry =
      entry_for(Op::exchange, name_of(id.kind), {id.from, id.batch, id.microbatch}, job);
  entry.bytes = message.payload.bytes();
  entry.arrow = message.arrow = trace_->new_arrow();
  stopwatch_.time(entry, hand_over);
}

TraceEntry Worker::entry_for(Op op, const char* name, const Work& work, const Job& job) const {
  return {.op = op,
          .name = name,
          .work = {work.chunk, job.first_batch + work.batch,
                   job.step_program->replica_programs[replica_].first + work.microbatch},
          .replica = replica_};
}

std::exception_ptr Worker::locate_failure(const Action* action) const {
  std::string layer;
  try {
    throw;
  } catch (const NonFiniteLoss&) {
    return std::current_exception();
  } catch (const LayerFailure& failure) {
    layer = failure.layer;
  } catch (...) {
    layer.clear();
  }
  const std::string message =
      fmt::format("{}{} failed{}: {}", name_of_stage(stage_, replica_),
                  layer.empty() ? "" : fmt::format(", layer '{}',", layer),
                  action == nullptr ? "" : fmt::format(" in {}", name_of(action->op)),
                  message_of(std::current_exception()));
  const std::exception_ptr cause = root_cause(std::current_exception());
  return is_out_of_memory(cause)
             ? std::make_exception_ptr(OutOfMemory(message, stage_, layer, cause))
             : std::make_exception_ptr(StageError(message, stage_, layer, cause));
}

}  // namespace millrace
