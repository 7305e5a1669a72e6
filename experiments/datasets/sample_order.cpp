#include "experiments/datasets/sample_order.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

namespace millrace::experiments::datasets {
namespace {

std::map<std::int64_t, std::int64_t> class_sizes(std::span<const std::int64_t> labels) {
  std::map<std::int64_t, std::int64_t> sizes;
  for (const std::int64_t label : labels) {
    ++sizes[label];
  }
  return sizes;
}

/// Whether the class changes as seldom as it can, or half as often as it would after a shuffle.
bool is_grouped(std::span<const std::int64_t> labels) {
  std::int64_t changes = 0;
  for (std::size_t i = 1; i < labels.size(); ++i) {
    changes += labels[i] != labels[i - 1] ? 1 : 0;
  }
  const auto sizes = class_sizes(labels);
  const auto count = static_cast<double>(labels.size());
  double shuffled = count;
  for (const auto& [label, size] : sizes) {
    shuffled -= std::pow(size, 2) / count;
  }
  return changes < std::ssize(sizes) || 2 * static_cast<double>(changes) < shuffled;
}

}  // namespace

std::vector<std::int64_t> in_turns(std::span<const std::int64_t> labels) {
  std::map<std::int64_t, std::int64_t> seen;
  std::vector<std::pair<std::int64_t, std::int64_t>> turns;
  for (const std::int64_t label : labels) {
    turns.emplace_back(seen[label]++, label);
  }
  std::vector<std::int64_t> order(labels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t sample) { return turns[sample]; });
  return order;
}

std::vector<std::int64_t> first_samples(std::span<const std::int64_t> labels, std::int64_t count) {
  std::vector<std::int64_t> order(labels.size());
  std::iota(order.begin(), order.end(), 0);
  if (count < std::ssize(labels) && is_grouped(labels)) {
    order = in_turns(labels);
  }
  order.resize(count);
  return order;
}

std::vector<bool> last_tenth_of_each_class(std::span<const std::int64_t> labels) {
  constexpr std::int64_t kParts = 10;
  std::map<std::int64_t, std::int64_t> quotas = class_sizes(labels);
  for (std::int64_t before = 0; auto& [label, quota] : quotas) {
    const std::int64_t after = before + quota;
    quota = (after / kParts) - (before / kParts);
    before = after;
  }
  std::vector<bool> marks(labels.size());
  for (std::size_t i = labels.size(); i-- > 0;) {
    marks[i] = quotas[labels[i]]-- > 0;
  }
  marks.back() = marks.back() || std::ssize(labels) < kParts;
  return marks;
}

}  // namespace millrace::experiments::datasets
