#pragma once

// libtorch's formulas, also at the corners and for NaN.

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/simd/vector.h"

namespace millrace::kernels::MILLRACE_TARGET {

inline constexpr float kSixth = 1.0F / 6;

MILLRACE_INLINE Vector clamp(Vector x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

MILLRACE_INLINE Vector clamp_backward(Vector gradient, Vector x, float low, float high) {
  return x <= low ? Vector{} : (x >= high ? Vector{} : gradient);
}

MILLRACE_INLINE Vector relu_backward(Vector gradient, Vector x) {
  return x <= 0 ? Vector{} : gradient;
}

MILLRACE_INLINE Vector hardsigmoid(Vector x) { return clamp(x + 3, 0, 6) * kSixth; }

MILLRACE_INLINE Vector hardsigmoid_backward(Vector gradient, Vector x) {
  return x > -3 ? (x < 3 ? gradient * kSixth : Vector{}) : Vector{};
}

MILLRACE_INLINE Vector hardswish(Vector x) { return x * hardsigmoid(x); }

MILLRACE_INLINE Vector hardswish_backward(Vector gradient, Vector x) {
  return x <= -3 ? Vector{} : (x >= 3 ? gradient : gradient * fma(2 * kSixth, x, splat(0.5F)));
}

template <Activation Kind>
struct Activator {
  MILLRACE_INLINE static Vector forward(Vector x) {
    switch (Kind) {
      case Activation::relu:
        return at_least(x, Vector{});
      case Activation::relu6:
        return clamp(x, 0, 6);
      case Activation::hardswish:
        return hardswish(x);
      default:
        return x;
    }
  }

  MILLRACE_INLINE static Vector backward(Vector gradient, Vector x) {
    switch (Kind) {
      case Activation::relu:
        return relu_backward(gradient, x);
      case Activation::relu6:
        return clamp_backward(gradient, x, 0, 6);
      case Activation::hardswish:
        return hardswish_backward(gradient, x);
      default:
        return gradient;
    }
  }
};

/// Calls `work` with the Activator of that kind.
template <class Work>
MILLRACE_INLINE void with_activator(Activation kind, const Work& work) {
  switch (kind) {
    case Activation::none:
      return work(Activator<Activation::none>());
    case Activation::relu:
      return work(Activator<Activation::relu>());
    case Activation::relu6:
      return work(Activator<Activation::relu6>());
    case Activation::hardswish:
      return work(Activator<Activation::hardswish>());
  }
}

}  // namespace millrace::kernels::MILLRACE_TARGET
