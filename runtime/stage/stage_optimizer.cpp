#include "runtime/stage/stage_optimizer.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

namespace millrace {

bool takes_trial_steps(const Options& options) {
  const OnlineRule usual;
  return options.schedule == kOnline.name && options.online.damping == usual.damping &&
         options.online.reach == usual.reach &&
         !std::holds_alternative<CustomOptimizer>(options.optimizer);
}

StageOptimizer::StageOptimizer(const ChunkSpec& spec, const ChunkState& state, at::Device device)
    : spec_(spec),
      state_(state),
      gradients_(state.size()),
      updater_(spec.options, state.owned(), device.is_cpu()),
      takes_trial_steps_(takes_trial_steps(spec.options)) {}

void StageOptimizer::restart() {
  upstream_squared_norm_.reset();
  clipped_squared_norm_.reset();
  if (stash_.is_reserved()) {
    stash_.restart();
    return;
  }
  const Topology& topology = spec_.topology;
  std::vector<NamedTensor> weights;
  versioned_.clear();
  borrowed_.clear();
  for (int i = 0; i < std::ssize(state_.leaves()); ++i) {
    const bool is_borrowed = i >= std::ssize(state_.owned());
    if (state_.leaves()[i].defined() && !(is_borrowed && spec_.schedule->exact)) {
      weights.push_back({state_.parameters()[i].name, state_.leaves()[i]});
      versioned_.push_back(i);
      if (is_borrowed) {
        borrowed_.push_back(i);
      }
    }
  }
  pending_in_owners_.assign(borrowed_.size(), 0);
  stash_ = WeightStash(std::move(weights), borrowed_.size(),
                       {.is_delayed = spec_.schedule->delay(topology, spec_.stage(), 1) > 0,
                        .always_copies = topology.max_unlabelled > 0 || !borrowed_.empty(),
                        .reach = rule().reach,
                        .damping = rule().damping});
}

OnlineRule StageOptimizer::rule() const {
  return spec_.schedule == &kOnline ? spec_.options.online : OnlineRule{.reach = 0, .ramp = 0};
}

void StageOptimizer::expect_update(std::int64_t batch, DueUpdate update, int microbatches) {
  const double ramp_steps = static_cast<double>(rule().ramp) *
                            spec_.schedule->delay(spec_.topology, spec_.stage(), microbatches) /
                            microbatches;
  const auto steps = static_cast<double>(update.step + 1);
  update.lr = steps < ramp_steps ? update.lr * steps / ramp_steps : update.lr;
  due_[batch] = std::move(update);
  for (int& pending : pending_in_owners_) {
    ++pending;
  }
}

WeightStash::Version StageOptimizer::version_for(std::int64_t batch) {
  const int own = due_.contains(batch) ? 1 : 0;
  const int pending = static_cast<int>(due_.size()) - own;
  // Each costs a step and a copy of the weights, so the next waits for twice the evidence.
  if (takes_trial_steps_ && !versioned_.empty() && pending == 1 && summed_.microbatches > 0 &&
      summed_.microbatches >= 2 * summed_.at_trial_step) {
    summed_.at_trial_step = summed_.microbatches;
    take_trial_step();
  }
  std::vector<int> in_owners = pending_in_owners_;
  for (int& each : in_owners) {
    each -= own;
  }
  return stash_.current(pending, in_owners);
}

void StageOptimizer::count(double share) {
  summed_.microbatches += share > 0 ? 1 : 0;
  summed_.share += share;
}

void StageOptimizer::take_trial_step() {
  Tensors gradients = gradients_.sums();
  gradients.resize(state_.owned().size());
  // Part of a tied weight's gradient comes only with the end of the batch.
  for (const auto& [tie, weights] : spec_.tied_weights) {
    for (std::size_t i = 0; tie.owner == spec_.index && i < weights.size(); ++i) {
      gradients[state_.index_of(weights[i])].reset();
    }
  }
  at::Tensor scale =
      at::full({}, 1 / summed_.share, at::TensorOptions(spec_.memory).dtype(at::kDouble));
  if (spec_.topology.clips) {
    at::Tensor total = squared_norm(gradients, spec_.memory).mul(scale.square());
    if (clipped_squared_norm_.defined()) {
      total = total.maximum(clipped_squared_norm_);
    }
    scale = scale.mul(clip_factor(spec_.options.clip_norm, total));
  }
  stash_.amend_prediction([&](const Tensors& predicted) {
    const DueUpdate& next = due_.begin()->second;
    updater_.set_groups(next.groups);
    updater_.try_step(state_.data(), gradients, scale, next.lr, by_parameter(predicted));
  });
}

Tensors StageOptimizer::by_parameter(const Tensors& version) const {
  Tensors tensors(state_.size());
  for (std::size_t i = 0; i < version.size(); ++i) {
    tensors[versioned_[i]] = version[i];
  }
  return tensors;
}

void StageOptimizer::release() {
  update_graph_.reset();
  graph_gradients_ = gradients_.settle({}, {});
  stash_ = {};
}

void StageOptimizer::capture_update(Stream& stream, std::span<const int> parameters) {
  graph_gradients_ = gradients_.settle(parameters, state_.data());
  if (parameters.empty() || !updater_.takes_rate_as_tensor()) {
    return;
  }
  graph_lr_ = at::zeros({}, at::TensorOptions(spec_.memory).dtype(at::kFloat));
  updater_.make_state(state_.data(), graph_gradients_);
  update_graph_ =
      stream.capture([&] { updater_.step(state_.data(), graph_gradients_, graph_lr_); }, {});
}

void StageOptimizer::step(const Tensors& gradients, const DueUpdate& update) {
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); };
  const auto owned = [&](const Tensors& all) {
    return std::span(all).first(state_.owned().size());
  };
  if (update_graph_ && update.groups.empty() &&
      std::ranges::equal(owned(gradients), owned(graph_gradients_), is_same)) {
    graph_lr_.fill_(update.lr);
    update_graph_->replay();
    ++replayed_updates_;
  } else {
    updater_.set_groups(update.groups);
    updater_.step(state_.data(), gradients, update.lr);
  }
}

void StageOptimizer::add(std::span<const int> parameters, Tensors gradients) {
  gradients_.add(parameters, std::move(gradients), state_.data());
}

std::vector<int> StageOptimizer::parameters_in(const MessageId& id) const {
  std::vector<int> parameters;
  for (const at::Tensor& weight : spec_.tied_weights.at(spec_.topology.ties[id.tie])) {
    parameters.push_back(state_.index_of(weight));
  }
  return parameters;
}

Messages StageOptimizer::share_tied(const Action& action) {
  Messages out;
  for (const MessageId& id : action.out) {
    const std::vector<int> parameters = parameters_in(id);
    Tensors sums = gradients_.remove(parameters);
    for (std::size_t i = 0; !graph_gradients_.empty() && i < sums.size(); ++i) {
      // The next batch may fill a graph's memory before the owner has read it.
      if (sums[i].defined() && sums[i].is_same(graph_gradients_[parameters[i]])) {
        sums[i] = sums[i].clone();
      }
    }
    out.push_back({{std::move(sums)}});
  }
  return out;
}

Messages StageOptimizer::gather(const Action& action, Messages in) {
  at::Tensor downstream;
  for (std::size_t i = 0; i < in.size(); ++i) {
    if (action.in[i].kind == MessageKind::tied_gradients) {
      add(parameters_in(action.in[i]), std::move(in[i].payload.tensors));
    } else {
      downstream = in[i].payload.tensors.front();
    }
  }
  if (spec_.topology.clips) {
    squared_norm_ = squared_norm(gradients_.sums(), spec_.memory);
    if (!spec_.schedule->exact) {
      own_squared_norms_[action.work.batch] = squared_norm_;
    }
    if (downstream.defined()) {
      squared_norm_ = squared_norm_.add(downstream);
    }
  }
  return Messages(action.out.size(), {{{squared_norm_}}});
}

Messages StageOptimizer::clip(const Action& action, const Messages& in) {
  at::Tensor total = in.empty() ? squared_norm_ : in.front().payload.tensors.front();
  if (upstream_squared_norm_.defined()) {
    total = total.add(upstream_squared_norm_);
  }
  clipped_squared_norm_ = total;
  if (spec_.options.clip_norm > 0) {
    gradients_.clip(spec_.options.clip_norm, total);
  }
  return Messages(action.out.size(), {{{total}}});
}

Messages StageOptimizer::pass_norm(const Action& action, const Messages& in) {
  at::Tensor sum = own_squared_norms_.extract(action.work.batch).mapped();
  if (!in.empty()) {
    upstream_squared_norm_ = in.front().payload.tensors.front();
    sum = sum.add(upstream_squared_norm_);
  }
  return Messages(action.out.size(), {{{sum}}});
}

Messages StageOptimizer::update(const Action& action) {
  const DueUpdate due = std::move(due_.extract(action.work.batch).mapped());
  summed_ = {};
  if (updater_.runs_own_kernel()) {
    stash_.update_and_predict([&](const Tensors* predicted, double lookahead) {
      updater_.set_groups(due.groups);
      updater_.step_and_predict(state_.data(), gradients_.remove_all(), due.lr,
                                by_parameter(predicted != nullptr ? *predicted : Tensors()),
                                lookahead);
    });
  } else {
    stash_.update([&] { step(gradients_.remove_all(), due); });
  }
  Messages out;
  for (const MessageId& id : action.out) {
    Tensors weights;
    for (const int index : parameters_in(id)) {
      weights.push_back(state_.leaves()[index].defined() ? state_.data()[index] : at::Tensor());
    }
    out.push_back({{cloned(weights)}});
  }
  return out;
}

void StageOptimizer::adopt_tied(const Action& action, const Messages& in) {
  for (std::size_t i = 0; i < in.size(); ++i) {
    auto weight = in[i].payload.tensors.begin();
    for (const int index : parameters_in(action.in[i])) {
      if (const auto borrowed = std::ranges::find(borrowed_, index); borrowed != borrowed_.end()) {
        stash_.adopt(borrowed - borrowed_.begin(), *weight);
        --pending_in_owners_[borrowed - borrowed_.begin()];
      } else if (weight->defined()) {
        state_.data()[index].copy_(*weight);
      }
      ++weight;
    }
  }
}

}  // namespace millrace
