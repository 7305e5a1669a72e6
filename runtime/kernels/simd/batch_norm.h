#pragma once

#include <utility>

#include "runtime/kernels/simd/activations.h"

namespace millrace::kernels::MILLRACE_TARGET {

/// A vector's worth of floats, in double.
struct Doubles {
  using Half [[gnu::vector_size(sizeof(Vector)), gnu::aligned(sizeof(double))]] = double;

  Half low{};
  Half high{};

  MILLRACE_INLINE static Doubles of(Vector floats) {
    using Both [[gnu::vector_size(2 * sizeof(Vector))]] = double;
    const Both both = __builtin_convertvector(floats, Both);
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return Doubles{__builtin_shufflevector(both, both, Lane...),
                     __builtin_shufflevector(both, both, (Lane + (kLanes / 2))...)};
    }(std::make_integer_sequence<int, kLanes / 2>());
  }

  MILLRACE_INLINE void add_to(double* totals) const {
    *reinterpret_cast<Half*>(totals) += low;
    *reinterpret_cast<Half*>(totals + (kLanes / 2)) += high;
  }
};

/// The offsets of one vector of channels in some pixels.
struct Column {
  Index begin;
  Index end;
  Index step;
};

/// Calls `visit(channel, column, extent)`, which can keep that vector's numbers in registers. A
/// column has so few pixels that memory is read almost in order.
template <class Visit>
MILLRACE_INLINE void for_each_column(Pixels pixels, const Visit& visit) {
  const Index channels = pixels.channels;
  const Index at_once = channels <= 64 ? 16 : 8;
  for (Index first = 0; first < pixels.count; first += at_once) {
    const Index end = std::min(first + at_once, pixels.count) * channels;
    for_each_vector(channels, [&](Index channel, auto extent) __attribute__((always_inline)) {
      visit(channel, Column{(first * channels) + channel, end, channels}, extent);
    });
  }
}

inline void sum_moments(Pixels pixels, const float* x, const float* origin, ChannelSums sums) {
  for_each_column(pixels, [=](Index channel, Column column, auto extent) {
    const Doubles zero = Doubles::of(load(origin + channel, extent));
    Doubles first;
    Doubles second;
    for (Index at = column.begin; at < column.end; at += column.step) {
      const Doubles value = Doubles::of(load(x + at, extent));
      const Doubles distance{value.low - zero.low, value.high - zero.high};
      first = {first.low + distance.low, first.high + distance.high};
      second = {second.low + (distance.low * distance.low),
                second.high + (distance.high * distance.high)};
    }
    first.add_to(sums.first + channel);
    second.add_to(sums.second + channel);
  });
}

inline void sum_pixels(Pixels pixels, const float* x, double* sums) {
  for_each_column(pixels, [=](Index channel, Column column, auto extent) {
    Vector sum{};
    for (Index at = column.begin; at < column.end; at += column.step) {
      sum += load(x + at, extent);
    }
    Doubles::of(sum).add_to(sums + channel);
  });
}

/// A Normalization's numbers for one vector of channels.
struct Coefficients {
  Vector mean;
  Vector slope;
  Vector shift;

  template <class Extent>
  MILLRACE_INLINE Coefficients(const Normalization& all, Index channel, Extent extent)
      : mean(load(all.mean + channel, extent)),
        slope(load(all.slope + channel, extent)),
        shift(load(all.shift + channel, extent)) {}

  [[nodiscard]] MILLRACE_INLINE Vector normalized(Vector centred) const {
    return fma(centred, slope, shift);
  }
};

inline void normalize(Pixels pixels, const Normalization& shared, const float* x,
                      const float* residual, float* y) {
  with_activator(shared.activation, [&](auto activator) {
    for_each_column(pixels, [=, all = shared](Index channel, Column column, auto extent) {
      const Coefficients own(all, channel, extent);
      for (Index at = column.begin; at < column.end; at += column.step) {
        const Vector value = own.normalized(load(x + at, extent) - own.mean);
        store(y + at,
              activator.forward(residual != nullptr ? value + load(residual + at, extent) : value),
              extent);
      }
    });
  });
}

inline void sum_gradient_moments(Pixels pixels, const ActivationGradient& shared, ChannelSums sums,
                                 float* g) {
  with_activator(shared.of.activation, [&](auto activator) {
    for_each_column(pixels, [=, from = shared](Index channel, Column column, auto extent) {
      const Coefficients own(from.of, channel, extent);
      Vector first{};
      Vector second{};
      for (Index at = column.begin; at < column.end; at += column.step) {
        const Vector centred = load(from.x + at, extent) - own.mean;
        const Vector gradient =
            activator.backward(load(from.gradient + at, extent),
                               from.activated != nullptr ? load(from.activated + at, extent)
                                                         : own.normalized(centred));
        if (g != nullptr) {
          store(g + at, gradient, extent);
        }
        first += gradient;
        second = fma(gradient, centred, second);
      }
      Doubles::of(first).add_to(sums.first + channel);
      Doubles::of(second).add_to(sums.second + channel);
    });
  });
}

inline void normalize_backward(Pixels pixels, const ActivationGradient& shared, const float* gains,
                               const float* offsets, float* result) {
  with_activator(shared.of.activation, [&](auto activator) {
    for_each_column(pixels, [=, from = shared](Index channel, Column column, auto extent) {
      const Coefficients own(from.of, channel, extent);
      const Vector gain = load(gains + channel, extent);
      const Vector offset = load(offsets + channel, extent);
      for (Index at = column.begin; at < column.end; at += column.step) {
        const Vector centred = load(from.x + at, extent) - own.mean;
        const Vector gradient =
            activator.backward(load(from.gradient + at, extent), own.normalized(centred));
        store(result + at, fma(gradient, own.slope, fma(centred, gain, offset)), extent);
      }
    });
  });
}

}  // namespace millrace::kernels::MILLRACE_TARGET
