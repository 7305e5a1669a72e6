#pragma once

#include <millrace/value.h>

#include <concepts>
#include <functional>
#include <type_traits>
#include <utility>

namespace millrace {

/// Any callable that gives the mean loss of a batch as a tensor of one element:
/// `(output, target)` or `(output)`, taking either `Tensor`s or, for several tensors, `Value`s.
/// It runs on the last stage's thread, and in `balance()` on other devices too, so move any
/// tensors of its own to the output's device.
class Loss {
 public:
  /// The number that a micro-batch's mean loss divides by, such as its unpadded tokens.
  using Weight = std::function<double(const Value& target)>;

  /// No loss: the pipeline only infers.
  Loss() = default;

  /// Without `weight`, a micro-batch weighs as much as it has rows. A few extra calls of
  /// the loss then check that the micro-batches add up to the batch, and refuse it if not: padded
  /// and class-weighted losses need their own.
  ///
  /// `is_static` makes the promise of `Layer::is_static`. A loss that has it and a weight is
  /// compiled with the last stage.
  template <class Function>
    requires(!std::same_as<Function, Loss>)
  // NOLINTNEXTLINE(google-explicit-constructor): `.loss = my_function` must work.
  Loss(Function function, Weight weight = {}, bool is_static = false)
      : weight_(std::move(weight)), is_static_(is_static) {
    using at::Tensor;
    if constexpr (std::is_invocable_v<Function&, const Tensor&, const Tensor&>) {
      function_ = [f = std::move(function)](const Value& output, const Value& target) mutable {
        return f(argument<takes<Function, const Value&, const Tensor&>>(output),
                 argument<takes<Function, const Tensor&, const Value&>>(target));
      };
    } else {
      static_assert(std::is_invocable_v<Function&, const Tensor&>,
                    "a loss takes (output, target) or (output), as Tensors or as Values");
      needs_target_ = false;
      function_ = [f = std::move(function)](const Value& output, const Value&) mutable {
        return f(argument<takes<Function, const Value&>>(output));
      };
    }
  }

  explicit operator bool() const { return static_cast<bool>(function_); }
  [[nodiscard]] bool needs_target() const { return needs_target_; }
  [[nodiscard]] const Weight& weight() const { return weight_; }
  [[nodiscard]] bool is_static() const { return is_static_; }

  at::Tensor operator()(const Value& output, const Value& target = {}) const {
    return function_(output, target);
  }

 private:
  // A generic lambda has no one signature. It gets tensors, and is never tried with values.
  template <class Function, class... Arguments>
  static constexpr bool takes = requires(Function function) {
    std::function{function};
    requires std::is_invocable_v<Function&, Arguments...>;
  };

  template <bool kAsValue>
  static const auto& argument(const Value& value) {
    if constexpr (kAsValue) {
      return value;
    } else {
      return value.tensor();
    }
  }

  std::function<at::Tensor(const Value&, const Value&)> function_;
  Weight weight_;
  bool needs_target_ = true;
  bool is_static_ = false;
};

/// A Loss::Weight that counts rows. It turns the check off, for a contrastive loss, say.
double count_rows(const Value& target);

namespace detail {
Loss make_cross_entropy();
Loss make_mean_squared_error();
}  // namespace detail

/// Cross-entropy of logits `[N, C, ...]` against class indices, where -100 means "ignore", or
/// against class probabilities.
inline const Loss cross_entropy = detail::make_cross_entropy();
inline const Loss mean_squared_error = detail::make_mean_squared_error();

/// Computes another number for a micro-batch, such as its correct answers. It returns a tensor of
/// one element, or an undefined one for none. It runs where the loss does, without gradients.
using Metric = std::function<at::Tensor(const Value& output, const Value& target)>;

/// A metric: how many class indices in the target have the highest of the scores `[N, C, ...]`.
/// Gives nothing for a target of real numbers.
at::Tensor count_correct(const Value& output, const Value& target);

}  // namespace millrace
