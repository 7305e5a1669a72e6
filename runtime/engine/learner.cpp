#include "runtime/engine/learner.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

namespace millrace {

Learner::Learner(const Blueprint& blueprint, int chunk, const ChunkState& state, at::Device memory)
    : blueprint_(blueprint),
      chunk_(chunk),
      state_(state),
      memory_(memory),
      gradients_(state.size()),
      updater_(blueprint.options, state.owned()) {}

void Learner::restart() {
  if (versions_.is_reserved()) {
    versions_.restart();
    return;
  }
  const Schedule* schedule = blueprint_.setup.schedule;
  const int delay = schedule->delay(blueprint_.topology, blueprint_.topology.stage_of(chunk_));
  const OnlineRule rule =
      schedule == &kOnline ? blueprint_.options.online : OnlineRule{.reach = 0, .ramp = 0};
  ramp_steps_ = static_cast<double>(rule.ramp) * delay;
  std::vector<NamedTensor> trainable;
  for (std::size_t i = 0; i < state_.owned().size(); ++i) {
    if (state_.leaves()[i].defined()) {
      trainable.push_back({state_.owned()[i].name, state_.leaves()[i]});
    }
  }
  versions_ =
      Versions(std::move(trainable), delay > 0, rule.reach * lookahead_for(delay, rule.damping));
}

void Learner::drop_graphs() {
  update_graph_.reset();
  graph_gradients_ = gradients_.settle({}, {});
  versions_ = {};
}

void Learner::capture_update(Stream& stream, std::span<const int> parameters) {
  graph_gradients_ = gradients_.settle(parameters, state_.data());
  if (parameters.empty() || !updater_.takes_rate_as_tensor()) {
    return;
  }
  graph_lr_ = at::zeros({}, at::TensorOptions(memory_).dtype(at::kFloat));
  updater_.make_state(state_.data(), graph_gradients_);
  update_graph_ =
      stream.capture([&] { updater_.step(state_.data(), graph_gradients_, graph_lr_); }, {});
}

void Learner::step(const Tensors& gradients, double lr) {
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); };
  const auto owned = [&](const Tensors& all) {
    return std::span(all).first(state_.owned().size());
  };
  if (update_graph_ && std::ranges::equal(owned(gradients), owned(graph_gradients_), is_same)) {
    graph_lr_.fill_(lr);
    update_graph_->replay();
    ++replayed_updates_;
  } else {
    updater_.step(state_.data(), gradients, lr);
  }
}

void Learner::add(std::span<const int> parameters, Tensors gradients) {
  gradients_.add(parameters, std::move(gradients), state_.data());
}

std::vector<int> Learner::parameters_in(const MessageId& id) const {
  const Tie tie{.owner = std::min(id.from, id.to), .borrower = std::max(id.from, id.to)};
  std::vector<int> parameters;
  for (const at::Tensor& weight : blueprint_.loans.at(tie)) {
    parameters.push_back(state_.index_of(weight));
  }
  return parameters;
}

Messages Learner::share_tied(const Action& action) {
  Messages out;
  for (const MessageId& id : action.out) {
    out.push_back({{gradients_.remove(parameters_in(id))}});
  }
  return out;
}

Messages Learner::gather(const Action& action, Messages in) {
  at::Tensor downstream;
  for (std::size_t i = 0; i < in.size(); ++i) {
    if (action.in[i].cargo == Cargo::tied_gradients) {
      add(parameters_in(action.in[i]), std::move(in[i].parcel.tensors));
    } else {
      downstream = in[i].parcel.tensors.front();
    }
  }
  if (blueprint_.topology.clips) {
    squared_norm_ = gradients_.squared_norm(memory_);
    if (downstream.defined()) {
      squared_norm_.add_(downstream);
    }
  }
  return Messages(action.out.size(), {{{squared_norm_}}});
}

Messages Learner::clip(const Action& action, const Messages& in) {
  const at::Tensor total = in.empty() ? squared_norm_ : in.front().parcel.tensors.front();
  gradients_.clip(blueprint_.options.clip_norm, total);
  return Messages(action.out.size(), {{{total}}});
}

double Learner::rate_for(const Job& job) const {
  const auto steps = static_cast<double>(job.step + 1);
  return steps < ramp_steps_ ? job.lr * steps / ramp_steps_ : job.lr;
}

Messages Learner::update(const Action& action, double lr) {
  versions_.update([&] { step(gradients_.remove_all(), lr); });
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

void Learner::adopt_tied(const Action& action, const Messages& in) {
  for (std::size_t i = 0; i < in.size(); ++i) {
    auto weight = in[i].parcel.tensors.begin();
    for (const int index : parameters_in(action.in[i])) {
      if (weight->defined()) {
        state_.data()[index].copy_(*weight);
      }
      ++weight;
    }
  }
}

}  // namespace millrace
