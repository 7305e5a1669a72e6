#pragma once

// The transforms of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (arXiv
// 1509.09308). Each is a small matrix, applied along both axes of a square.

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/simd/vector.h"

namespace millrace::kernels::MILLRACE_TARGET {

template <int Size>
struct Vectors {
  Vector values[Size];

  MILLRACE_INLINE Vector operator[](int index) const { return values[index]; }
};

/// F(2, 3), which interpolates at 0, 1, -1 and infinity. `from_gradient` is the transpose of
/// `to_image`, and `to_weight` that of `from_weight`.
struct SmallPatches {
  static constexpr int kSide = 2;

  MILLRACE_INLINE static Vectors<4> from_image(const Vectors<4>& d) {
    return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
  }
  MILLRACE_INLINE static Vectors<4> from_weight(const Vectors<3>& g) {
    return {g[0], (g[0] + g[2] + g[1]) * 0.5F, (g[0] + g[2] - g[1]) * 0.5F, g[2]};
  }
  MILLRACE_INLINE static Vectors<2> to_image(const Vectors<4>& m) {
    return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
  }
  MILLRACE_INLINE static Vectors<4> from_gradient(const Vectors<2>& y) {
    return {y[0], y[0] + y[1], y[0] - y[1], -y[1]};
  }
  MILLRACE_INLINE static Vectors<3> to_weight(const Vectors<4>& u) {
    const Vector middle = (u[1] + u[2]) * 0.5F;
    return {u[0] + middle, (u[1] - u[2]) * 0.5F, middle + u[3]};
  }
};

/// F(4, 3), which interpolates at 0, a, -a, b, -b and infinity. With b = 1 / a it rounds several
/// times less than with the paper's 1 and 2.
struct LargePatches {
  static constexpr int kSide = 4;
  static constexpr double kB = 1.5;
  static constexpr double kA = 1 / kB;
  static constexpr double kA2 = kA * kA;
  static constexpr double kB2 = kB * kB;
  // One over the product of a point's distances to the others.
  static constexpr double kOfA = 1 / (2 * kA2 * (kA2 - kB2));
  static constexpr double kOfB = 1 / (2 * kB2 * (kB2 - kA2));

  MILLRACE_INLINE static Vectors<6> from_image(const Vectors<6>& d) {
    const Vector even_a = fma(-kB2, d[2], d[4]);
    const Vector odd_a = fma(-kB2, d[1], d[3]);
    const Vector even_b = fma(-kA2, d[2], d[4]);
    const Vector odd_b = fma(-kA2, d[1], d[3]);
    return {fma(-kA2 - kB2, d[2], d[0] + d[4]),
            fma(kA, odd_a, even_a),
            fma(-kA, odd_a, even_a),
            fma(kB, odd_b, even_b),
            fma(-kB, odd_b, even_b),
            fma(-kA2 - kB2, d[3], d[1] + d[5])};
  }
  MILLRACE_INLINE static Vectors<6> from_weight(const Vectors<3>& g) {
    const Vector even_a = fma(kOfA * kA2, g[2], splat(kOfA) * g[0]);
    const Vector even_b = fma(kOfB * kB2, g[2], splat(kOfB) * g[0]);
    return {g[0],
            fma(kOfA * kA, g[1], even_a),
            fma(-kOfA * kA, g[1], even_a),
            fma(kOfB * kB, g[1], even_b),
            fma(-kOfB * kB, g[1], even_b),
            g[2]};
  }
  MILLRACE_INLINE static Vectors<4> to_image(const Vectors<6>& m) {
    const Vector even_a = m[1] + m[2];
    const Vector odd_a = m[1] - m[2];
    const Vector even_b = m[3] + m[4];
    const Vector odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, fma(kA, odd_a, splat(kB) * odd_b),
            fma(kA2, even_a, splat(kB2) * even_b),
            fma(kA2 * kA, odd_a, fma(kB2 * kB, odd_b, m[5]))};
  }
  MILLRACE_INLINE static Vectors<6> from_gradient(const Vectors<4>& y) {
    const Vector even_a = fma(kA2, y[2], y[0]);
    const Vector odd_a = fma(kA2, y[3], y[1]);
    const Vector even_b = fma(kB2, y[2], y[0]);
    const Vector odd_b = fma(kB2, y[3], y[1]);
    return {y[0],
            fma(kA, odd_a, even_a),
            fma(-kA, odd_a, even_a),
            fma(kB, odd_b, even_b),
            fma(-kB, odd_b, even_b),
            y[3]};
  }
  MILLRACE_INLINE static Vectors<3> to_weight(const Vectors<6>& u) {
    const Vector even_a = u[1] + u[2];
    const Vector even_b = u[3] + u[4];
    return {fma(kOfA, even_a, fma(kOfB, even_b, u[0])),
            fma(kOfA * kA, u[1] - u[2], splat(kOfB * kB) * (u[3] - u[4])),
            fma(kOfA * kA2, even_a, fma(kOfB * kB2, even_b, u[5]))};
  }
};

/// Applies `Matrix` to the square that `read(y, x)` gives, and calls `write(y, x, result)`.
template <int From, int To, Vectors<To> (*Matrix)(const Vectors<From>&), class Read, class Write>
MILLRACE_INLINE void transform(const Read& read, const Write& write) {
  Vectors<From> halfway[To];
  MILLRACE_UNROLL
  for (int x = 0; x < From; ++x) {
    Vectors<From> column;
    MILLRACE_UNROLL
    for (int y = 0; y < From; ++y) {
      column.values[y] = read(y, x);
    }
    const Vectors<To> transformed = Matrix(column);
    MILLRACE_UNROLL
    for (int y = 0; y < To; ++y) {
      halfway[y].values[x] = transformed[y];
    }
  }
  MILLRACE_UNROLL
  for (int y = 0; y < To; ++y) {
    const Vectors<To> row = Matrix(halfway[y]);
    MILLRACE_UNROLL
    for (int x = 0; x < To; ++x) {
      write(y, x, row[x]);
    }
  }
}

/// Walks through the numbers that the points have in one place. A compiler would otherwise keep an
/// address for each point, far more than it has registers.
struct PointCursor {
  float* next;
  Index step;

  MILLRACE_INLINE float* advance() {
    float* const point = next;
    next += step;
    asm("" : "+r"(next));
    return point;
  }
};

/// Where the pixels of a square lie in dense images. Those outside the image have no place.
template <int Side>
struct Square {
  Index height;
  Index width;
  Index channels;
  Index image;
  Index top;
  Index left;

  [[nodiscard]] bool is_inside() const {
    return top >= 0 && left >= 0 && top + Side <= height && left + Side <= width;
  }
  [[nodiscard]] bool has(Index y, Index x) const {
    return Range{0, height}.contains(top + y) && Range{0, width}.contains(left + x);
  }
  [[nodiscard]] Index offset(Index y, Index x) const {
    return ((((image * height) + top + y) * width) + left + x) * channels;
  }
};

template <class Patches>
struct Transforms {
  static constexpr int kSide = Patches::kSide;
  static constexpr int kWindow = kSide + 2;
  using Points = Winograd::Points;

  /// Calls `visit` with each patch's square in the output, and its number within `patches`.
  template <class Visit>
  MILLRACE_INLINE static void for_each_patch(const Geometry& g, Range patches, const Visit& visit) {
    Square<kSide> at{.height = g.y.output(), .width = g.x.output(), .channels = g.filters};
    const Index across = divide_up(at.width, kSide);
    const Index down = divide_up(at.height, kSide);
    at.image = patches.begin / (across * down);
    at.top = patches.begin / across % down * kSide;
    at.left = patches.begin % across * kSide;
    for (Index row = 0; row < patches.size(); ++row) {
      visit(at, row);
      if (at.left += kSide; at.left >= at.width) {
        at.left = 0;
        if (at.top += kSide; at.top >= at.height) {
          at.top = 0;
          ++at.image;
        }
      }
    }
  }

  template <int Side, Vectors<kWindow> (*Matrix)(const Vectors<Side>&)>
  MILLRACE_INLINE static void transform_square(const Square<Side>& square, const float* images,
                                               float* points, Index step) {
    alignas(64) static constexpr float kZeros[Winograd::kMostChannels]{};
    const float* pixels[Side][Side];
    const bool is_inside = square.is_inside();
    for (int y = 0; y < Side; ++y) {
      MILLRACE_UNROLL
      for (int x = 0; x < Side; ++x) {
        pixels[y][x] = is_inside || square.has(y, x) ? images + square.offset(y, x) : kZeros;
      }
    }
    for (Index channel = 0; channel < square.channels; channel += kLanes) {
      PointCursor to{points + channel, step};
      transform<Side, kWindow, Matrix>(
          [&](int y, int x) { return load(pixels[y][x] + channel); },
          [&](int /*y*/, int /*x*/, Vector point) { store(to.advance(), point); });
    }
  }

  static void transform_input(const Geometry& g, Range patches, const float* input, Points to) {
    for_each_patch(g, patches, [&](const Square<kSide>& patch, Index row) {
      const Square<kWindow> window{g.y.input,
                                   g.x.input,
                                   g.channels,
                                   patch.image,
                                   patch.top - g.y.padding,
                                   patch.left - g.x.padding};
      transform_square<kWindow, Patches::from_image>(window, input, to.data + (row * g.channels),
                                                     to.step);
    });
  }

  static void transform_gradient(const Geometry& g, Range patches, const float* gradient,
                                 Points to) {
    for_each_patch(g, patches, [&](const Square<kSide>& patch, Index row) {
      transform_square<kSide, Patches::from_gradient>(patch, gradient, to.data + (row * g.filters),
                                                      to.step);
    });
  }

  /// Transforms `length` squares of points back, and calls `write(y, x, offset, result)`.
  template <int Side, Vectors<Side> (*Matrix)(const Vectors<kWindow>&), class Write>
  MILLRACE_INLINE static void restore(Points from, Index length, const Write& write) {
    for (Index at = 0; at < length; at += kLanes) {
      // The cursor goes row by row and `transform` column by column, so its axes are exchanged.
      PointCursor points{from.data + at, from.step};
      transform<kWindow, Side, Matrix>(
          [&](int /*x*/, int /*y*/) { return load(points.advance()); },
          [&](int x, int y, Vector value)
              __attribute__((always_inline)) { write(y, x, at, value); });
    }
  }

  static bool restore_output(const Geometry& g, Range patches, Points from,
                             const Epilogue& epilogue, float* output) {
    const bool is_plain = epilogue.bias == nullptr && epilogue.addend == nullptr && !epilogue.relu;
    // Each number in a window reaches one of its patch's corners.
    Vector zero_if_finite{};
    for_each_patch(
        g, patches, [&](const Square<kSide>& patch, Index row) __attribute__((always_inline)) {
          const bool is_inside = patch.is_inside();
          const Index corner = patch.offset(0, 0);
          const Index across = patch.channels;
          const Index down = patch.width * across;
          const auto restore_with = [&](const auto& finish) __attribute__((always_inline)) {
            restore<kSide, Patches::to_image>(
                {from.data + (row * across), from.step}, across,
                [&](int y, int x, Index filter, Vector value) __attribute__((always_inline)) {
                  if (y % (kSide - 1) == 0 && x % (kSide - 1) == 0) {
                    zero_if_finite = fma(0, value, zero_if_finite);
                  }
                  finish(y, x, filter, corner + filter + (y * down) + (x * across), value);
                });
          };
          if (is_plain && is_inside) {
            restore_with(
                [&](int, int, Index, Index at, Vector value) { store(output + at, value); });
            return;
          }
          restore_with([&](int y, int x, Index filter, Index at,
                           Vector value) __attribute__((always_inline)) {
            if (is_inside || patch.has(y, x)) {
              value = epilogue.bias != nullptr ? value + load(epilogue.bias + filter) : value;
              value = epilogue.addend != nullptr ? value + load(epilogue.addend + at) : value;
              store(output + at, epilogue.relu ? at_least(value, Vector{}) : value);
            }
          });
        });
    bool is_finite = true;
    for (int lane = 0; lane < kLanes; ++lane) {
      is_finite = is_finite && zero_if_finite[lane] == 0;
    }
    return is_finite;
  }

  static void transform_weight(const float* taps, Index tap_step, Index length, Points to) {
    for (Index at = 0; at < length; at += kLanes) {
      PointCursor points{to.data + at, to.step};
      transform<3, kWindow, Patches::from_weight>(
          [&](int y, int x) { return load(taps + (((3 * y) + x) * tap_step) + at); },
          [&](int /*y*/, int /*x*/, Vector point) { store(points.advance(), point); });
    }
  }

  static void restore_weight(Points from, Index length, bool accumulate, float* taps) {
    restore<3, Patches::to_weight>(from, length, [&](int y, int x, Index at, Vector value) {
      float* const tap = taps + (((3 * y) + x) * length) + at;
      store(tap, accumulate ? load(tap) + value : value);
    });
  }

  static constexpr Winograd kTable{kSide,          transform_input,  transform_gradient,
                                   restore_output, transform_weight, restore_weight};
};

}  // namespace millrace::kernels::MILLRACE_TARGET
