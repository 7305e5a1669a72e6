#include "runtime/schedule/history.h"

#include <algorithm>

namespace millrace {

void History::add(const Topology& topology, const Call& call, int microbatches) {
  const int longest_delay = std::max(topology.delay_per_stage, 2) * topology.stages;
  if (std::ssize(recent_) > longest_delay) {
    recent_.erase(recent_.begin(), recent_.end() - longest_delay);
  }

  const int ticks = (call.microbatches + topology.replicas - 1) / topology.replicas;
  first_microbatches_ = end_tick_ == 0 ? ticks : first_microbatches_;
  microbatches_ = microbatches;
  first_tick_ = end_tick_;
  end_tick_ += ticks;
  expired_.reset();

  if (call.kind == Call::Kind::label) {
    std::erase(unlabelled_, call.labelled);
    recent_.push_back({.batch = call.labelled, .has_target = true, .ends_batch = true});
    return;
  }
  const std::int64_t batch = batches_++;
  if (call.kind == Call::Kind::unlabelled) {
    if (std::ssize(unlabelled_) == topology.max_unlabelled) {
      expired_ = unlabelled_.front();
      unlabelled_.erase(unlabelled_.begin());
    }
    unlabelled_.push_back(batch);
    recent_.push_back({.batch = batch, .has_input = true});
    return;
  }
  for (int microbatch = 0; microbatch < ticks; ++microbatch) {
    const bool is_here = microbatch < microbatches;
    recent_.push_back({batch, microbatch, is_here, is_here, microbatch + 1 == ticks});
  }
}

Tick History::at(std::int64_t tick) const {
  return tick < 0 || tick >= end_tick_ ? Tick() : recent_.at(recent_.size() - (end_tick_ - tick));
}

}  // namespace millrace
