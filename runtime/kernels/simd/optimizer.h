#pragma once

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/simd/vector.h"

namespace millrace::kernels::MILLRACE_TARGET {

/// Without a gradient, a moment would decay to a subnormal number and stay there. Those are slow.
MILLRACE_INLINE Vector flushed(Vector moment) {
  constexpr std::int32_t kExponent = 0x7f800000;
  return (reinterpret_cast<Integers>(moment) & kExponent) == 0 ? Vector{} : moment;
}

/// One pass over memory, which updates the weight and its state, and predicts the next weight.
inline void step_optimizer(const OptimizerStep& shared) {
  // A copy, which the compiler knows that no store changes.
  const OptimizerStep step = shared;
  // Whether Adam leaves a weight as it is while that has had no gradient.
  const bool can_rest = step.shrinkage == 1 && step.epsilon > 0;
  for_each_vector(step.count, [&](Index at, auto extent) __attribute__((always_inline)) {
    const auto keep = [&](float* state, Vector value) {
      if (!step.is_trial) {
        store(state + at, value, extent);
      }
    };
    const Vector old = load(step.weight + at, extent);
    Vector gradient = load(step.gradient + at, extent) * step.gradient_scale;
    if (step.weight_decay != 0) {
      gradient = fma(step.weight_decay, old, gradient);
    }
    Vector direction = gradient;
    if (step.second_moment != nullptr) {
      Vector first = load(step.first_moment + at, extent);
      const Vector squares = load(step.second_moment + at, extent);
      // As for an embedding's unused rows, and for taps that only ever meet padding.
      if (can_rest &&
          is_zero(reinterpret_cast<Integers>(gradient) | reinterpret_cast<Integers>(first) |
                  reinterpret_cast<Integers>(squares))) {
        if (step.predicted != nullptr) {
          store(step.predicted + at, old, extent);
        }
        return;
      }
      first = fma(step.first_share, gradient - first, first);
      const Vector second = fma(gradient * step.second_share, gradient, squares * step.beta2);
      keep(step.first_moment, flushed(first));
      keep(step.second_moment, flushed(second));
      direction = first / fma(step.correction, sqrt(second), splat(step.epsilon));
    } else if (step.first_moment != nullptr) {
      const Vector velocity = fma(step.momentum, load(step.first_moment + at, extent), gradient);
      keep(step.first_moment, flushed(velocity));
      direction = step.nesterov ? fma(step.momentum, velocity, gradient) : velocity;
    }
    const Vector updated = fma(-step.rate, direction, old * step.shrinkage);
    keep(step.weight, updated);
    if (step.predicted != nullptr) {
      store(step.predicted + at, fma(step.lookahead, updated - old, updated), extent);
    }
  });
}

}  // namespace millrace::kernels::MILLRACE_TARGET
