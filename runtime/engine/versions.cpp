#include "runtime/engine/versions.h"

#include <millrace/error.h>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/empty_like.h>
#include <fmt/format.h>

namespace millrace {

Versions::Versions(std::vector<NamedTensor> weights, bool delayed, double lookahead)
    : weights_(std::move(weights)), delayed_(delayed && !weights_.empty()), lookahead_(lookahead) {
  for (const auto& [name, weight] : weights_) {
    masters_.push_back(weight.variable_data());
  }
  restart();
}

void Versions::restart() {
  current_.reset();
  changes_.clear();
  for (const auto& [name, weight] : weights_) {
    changes_.push_back(weight._version());
  }
}

Versions::Version Versions::current() {
  // Apart from the pool and this one, it is a batch that holds it.
  const bool is_taken = reserved_ && current_.use_count() > 2;
  if ((!current_ || is_taken) && delayed_) {
    const std::shared_ptr<Tensors> first = unused_version();
    at::_foreach_copy_(*first, current_ ? *current_ : masters_);
    current_ = first;
  }
  return current_;
}

std::vector<Versions::Version> Versions::reserve(int count) {
  reserved_ = true;
  std::vector<Version> versions(count);
  for (int i = 0; delayed_ && i < count; ++i) {
    versions[i] = unused_version();
    at::_foreach_copy_(*versions[i], masters_);
  }
  return versions;
}

void Versions::bind(const Version& version) {
  if (std::exchange(bound_, version.get()) == version.get()) {
    return;
  }
  const Tensors& data = version ? *version : masters_;
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    weights_[i].tensor.set_data(data[i]);
  }
}

void Versions::keep_layers_changes() {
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

void Versions::update(c10::function_ref<void()> change_masters) {
  current_.reset();
  if (!delayed_ || lookahead_ == 0) {
    change_masters();
    return;
  }
  // The next version holds the previous weights meanwhile, so they need no memory of their own.
  const std::shared_ptr<Tensors> next = unused_version();
  at::_foreach_copy_(*next, masters_);
  change_masters();
  at::_foreach_lerp_(*next, masters_, 1 + lookahead_);
  current_ = next;
}

std::shared_ptr<Tensors> Versions::unused_version() {
  for (const std::shared_ptr<Tensors>& version : pool_) {
    if (version.use_count() == 1) {
      return version;
    }
  }
  auto version = std::make_shared<Tensors>();
  for (const at::Tensor& master : masters_) {
    version->push_back(at::empty_like(master));
  }
  return pool_.emplace_back(std::move(version));
}

double lookahead_for(int delay, double damping) {
  double lookahead = 0;
  for (int update = 0; update < delay; ++update) {
    lookahead = damping * (1 + lookahead);
  }
  return lookahead;
}

}  // namespace millrace
