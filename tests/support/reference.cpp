#include "tests/support/reference.h"

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <cmath>
#include <numeric>

namespace millrace::test {
namespace {

namespace optim = torch::optim;

Tensors copies_of(const Tensors& tensors) {
  Tensors copies;
  for (const Tensor& tensor : tensors) {
    copies.push_back(tensor.detach().clone());
  }
  return copies;
}

/// A copy, since a first layer may work in place.
Value microbatch_of(const Value& value, int microbatch = 0, int microbatches = 1) {
  Tensors tensors;
  for (const Tensor& tensor : value.tensors()) {
    tensors.push_back(tensor.tensor_split(microbatches)[microbatch].clone());
  }
  return {value.form(), tensors};
}

/// The same numbers at the start of a new graph, whose leaves go into `leaves`.
Value cut(const Value& value, Tensors& leaves) {
  Tensors inputs;
  for (const Tensor& tensor : value.tensors()) {
    // A tensor that is there twice stays one; its gradient is in its first place.
    const auto first = std::ranges::find_if(
        value.tensors(), [&](const Tensor& other) { return other.is_same(tensor); });
    leaves.push_back(tensor.detach().set_requires_grad(tensor.requires_grad()));
    inputs.push_back(&*first == &tensor ? leaves.back().clone()
                                        : inputs[first - value.tensors().begin()]);
  }
  return {value.form(), inputs};
}

void backward(const Tensor& loss) {
  if (loss.requires_grad()) {
    loss.backward();
  }
}

std::shared_ptr<optim::Optimizer> optimizer_for(const Optimizer& ours, const Tensors& weights) {
  const auto like_adam = [](auto settings, const auto& adam) {
    return settings.betas({adam.beta1, adam.beta2}).eps(adam.eps).weight_decay(adam.weight_decay);
  };
  if (const auto* sgd = std::get_if<SGD>(&ours)) {
    return std::make_shared<optim::SGD>(weights, optim::SGDOptions(sgd->lr)
                                                     .momentum(sgd->momentum)
                                                     .weight_decay(sgd->weight_decay)
                                                     .nesterov(sgd->nesterov));
  }
  if (const auto* adam = std::get_if<Adam>(&ours)) {
    return std::make_shared<optim::Adam>(weights, like_adam(optim::AdamOptions(adam->lr), *adam));
  }
  const auto& adamw = std::get<AdamW>(ours);
  return std::make_shared<optim::AdamW>(weights, like_adam(optim::AdamWOptions(adamw.lr), adamw));
}

double squared_norm_of(const Tensor& gradient) {
  return gradient.defined() ? gradient.square().sum().item<double>() : 0;
}

Tensor plus(const Tensor& a, const Tensor& b) {
  if (a.defined() && b.defined()) {
    return a + b;
  }
  return a.defined() ? a : b;
}

}  // namespace

Reference::Reference(Net net, const std::vector<int>& balance, Options options)
    : net_(std::move(net)), options_(std::move(options)) {
  for (const int layers : balance) {
    starts_.push_back(starts_.back() + layers);
  }
  optimizer_ = optimizer_for(options_.optimizer, net_.parameters());
  lr_ = optimizer_->defaults().get_lr();
}

std::vector<double> Reference::train(const std::vector<Batch>& stream) {
  if (options_.schedule == "pipedream") {
    return delayed(stream, {.delay_per_stage = 1, .damping = 0, .reach = 0, .ramp = 0});
  }
  if (options_.schedule == "online") {
    return delayed(stream, options_.online);
  }
  return options_.schedule == "partime" ? partime(stream) : accumulate(stream);
}

void Reference::step() {
  const double factor = options_.lr_schedule ? options_.lr_schedule(std::ssize(updates_)) : 1;
  optimizer_->param_groups().front().options().set_lr(lr_ * factor);
  Update& update = updates_.emplace_back(Update{.lr = lr_ * factor});
  for (const Tensor& weight : net_.parameters()) {
    update.weights.push_back(weight.detach().clone());
    update.gradients.push_back(weight.grad().defined() ? weight.grad().clone() : Tensor());
  }
  optimizer_->step();
  optimizer_->zero_grad(/*set_to_none=*/true);
}

Tensor Reference::latest_update_with(std::size_t index, const Tensor& gradient) const {
  Tensor weight = updates_.front().weights[index].clone();
  const std::shared_ptr<optim::Optimizer> optimizer = optimizer_for(options_.optimizer, {weight});
  for (const Update& update : updates_) {
    const Tensor& given = &update == &updates_.back() ? gradient : update.gradients[index];
    weight.copy_(update.weights[index]);
    weight.mutable_grad() = given.defined() ? given.clone() : Tensor();
    optimizer->param_groups().front().options().set_lr(update.lr);
    optimizer->step();
  }
  return weight;
}

std::vector<double> Reference::accumulate(const std::vector<Batch>& stream) {
  const int microbatches = options_.microbatches > 0           ? options_.microbatches
                           : options_.schedule == "sequential" ? 1
                                                               : 4;
  std::vector<double> losses;
  for (const auto& [input, target] : stream) {
    const auto rows_of = [](const Value& x) { return static_cast<double>(x.tensors()[0].size(0)); };
    double total = 0;
    for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
      const Value x = microbatch_of(input, microbatch, microbatches);
      if (rows_of(x) > 0) {
        const Tensor loss =
            options_.loss(net_.forward(x), microbatch_of(target, microbatch, microbatches)) *
            (rows_of(x) / rows_of(input));
        backward(loss);
        total += loss.item<double>();
      }
    }
    losses.push_back(total);
    if (options_.clip_norm > 0) {
      torch::nn::utils::clip_grad_norm_(net_.parameters(), options_.clip_norm);
    }
    step();
  }
  return losses;
}

int Reference::microbatches_under_online(std::int64_t rows) const {
  const int stages = static_cast<int>(starts_.size()) - 1;
  const int replicas = std::max(options_.replicas, 1);
  if (options_.microbatches > 0 || options_.schedule != "online") {
    return std::max(options_.microbatches, 1);
  }
  const auto each = static_cast<int>(rows / replicas);
  return replicas * (stages == 1 || each < 64 ? 1 : std::min(each / 16, 2 * stages));
}

// Each micro-batch's gradient is that of the uncut model, with every stage's weights taken from its
// own past.
std::vector<double> Reference::delayed(const std::vector<Batch>& stream, const OnlineRule& rule) {
  const int stages = static_cast<int>(starts_.size()) - 1;
  const int replicas = std::max(options_.replicas, 1);
  const auto layers_of = [&](int s) { return net_.parameters(starts_[s], starts_[s + 1]); };
  const Tensors weights = net_.parameters();
  // A weight belongs to the first stage that uses it.
  std::vector<int> owners(weights.size(), stages);
  std::vector<bool> tied(weights.size());
  const auto index_of = [&](const Tensor& weight) {
    return std::ranges::find_if(weights, [&](const Tensor& w) { return w.is_same(weight); }) -
           weights.begin();
  };
  for (int s = stages - 1; s >= 0; --s) {
    for (const Tensor& weight : layers_of(s)) {
      const auto i = index_of(weight);
      tied[i] = tied[i] || (owners[i] < stages && owners[i] != s);
      owners[i] = s;
    }
  }

  int first_ticks = 0;
  const auto delay_of = [&](int s) {
    const int chosen = stages > 4 && first_ticks >= 2 * stages ? 2 : 1;
    return (rule.delay_per_stage > 0 ? rule.delay_per_stage : chosen) * (stages - 1 - s);
  };
  // ends[k]: the tick of batch k's last micro-batch. history[u]: the weights after u updates.
  std::vector<int> ends;
  std::vector<Tensors> history;
  std::vector<std::vector<double>> squared_norms;
  const auto updates_before = [&](int tick, int s) {
    return static_cast<int>(
        std::ranges::count_if(ends, [&](int end) { return end + delay_of(s) < tick; }));
  };
  // A step is in proportion to the rate, so a part of the rate is that part of the step.
  const auto ramped = [&](std::size_t i, const Tensor& after) {
    const double length = static_cast<double>(rule.ramp) * delay_of(owners[i]) / first_ticks;
    const auto steps = static_cast<double>(updates_.size());
    return steps < length ? updates_.back().weights[i].lerp(after, steps / length) : after;
  };
  const auto clip_factor = [&](double squared_norm) {
    return options_.clip_norm > 0
               ? std::min(1.0, options_.clip_norm / (std::sqrt(squared_norm) + 1e-6))
               : 1;
  };

  struct Microbatch {
    int tick;
    double share;
    Tensors gradients;
  };
  struct TrialStep {
    int updates = -1;
    int microbatches = 0;
    Tensors weights{};
  };
  // By replica: the microbatches of the batch before, and each stage's latest trial step.
  std::vector<std::vector<Microbatch>> previous(replicas);
  std::vector<std::vector<TrialStep>> trials(replicas, std::vector<TrialStep>(stages));
  // clipped_by[k][s]: the squared norm that stage s took for batch k.
  std::vector<std::vector<double>> clipped_by;
  const bool tries = rule.damping == 0.6 && rule.reach == 4;
  const auto try_step = [&](int replica, int s, int k, int tick) {
    TrialStep& trial = trials[replica][s];
    const int u = updates_before(tick, s);
    if (trial.updates != u) {
      trial = {u};
    }
    const auto done = static_cast<int>(std::ranges::count_if(
        previous[replica],
        [&](const Microbatch& microbatch) { return microbatch.tick + delay_of(s) < tick; }));
    if (!tries || k - u != 1 || done == 0 || done < 2 * trial.microbatches) {
      return;
    }
    Tensors sums(weights.size());
    double share = 0;
    for (const Microbatch& microbatch : std::span(previous[replica]).first(done)) {
      share += microbatch.share;
      for (std::size_t i = 0; i < weights.size(); ++i) {
        sums[i] = owners[i] == s && !tied[i] ? plus(sums[i], microbatch.gradients[i]) : Tensor();
      }
    }
    double own = 0;
    for (const Tensor& sum : sums) {
      own += squared_norm_of(sum) / share / share;
    }
    const double scale = clip_factor(std::max(own, u > 0 ? clipped_by[u - 1][s] : 0)) / share;
    trial = {u, done, Tensors(weights.size())};
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (sums[i].defined()) {
        trial.weights[i] = ramped(i, latest_update_with(i, sums[i] * scale));
      }
    }
  };
  const auto set = [&](int replica, int s, int k, int tick) {
    const TrialStep& trial = trials[replica][s];
    for (const Tensor& weight : layers_of(s)) {
      const auto i = index_of(weight);
      const int u = updates_before(tick, owners[i]);
      const int n = trial.microbatches > 0 && owners[i] == s ? 1 : k - u;
      const double mu = rule.damping;
      const double h = rule.reach * (mu == 1 ? n : mu * (1 - std::pow(mu, n)) / (1 - mu));
      weight.set_data(trial.microbatches > 0 && trial.weights[i].defined()
                          ? trial.weights[i].clone()
                          : history[u][i] + h * (history[u][i] - history[std::max(u - 1, 0)][i]));
    }
  };

  std::vector<double> losses;
  for (int k = 0; k < std::ssize(stream); ++k) {
    history.push_back(copies_of(weights));
    const std::int64_t rows = stream[k].input.tensors()[0].size(0);
    const int microbatches =
        static_cast<int>(std::min<std::int64_t>(microbatches_under_online(rows), rows));
    const int ticks = (microbatches + replicas - 1) / replicas;
    const int start = k == 0 ? 0 : ends.back() + 1;
    first_ticks = k == 0 ? ticks : first_ticks;

    double total = 0;
    Tensors gradients(weights.size());
    for (int replica = 0, microbatch = 0; replica < replicas; ++replica) {
      const int count = microbatches / replicas + (replica < microbatches % replicas ? 1 : 0);
      std::vector<Microbatch> own;
      for (int tick = start; tick < start + count; ++tick, ++microbatch) {
        for (int s = 0; s < stages; ++s) {
          try_step(replica, s, k, tick);
        }
        const Value target = microbatch_of(stream[k].target, microbatch, microbatches);
        const double share =
            static_cast<double>(target.tensors()[0].size(0)) / static_cast<double>(rows);
        total += differentiate_by_stage(microbatch_of(stream[k].input, microbatch, microbatches),
                                        target, share, [&](int s) { set(replica, s, k, tick); });
        own.push_back({tick, share, {}});
        for (std::size_t i = 0; i < weights.size(); ++i) {
          own.back().gradients.push_back(std::exchange(weights[i].mutable_grad(), {}));
          gradients[i] = plus(gradients[i], own.back().gradients.back());
        }
      }
      previous[replica] = std::move(own);
    }
    losses.push_back(total);
    ends.push_back(start + ticks - 1);

    std::vector<double>& own = squared_norms.emplace_back(stages);
    for (std::size_t i = 0; i < weights.size(); ++i) {
      own[owners[i]] += squared_norm_of(gradients[i]);
    }
    std::vector<double>& taken = clipped_by.emplace_back(stages);
    for (int s = 0; s < stages; ++s) {
      // The earlier stages' norms are those of the latest batch that the first stage has applied.
      const int applied = updates_before(ends[k] + delay_of(s), 0);
      taken[s] = std::accumulate(own.begin() + s, own.end(), 0.0);
      for (int earlier = 0; applied > 0 && earlier < s; ++earlier) {
        taken[s] += squared_norms[applied - 1][earlier];
      }
    }
    for (std::size_t i = 0; i < weights.size(); ++i) {
      weights[i].set_data(history[k][i].clone());
      if (gradients[i].defined()) {
        weights[i].mutable_grad() = gradients[i] * clip_factor(taken[owners[i]]);
      }
    }
    step();
    for (std::size_t i = 0; i < weights.size(); ++i) {
      weights[i].set_data(ramped(i, weights[i].detach()));
    }
  }
  return losses;
}

double Reference::differentiate_by_stage(const Value& input, const Value& target, double share,
                                         const std::function<void(int)>& set_weights) const {
  const int stages = static_cast<int>(starts_.size()) - 1;
  std::vector<Tensors> leaves(stages);
  std::vector<Value> outputs;
  for (int s = 0; s < stages; ++s) {
    set_weights(s);
    outputs.push_back(
        net_.forward(cut(s == 0 ? input : outputs.back(), leaves[s]), starts_[s], starts_[s + 1]));
  }
  const Tensor loss = options_.loss(outputs.back(), target) * share;
  backward(loss);
  for (int s = stages - 2; s >= 0; --s) {
    set_weights(s);
    for (std::size_t i = 0; i < leaves[s + 1].size(); ++i) {
      if (leaves[s + 1][i].grad().defined()) {
        outputs[s].tensors()[i].backward(leaves[s + 1][i].grad(), /*retain_graph=*/true);
      }
    }
  }
  return loss.item<double>();
}

std::vector<double> Reference::partime(const std::vector<Batch>& stream) {
  const int stages = static_cast<int>(starts_.size()) - 1;
  // made[s][k]: the gradient that stage s produced on its input k.
  std::vector<std::vector<Tensors>> made(stages, std::vector<Tensors>(stream.size()));
  std::vector<double> losses;
  for (int k = 0; k < std::ssize(stream); ++k) {
    Value value = microbatch_of(stream[k].input);
    for (int s = 0; s < stages; ++s) {
      Tensors leaves;
      value = net_.forward(cut(value, leaves), starts_[s], starts_[s + 1]);
      if (s == stages - 1) {
        const Tensor loss = options_.loss(value, stream[k].target);
        backward(loss);
        losses.push_back(loss.item<double>());
      } else if (k >= 2) {
        const Tensors& gradients = made[s + 1][k - 2];
        const auto fits = [](const Tensor& g, const Tensor& y) {
          return !g.defined() || g.sizes() == y.sizes();
        };
        const bool all_fit = std::ranges::equal(gradients, value.tensors(), fits);
        for (std::size_t i = 0; all_fit && i < gradients.size(); ++i) {
          if (gradients[i].defined() && value.tensors()[i].requires_grad()) {
            value.tensors()[i].backward(gradients[i], /*retain_graph=*/true);
          }
        }
      }
      for (const Tensor& leaf : leaves) {
        made[s][k].push_back(leaf.grad());
      }
    }
    step();
  }
  return losses;
}

}  // namespace millrace::test
