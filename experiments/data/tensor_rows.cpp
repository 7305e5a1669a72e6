#include "experiments/data/tensor_rows.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace millrace::experiments {

TensorRows::TensorRows(at::Tensor all)
    : all_(std::move(all)), example_(all_.narrow(0, 0, 1).clone()), numbers_(all_.size(0)) {
  std::iota(numbers_.begin(), numbers_.end(), 0);
}

TensorRows TensorRows::select(std::span<const std::int64_t> rows) const {
  TensorRows chosen = *this;
  chosen.numbers_.clear();
  for (const std::int64_t row : rows) {
    chosen.numbers_.push_back(numbers_[row]);
  }
  return chosen;
}

TensorRows TensorRows::converted(const Conversion& convert) const {
  TensorRows result = *this;
  result.example_ = convert(example_);
  result.conversions_.push_back(convert);
  return result;
}

at::Tensor TensorRows::read(std::span<const std::int64_t> rows) const {
  std::vector<std::int64_t> shape = all_.sizes().vec();
  shape.front() = std::ssize(rows);
  at::Tensor result = at::empty(shape, all_.scalar_type());
  // Unlike `index_select`, this takes any dtype, and starts no threads beside the stages'.
  const std::size_t bytes = all_.nbytes() / all_.size(0);
  auto* const to = static_cast<char*>(result.data_ptr());
  const auto* const from = static_cast<const char*>(all_.const_data_ptr());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    std::memcpy(to + (i * bytes), from + (numbers_[rows[i]] * bytes), bytes);
  }
  for (const Conversion& convert : conversions_) {
    result = convert(result);
  }
  return result.contiguous();
}

void TensorRows::for_each_block(const std::function<void(const at::Tensor&)>& use) const {
  constexpr std::int64_t kBlockNumbers = 1 << 23;
  const std::int64_t each =
      size() > 0 ? std::max<std::int64_t>(kBlockNumbers / example_.numel(), 1) : 1;
  for (std::int64_t first = 0; first < size(); first += each) {
    std::vector<std::int64_t> rows(std::min(each, size() - first));
    std::iota(rows.begin(), rows.end(), first);
    use(read(rows));
  }
}

bool TensorRows::any(const Conversion& holds) const {
  bool found = false;
  for_each_block(
      [&](const at::Tensor& block) { found = found || holds(block).any().item<bool>(); });
  return found;
}

std::int64_t TensorRows::max() const {
  std::int64_t most = 0;
  for_each_block(
      [&](const at::Tensor& block) { most = std::max(most, block.max().item<std::int64_t>()); });
  return most;
}

}  // namespace millrace::experiments
