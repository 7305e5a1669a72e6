#include "runtime/engine/result_merger.h"

#include <millrace/error.h>

#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/cat.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace millrace {
namespace {

at::Tensor join_replicas(const Tensors& parts) {
  if (parts.size() <= 1) {
    return parts.empty() ? at::Tensor() : parts.front();
  }
  return at::cat(at::atleast_1d(parts));
}

/// Weighted here, on the host, which spares each micro-batch three operations. `losses` has one for
/// each share that is not 0.
double mean_loss(const at::Tensor& losses, const std::vector<double>& shares) {
  if (losses.dim() == 0) {
    return losses.item<double>();
  }
  const at::Tensor exact = losses.to(at::kCPU, at::kDouble);
  const double* next = exact.const_data_ptr<double>();
  double mean = 0;
  for (const double share : shares) {
    mean += share == 0 ? 0 : share * *next++;
  }
  return mean;
}

}  // namespace

void ResultMerger::expect(const JobPtr& job) {
  const auto busy =
      std::ranges::count_if(job->step_program->replica_programs,
                            [](const ReplicaProgram& each) { return each.count > 0; });
  const std::lock_guard lock(mutex_);
  pending_.push_back({job, std::vector<Tensors>(busy)});
}

void ResultMerger::add(std::int64_t serial, int replica, Tensors part) {
  const std::lock_guard lock(mutex_);
  const auto found =
      std::ranges::find(pending_, serial, [](const Pending& each) { return each.job->serial; });
  found->parts.at(replica) = std::move(part);
  for (; !pending_.empty() && std::ranges::none_of(pending_.front().parts, &Tensors::empty);
       pending_.pop_front()) {
    publish(pending_.front());
  }
}

void ResultMerger::publish(const Pending& pending) {
  const Job& job = *pending.job;
  std::vector<Tensors> outputs;
  Tensors losses;
  Tensors metrics;
  const auto add = [](Tensors& parts, const at::Tensor& tensor) {
    if (tensor.defined()) {
      parts.push_back(tensor);
    }
  };
  for (const Tensors& part : pending.parts) {
    const std::size_t count = part.size() - 2;
    outputs.resize(std::max(outputs.size(), count));
    for (std::size_t i = 0; i < count; ++i) {
      add(outputs[i], part[i]);
    }
    add(losses, part[count]);
    add(metrics, part[count + 1]);
  }

  Result result{.index = job.index};
  std::ranges::transform(outputs, std::back_inserter(result.outputs), join_replicas);
  if (!result.outputs.empty()) {
    result.output = result.outputs.front();
  }
  if (!losses.empty()) {
    result.loss = mean_loss(join_replicas(losses), job.shares);
  }
  if (!metrics.empty()) {
    const at::Tensor all = join_replicas(metrics);
    result.metric = (all.dim() == 0 ? all : all.sum(at::kDouble)).item<double>();
  }
  if (job.updates()) {
    const bool finite = std::isfinite(result.loss);
    if (!finite && on_nonfinite_ == OnNonFinite::stop) {
      throw NonFiniteLoss(
          fmt::format("the loss is {} at step {}; lower the learning rate, or check that batch",
                      std::isnan(result.loss) ? "NaN" : "infinite", job.step + 1),
          job.step + 1);
    }
    result.outcome = finite ? Result::Outcome::trained : Result::Outcome::skipped;
  }
  tracker_.publish(job, std::move(result));
}

}  // namespace millrace
