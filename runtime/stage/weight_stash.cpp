#include "runtime/stage/weight_stash.h"

#include <millrace/error.h>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/lerp.h>
#include <fmt/format.h>

#include <algorithm>

namespace millrace {

WeightStash::WeightStash(std::vector<NamedTensor> weights, std::size_t borrowed, const Rule& rule)
    : weights_(std::move(weights)),
      borrowed_before_(borrowed),
      rule_(weights_.empty() ? Rule() : rule) {
  for (const auto& [name, weight] : weights_) {
    masters_.push_back(weight.variable_data());
  }
  restart();
}

void WeightStash::forget_versions() {
  plain_.reset();
  predicted_.reset();
  is_amended_ = false;
  first_pending_ = 0;
}

void WeightStash::restart() {
  forget_versions();
  std::ranges::for_each(borrowed_before_, &at::Tensor::reset);
  changes_.clear();
  for (const auto& [name, weight] : weights_) {
    changes_.push_back(weight._version());
  }
}

WeightStash::Version WeightStash::current(int pending_updates,
                                          const std::vector<int>& pending_in_owners) {
  if (!rule_.always_copies && !(rule_.is_delayed && (pending_updates > 0 || reserved_))) {
    return nullptr;
  }
  const bool predicts = predicted_ && pending_updates > 0;
  if (predicts) {
    plain_.reset();
    first_pending_ = first_pending_ == 0 ? pending_updates : first_pending_;
  }
  Copy& version = predicts ? predicted_ : plain_;
  const bool moves = predicts && !is_amended_ && lookahead_for(pending_updates) != lookahead_;
  const bool changes = !version || moves || pending_in_owners != pending_in_owners_;
  if (!version || (is_held(version) && (reserved_ || changes))) {
    version = copy_of(version ? *version : masters_);
  }
  if (moves) {
    extrapolate(pending_updates);
  }
  if (changes) {
    predict_borrowed(*version, pending_in_owners);
    pending_in_owners_ = pending_in_owners;
  }
  return version;
}

void WeightStash::amend_prediction(c10::function_ref<void(const Tensors&)> amend) {
  plain_.reset();
  if (!predicted_) {
    predicted_ = copy_of(masters_);
    lookahead_ = lookahead_for(1);
  } else if (is_held(predicted_)) {
    predicted_ = copy_of(*predicted_);
  }
  if (lookahead_ != lookahead_for(1)) {
    extrapolate(1);
  }
  amend(*predicted_);
  is_amended_ = true;
  pending_in_owners_.clear();
}

void WeightStash::extrapolate(int pending_updates) {
  const double lookahead = lookahead_for(pending_updates);
  at::_foreach_lerp_(*predicted_, masters_, 1 - lookahead / std::exchange(lookahead_, lookahead));
}

void WeightStash::predict_borrowed(const Tensors& version,
                                   const std::vector<int>& pending_in_owners) const {
  const std::size_t owned = masters_.size() - borrowed_before_.size();
  for (std::size_t i = 0; i < borrowed_before_.size(); ++i) {
    at::Tensor predicted = version[owned + i];
    if (borrowed_before_[i].defined()) {
      at::lerp_out(predicted, masters_[owned + i], borrowed_before_[i],
                   -lookahead_for(pending_in_owners[i]));
    } else {
      predicted.copy_(masters_[owned + i]);
    }
  }
}

std::vector<WeightStash::Version> WeightStash::reserve(int count) {
  reserved_ = true;
  std::vector<Version> versions(count);
  for (int i = 0; (rule_.is_delayed || rule_.always_copies) && i < count; ++i) {
    versions[i] = copy_of(masters_);
  }
  return versions;
}

int WeightStash::position_of(const at::Tensor& weight) const {
  const auto found = std::ranges::find_if(
      weights_, [&](const NamedTensor& each) { return each.tensor.is_same(weight); });
  return found == weights_.end() ? -1 : static_cast<int>(found - weights_.begin());
}

void WeightStash::bind(const Tensors* version) {
  if (std::exchange(bound_, version) == version) {
    return;
  }
  const Tensors& data = version != nullptr ? *version : masters_;
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    weights_[i].tensor.set_data(data[i]);
  }
}

void WeightStash::keep_layers_changes() {
  const Tensors& data = bound_ != nullptr ? *bound_ : masters_;
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    const auto& [name, weight] = weights_[i];
    const bool moved = weight.const_data_ptr() != data[i].const_data_ptr();
    const bool changed = std::exchange(changes_[i], weight._version()) != weight._version();
    if (moved) {
      weight.set_data(data[i].copy_(weight.variable_data()));
    }
    if (bound_ != nullptr && (moved || changed)) {
      throw Error(fmt::format(
          "the forward pass changes the weight '{}', of which this schedule keeps several "
          "versions; '1f1b' keeps one",
          name));
    }
  }
}

void WeightStash::update(c10::function_ref<void()> change_masters) {
  forget_versions();
  if (rule_.is_delayed && lookahead_for(1) != 0) {
    predicted_ = copy_of(masters_);
    lookahead_ = -1;
  }
  change_masters();
}

void WeightStash::update_and_predict(
    c10::function_ref<void(const Tensors* predicted, double lookahead)> change_masters) {
  const int pending_updates = std::max(first_pending_, 1);
  forget_versions();
  if (rule_.is_delayed && lookahead_for(1) != 0) {
    predicted_ = unused_copy();
    lookahead_ = lookahead_for(pending_updates);
    pending_in_owners_.clear();
  }
  change_masters(predicted_.get(), lookahead_);
}

void WeightStash::adopt(std::size_t borrowed, const at::Tensor& updated) {
  const at::Tensor& master = masters_[masters_.size() - borrowed_before_.size() + borrowed];
  at::Tensor& before = borrowed_before_[borrowed];
  before = before.defined() ? before.copy_(master) : master.clone();
  master.copy_(updated);
  pending_in_owners_.clear();
}

double WeightStash::lookahead_for(int pending_updates) const {
  double lookahead = 0;
  for (int update = 0; update < pending_updates; ++update) {
    lookahead = rule_.damping * (1 + lookahead);
  }
  return rule_.reach * lookahead;
}

WeightStash::Copy WeightStash::unused_copy() {
  const auto unused = std::ranges::find(pool_, 1, &Copy::use_count);
  Copy copy = unused != pool_.end() ? *unused : pool_.emplace_back(std::make_shared<Tensors>());
  for (std::size_t i = copy->size(); i < masters_.size(); ++i) {
    copy->push_back(at::empty_like(masters_[i]));
  }
  return copy;
}

WeightStash::Copy WeightStash::copy_of(const Tensors& weights) {
  Copy copy = unused_copy();
  at::_foreach_copy_(*copy, weights);
  return copy;
}

}  // namespace millrace
