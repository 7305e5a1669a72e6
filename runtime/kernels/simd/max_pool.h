#pragma once

#include <limits>

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/simd/vector.h"

namespace millrace::kernels::MILLRACE_TARGET {

inline void max_pool(const Geometry& g, Range lines, const float* input, float* output,
                     std::int32_t* indices) {
  const Axis y = g.y;
  const Axis x = g.x;
  const Index channels = g.channels;
  const Index height = y.output();
  const Index width = x.output();
  for (Index line = lines.begin; line < lines.end; ++line) {
    const float* const image = input + (line / height * y.input * x.input * channels);
    const Range rows = y.inputs_of(line % height);
    for (Index column = 0; column < width; ++column) {
      const Range columns = x.inputs_of(column);
      for_each_vector(channels, [&](Index channel, auto extent) __attribute__((always_inline)) {
        Vector best = splat(-std::numeric_limits<float>::infinity());
        Integers where = Integers{} + static_cast<int>((rows.begin * x.input) + columns.begin);
        for (Index row = rows.begin * x.input; row < rows.end * x.input; row += x.input) {
          for (Index pixel = row + columns.begin; pixel < row + columns.end; ++pixel) {
            const Vector value = load(image + (pixel * channels) + channel, extent);
            // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
            const Integers wins = (value > best) | (value != value);
            best = wins ? value : best;
            where = wins ? Integers{} + static_cast<int>(pixel) : where;
          }
        }
        const Index at = (((line * width) + column) * channels) + channel;
        store(output + at, best, extent);
        store(reinterpret_cast<float*>(indices + at), reinterpret_cast<Vector>(where), extent);
      });
    }
  }
}

}  // namespace millrace::kernels::MILLRACE_TARGET
