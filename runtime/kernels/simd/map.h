#pragma once

#include "runtime/kernels/simd/activations.h"

namespace millrace::kernels::MILLRACE_TARGET {

template <class Apply>
MILLRACE_INLINE void map_rows(Index rows, Index columns, Operand a, Operand b, float* result,
                              Index row_step, const Apply& apply) {
  for (Index row = 0; row < rows; ++row) {
    const float* const a_row = a.data + (row * a.row_step);
    const float* const b_row = b.data + (row * b.row_step);
    float* const to = result + (row * row_step);
    const Vector a_first = splat(*a_row);
    const Vector b_first = splat(*b_row);
    for_each_vector(columns, [&](Index at, auto extent) __attribute__((always_inline)) {
      store(to + at,
            apply(a.repeats ? a_first : load(a_row + at, extent),
                  b.repeats ? b_first : load(b_row + at, extent)),
            extent);
    });
  }
}

inline void map(const Formula& shared, Index rows, Index columns, Operand left, Operand right,
                float* result, Index row_step) {
  const auto run = [&](const auto& apply) {
    map_rows(rows, columns, left, right, result, row_step, apply);
  };
  const Formula formula = shared;
  switch (formula.function) {
    case Function::copy:
      return run([](Vector a, Vector) { return a; });
    case Function::clamp:
      return run([=](Vector a, Vector) { return clamp(a, formula.low, formula.high); });
    case Function::hardsigmoid:
      return run([](Vector a, Vector) { return hardsigmoid(a); });
    case Function::hardswish:
      return run([](Vector a, Vector) { return hardswish(a); });
    case Function::cube:
      return run([](Vector a, Vector) { return a * a * a; });
    case Function::add:
      return run([=](Vector a, Vector b) { return fma(formula.alpha, b, a); });
    case Function::multiply:
      return run([](Vector a, Vector b) { return a * b; });
    case Function::divide:
      return run([](Vector a, Vector b) { return a / b; });
    case Function::clamp_backward:
      return run(
          [=](Vector a, Vector b) { return clamp_backward(a, b, formula.low, formula.high); });
    case Function::hardsigmoid_backward:
      return run([](Vector a, Vector b) { return hardsigmoid_backward(a, b); });
    case Function::hardswish_backward:
      return run([](Vector a, Vector b) { return hardswish_backward(a, b); });
    case Function::tanh_backward:
      return run([](Vector a, Vector b) { return a * fma(-b, b, splat(1)); });
  }
}

}  // namespace millrace::kernels::MILLRACE_TARGET
