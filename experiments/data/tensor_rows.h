#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace millrace::experiments {

/// Some rows of a tensor that may be far larger than memory, and how to convert those that are
/// used.
class TensorRows {
 public:
  using Conversion = std::function<at::Tensor(const at::Tensor& rows)>;

  TensorRows() = default;
  /// `all` is contiguous, and has at least one row.
  explicit TensorRows(at::Tensor all);

  [[nodiscard]] bool defined() const { return all_.defined(); }
  [[nodiscard]] std::int64_t size() const { return std::ssize(numbers_); }
  /// One row, with the dtype and the shape of all, even if none is chosen.
  [[nodiscard]] const at::Tensor& example() const { return example_; }

  [[nodiscard]] TensorRows select(std::span<const std::int64_t> rows) const;
  [[nodiscard]] TensorRows converted(const Conversion& convert) const;

  /// A contiguous copy.
  [[nodiscard]] at::Tensor read(std::span<const std::int64_t> rows) const;
  /// Calls `use` with all rows in order, a few megabytes at a time.
  void for_each_block(const std::function<void(const at::Tensor&)>& use) const;
  /// Whether `holds` gives true for a number in any block.
  [[nodiscard]] bool any(const Conversion& holds) const;
  /// The greatest whole number, or 0 if that is greater.
  [[nodiscard]] std::int64_t max() const;

 private:
  at::Tensor all_;
  at::Tensor example_;
  std::vector<std::int64_t> numbers_;
  std::vector<Conversion> conversions_;
};

}  // namespace millrace::experiments
