#include "partition/solve/chunk_cost.h"

#include <algorithm>

namespace millrace {
namespace {

double real(std::int64_t bytes) { return static_cast<double>(bytes); }

}  // namespace

ChunkCost::ChunkCost(const Profile& profile, const Candidate& candidate,
                     const std::vector<PeakCounts>& peaks, int chunk, int first)
    : profile_(profile),
      candidate_(candidate),
      device_(profile.devices[candidate.device_of(chunk).kind]),
      held_(peaks[chunk]),
      held_before_(peaks[std::max(chunk - 1, 0)]),
      held_after_(peaks[std::min(chunk + 1, candidate.topology.chunks() - 1)]),
      chunk_(chunk),
      first_(first),
      end_(first),
      microbatches_(candidate.microbatches_each()),
      size_scale_(real(candidate.batch_size) / candidate.microbatches / profile.rows),
      time_scale_(device_.fixed_share + (1 - device_.fixed_share) * size_scale_) {
  const Topology& topology = candidate.topology;
  const int delay =
      candidate.schedule->updates_of_delay(topology, topology.stage_of(chunk), microbatches_);
  weight_stash_ = profile.trains && delay > 0 ? delay + 1 : 0;
  if (const int lead = candidate.schedule->delay(topology, topology.stage_of(chunk), microbatches_);
      candidate.takes_trial_steps && weight_stash_ > 0) {
    // One whenever the micro-batches that have run backward have doubled.
    const int end = std::min(microbatches_, 2 * microbatches_ - lead);
    for (int done = std::max(microbatches_ - lead, 1); done < end; done *= 2) {
      ++trial_steps_;
    }
  }
  weight_stash_ += std::max(trial_steps_ - 1, 0) + topology.max_unlabelled;
  // A stage's link leads to the next stage, also for what goes back up a V.
  const auto link_after = [&](int sender) -> const LinkProfile* {
    const int from = topology.stage_of(sender);
    const int to = topology.stage_of(sender + 1);
    return from == to ? nullptr
                      : &candidate.devices[topology.v_shaped ? std::min(from, to) : from].link;
  };
  link_in_ = chunk > 0 ? link_after(chunk - 1) : nullptr;
  link_out_ = topology.is_last(chunk) ? nullptr : link_after(chunk);
}

void ChunkCost::add_layer() {
  const LayerSizes& sizes = profile_.layers[end_];
  const LayerCost& cost = device_.layers[end_];
  ++end_;
  seconds_.forward += cost.forward;
  seconds_.backward += cost.backward;
  seconds_.backward_input += cost.backward_input;
  seconds_.backward_weights += cost.backward_weights;
  seconds_.update += cost.update;
  seconds_.copy += cost.copy;

  const double gradients = real(sizes.gradient_bytes);
  state_ += real(sizes.parameter_bytes + sizes.optimizer_bytes);
  gradients_ += gradients;
  is_compiled_ = is_compiled_ && cost.compiled;
  deferred_ += size_scale_ * real(cost.deferred_bytes);
  saved_ += size_scale_ * real(cost.activation_bytes);
  compiled_sweep_ = std::max(compiled_sweep_, saved_ + size_scale_ * real(cost.workspace_bytes));
  activations_ += size_scale_ * real(cost.activation_bytes);
  if (held_.halves > 0 && end_ - 1 > first_ && profile_.layers[end_ - 2].gradient_bytes > 0) {
    // A split pass keeps the output of each layer with weights, to start from later.
    activations_ += size_scale_ * real(cost.dropped_bytes);
  }
  const double here = activations_ + size_scale_ * real(cost.workspace_bytes);
  if (held_.halves == 0) {
    sweep_ = std::max(sweep_, here) + gradients;
  } else {
    // A split pass hands each layer's gradients over at once, and is a pass of its own for each.
    sweep_ = std::max(sweep_, here + gradients);
    if (gradients > 0) {
      inner_gradients_ += size_scale_ * real(sizes.cut_gradient_bytes);
      seconds_.backward_input += device_.overhead / time_scale_;
      seconds_.backward_weights += device_.overhead / time_scale_;
    }
  }
}

double ChunkCost::seconds(Op op) const {
  const double forward = time_scale_ * seconds_.forward;
  const double before_backward = device_.overhead + held_.reruns * forward;
  // Compiled passes add to the gradients' sums as they go.
  const double summing = is_compiled_ ? 0 : seconds_.copy * (microbatches_ - 1) / microbatches_;
  switch (op) {
    case Op::forward:
    case Op::infer:
      return forward;
    case Op::backward:
      return before_backward + time_scale_ * seconds_.backward + summing;
    case Op::backward_input:
      return before_backward + time_scale_ * seconds_.backward_input;
    case Op::backward_weights:
      return time_scale_ * seconds_.backward_weights + summing;
    case Op::update:
      // With libtorch's optimizers, a trial step copies the weights, the gradients and the state.
      // The profile does not tell whose optimizer runs, but a compiled chunk mostly has millrace's.
      return seconds_.update + (weight_stash_ > 0 ? seconds_.copy : 0) +
             trial_steps_ * (seconds_.update + (is_compiled_ ? 0 : 4 * seconds_.copy));
    case Op::reduce:
      return reduce_seconds();
    default:
      return 0;
  }
}

double ChunkCost::reduce_seconds() const {
  const int replicas = candidate_.topology.replicas;
  if (replicas == 1) {
    return 0;
  }
  const StageDevice& stage_device = candidate_.device_of(chunk_);
  const int transfers = (stage_device.replica_link.copies ? 2 : 1) * (replicas - 1);
  // The gradients are copied into one tensor, and out again.
  return 2 * seconds_.copy +
         transfers * stage_device.replica_link.seconds_for(
                         gradients_ / (stage_device.reduces_in_a_ring ? replicas : 1));
}

ChunkSeconds ChunkCost::seconds() const {
  const double forward = microbatches_ * seconds(Op::forward);
  if (!profile_.trains) {
    return {.forward = forward};
  }
  const double backward = held_.halves == 0
                              ? seconds(Op::backward)
                              : seconds(Op::backward_input) + seconds(Op::backward_weights);
  return {forward, microbatches_ * backward, seconds(Op::update), seconds(Op::reduce)};
}

bool ChunkCost::has_gradient_sums() const {
  return microbatches_ > 1 || held_.halves > 0 ||
         (profile_.trains && candidate_.topology.replicas > 1);
}

double ChunkCost::least_bytes() const {
  return state_ + (weight_stash_ + (has_gradient_sums() ? 1 : 0)) * gradients_;
}

double ChunkCost::bytes() const {
  if (!profile_.trains) {
    return state_ + sweep_ + message_bytes();
  }
  // A tape holds the chunk's output, but its input belongs to the message that brought it.
  const double unsaved_in =
      real(first_ == 0 ? profile_.input_bytes : device_.layers[first_ - 1].unsaved_cut_bytes);
  const double unsaved_out = real(device_.layers[end_ - 1].unsaved_cut_bytes);
  const double ends = std::max(size_scale_ * (unsaved_out - unsaved_in), -activations_);
  // A batch that waits for its label is whole.
  const int tapes = held_.tapes + candidate_.topology.max_unlabelled * microbatches_;
  if (is_compiled_) {
    // Without a gradient for its input, a chunk leaves all to the weight half.
    const double arena = held_.halves > 0 && first_ > 0 ? std::max(saved_, deferred_) : saved_;
    const bool reduces = candidate_.topology.replicas > 1;
    return least_bytes() + (reduces || !has_gradient_sums() ? gradients_ : 0) + compiled_sweep_ -
           saved_ + tapes * (arena + std::max(ends, -saved_)) + message_bytes();
  }
  return least_bytes() + sweep_ + (tapes - 1) * activations_ + tapes * ends +
         held_.halves * inner_gradients_ + message_bytes();
}

double ChunkCost::message_bytes() const {
  const LayerSizes* before = first_ == 0 ? nullptr : &profile_.layers[first_ - 1];
  const LayerSizes& last = profile_.layers[end_ - 1];
  const double input = real(before == nullptr ? profile_.input_bytes : before->cut_bytes);
  const int pushed = candidate_.max_in_flight * microbatches_;
  const bool copies_in = link_in_ != nullptr && link_in_->copies;
  const bool copies_out = link_out_ != nullptr && link_out_->copies;

  double bytes = chunk_ == 0 ? pushed * input : 0;
  if (!profile_.trains) {
    // Nothing holds a stage back, so all that is in flight may wait at one cut.
    bytes += copies_in ? pushed * input : 0;
    bytes += link_out_ != nullptr && !copies_out ? pushed * real(last.cut_bytes) : 0;
    return size_scale_ * bytes;
  }
  // The copy for a recomputation takes the place of the pushed input.
  bytes += chunk_ == 0 ? 0 : held_.inputs * input;
  // A message that waits takes the memory of its receiver if it was copied, else of its sender.
  if (copies_in) {
    bytes += held_before_.under_way * input;
  } else if (before != nullptr) {
    bytes +=
        std::max(held_before_.under_way - held_.under_way, 0) * real(before->cut_gradient_bytes);
  }
  if (copies_out) {
    bytes += std::max(held_.under_way - held_after_.under_way, 0) * real(last.cut_gradient_bytes);
  } else if (held_.inputs > 0 && held_after_.inputs == 0) {
    bytes += held_after_.under_way * real(last.cut_bytes);
  }
  return size_scale_ * bytes;
}

double ChunkCost::activation_transfer() const {
  return link_in_ == nullptr || first_ == 0
             ? 0
             : link_in_->seconds_for(size_scale_ * real(profile_.layers[first_ - 1].cut_bytes));
}

double ChunkCost::gradient_transfer() const {
  return link_in_ == nullptr || first_ == 0 || !profile_.trains
             ? 0
             : link_in_->seconds_for(size_scale_ *
                                     real(profile_.layers[first_ - 1].cut_gradient_bytes));
}

}  // namespace millrace
