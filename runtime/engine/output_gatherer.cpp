#include "runtime/engine/output_gatherer.h"

#include <millrace/error.h>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "runtime/util/errors.h"

namespace millrace {
namespace {

/// Always a copy: the backward pass may still need the originals.
at::Tensor join(const Tensors& microbatches) {
  if (microbatches.size() <= 1) {
    return microbatches.empty() ? at::Tensor() : microbatches.front().clone();
  }
  return microbatches.front().dim() == 0 ? at::stack(microbatches) : at::cat(microbatches);
}

at::Tensor stacked(const Tensors& numbers) {
  if (numbers.size() <= 1) {
    return numbers.empty() ? at::Tensor() : numbers.front();
  }
  return at::stack(numbers);
}

}  // namespace

OutputGatherer::OutputGatherer(Backend& backend, at::Device device, int replica,
                               JobTracker& tracker, Router& router, Trace* trace,
                               OnResult on_result, CommThread::OnFailure on_failure)
    : backend_(backend),
      replica_(replica),
      tracker_(tracker),
      router_(router),
      on_result_(std::move(on_result)),
      on_failure_(std::move(on_failure)) {
  if (!device.is_cpu()) {
    download_.emplace(backend, device, at::kCPU, nullptr, trace);
    downloader_ = std::jthread([this] { await_downloads(); });
  }
}

OutputGatherer::~OutputGatherer() { downloading_.close(); }

void OutputGatherer::add(const JobPtr& job, int microbatch, const ForwardPass& pass,
                         Stream& stream) {
  if (job->wants_outputs) {
    const Value output = unpack(pass.output);
    outputs_.resize(std::max(outputs_.size(), output.tensors().size()));
    for (std::size_t i = 0; i < output.tensors().size(); ++i) {
      if (output.tensors()[i].defined()) {
        outputs_[i].push_back(output.tensors()[i].tensor_data());
      }
    }
  }
  if (pass.loss.defined()) {
    losses_.push_back(pass.loss.tensor_data());
  }
  if (pass.metric.defined()) {
    metrics_.push_back(pass.metric.tensor_data());
  }
  if (microbatch + 1 < job->step_program->replica_programs[replica_].count) {
    return;
  }

  Payload payload;
  for (const Tensors& microbatches : std::exchange(outputs_, {})) {
    payload.tensors.push_back(join(microbatches));
  }
  payload.tensors.push_back(stacked(std::exchange(losses_, {})));
  payload.tensors.push_back(stacked(std::exchange(metrics_, {})));
  if (download_) {
    payload.ready = stream.record();
    downloading_.push({job, download_->carry(payload)});
  } else {
    hand_on({job, std::move(payload)});
  }
}

void OutputGatherer::synchronize() {
  if (download_) {
    download_->synchronize();
  }
}

void OutputGatherer::await_downloads() {
  try {
    const std::unique_ptr<Stream> host = backend_.new_stream(at::kCPU, Backend::Purpose::transfer);
    host->run([&] {
      while (std::optional<Finished> finished = downloading_.pop()) {
        open(finished->payload, *host);
        router_.check();
        // Pinned memory is scarce, and the caller may keep results for long.
        for (at::Tensor& tensor : finished->payload.tensors) {
          tensor = tensor.defined() ? tensor.clone() : tensor;
        }
        hand_on(std::move(*finished));
      }
    });
  } catch (const Stopped&) {
    return;
  } catch (const NonFiniteLoss&) {
    on_failure_(std::current_exception());
  } catch (...) {
    on_failure_(
        std::make_exception_ptr(Error("a GPU failed: " + message_of(std::current_exception()))));
  }
}

void OutputGatherer::hand_on(Finished finished) {
  on_result_(*finished.job, replica_, std::move(finished.payload.tensors));
  tracker_.finish(*finished.job);
}

}  // namespace millrace
