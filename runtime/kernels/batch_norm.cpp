#include "runtime/kernels/batch_norm.h"

#include <cmath>

#include "runtime/kernels/parallel.h"

namespace millrace::kernels {
namespace {

/// Gives each thread some pixels, and the offset of the first.
template <class Work>
void share_pixels(Pixels pixels, Index threads, Index thread, const Work& work) {
  const Range own = Range{0, pixels.count}.part(thread, threads);
  work(Pixels{own.size(), pixels.channels}, own.begin * pixels.channels);
}

Index threads_over(Pixels pixels) { return threads_for(pixels.count * pixels.channels / 4); }

template <class Work>
void map_pixels(Pixels pixels, const Work& work) {
  const Index threads = threads_over(pixels);
  in_parallel(threads, [&](Index thread) { share_pixels(pixels, threads, thread, work); });
}

/// The result lasts until the next call.
template <class Work>
ChannelSums sum_over_pixels(Pixels pixels, const Work& work) {
  thread_local Scratch<double> scratch;
  const Index room = divide_up(pixels.channels, kPanelWidth) * kPanelWidth;
  const std::span total(scratch.reserve(2 * room), 2 * room);
  const Index threads = threads_over(pixels);
  sum_in_parallel(threads, total, [&](Index thread, double* sums) {
    std::fill_n(sums, 2 * room, 0);
    share_pixels(pixels, threads, thread,
                 [&](Pixels own, Index at) { work(own, at, ChannelSums{sums, sums + room}); });
  });
  return {total.data(), total.data() + room};
}

template <class Float>
Float* advanced(Float* pointer, Index offset) {
  return pointer != nullptr ? pointer + offset : nullptr;
}

void put(const Output& output, Index count, const double* values, double scale = 1) {
  for (Index i = 0; output.data != nullptr && i < count; ++i) {
    output.data[i] =
        static_cast<float>(values[i] * scale) + (output.accumulate ? output.data[i] : 0);
  }
}

/// It lasts until the next call.
Normalization normalization_of(const BatchNorm& norm) {
  thread_local Scratch<> for_slope;
  thread_local Scratch<> for_shift;
  const Index channels = norm.pixels.channels;
  float* const slope = for_slope.reserve(channels);
  const Operand inverse{norm.inverse_deviation, 0, false};
  microkernels().map({norm.weight != nullptr ? Function::multiply : Function::copy}, 1, channels,
                     inverse, norm.weight != nullptr ? Operand{norm.weight, 0, false} : inverse,
                     slope, 0);
  return {norm.mean, slope, norm.bias != nullptr ? norm.bias : for_shift.zeros(channels),
          norm.activation};
}

void move_towards(float* running, Index channel, double batch, double momentum) {
  if (running != nullptr) {
    running[channel] = static_cast<float>((momentum * batch) + ((1 - momentum) * running[channel]));
  }
}

}  // namespace

void take_statistics(Pixels pixels, const float* x, double epsilon,
                     const RunningStatistics& running, float* mean, float* inverse_deviation) {
  const ChannelSums sums = sum_over_pixels(pixels, [&](Pixels own, Index at, ChannelSums into) {
    microkernels().sum_moments(own, x + at, /*origin=*/x, into);
  });
  const auto count = static_cast<double>(pixels.count);
  const double share = 1 / count;
  const double unbiased = count / (count - 1);
  for (Index c = 0; c < pixels.channels; ++c) {
    const double shift = sums.first[c] * share;
    const double variance = (sums.second[c] * share) - (shift * shift);
    mean[c] = static_cast<float>(x[c] + shift);
    inverse_deviation[c] = static_cast<float>(1 / std::sqrt(variance + epsilon));
    move_towards(running.mean, c, x[c] + shift, running.momentum);
    move_towards(running.variance, c, variance * unbiased, running.momentum);
  }
}

void invert_deviations(Index channels, const float* variance, double epsilon,
                       float* inverse_deviation) {
  for (Index c = 0; c < channels; ++c) {
    inverse_deviation[c] = static_cast<float>(1 / std::sqrt(variance[c] + epsilon));
  }
}

void normalize(const BatchNorm& norm, const float* residual, float* y) {
  const Normalization normalization = normalization_of(norm);
  map_pixels(norm.pixels, [&](Pixels own, Index at) {
    microkernels().normalize(own, normalization, norm.x + at, advanced(residual, at), y + at);
  });
}

void normalize_backward(const BatchNorm& norm, const float* gradient, const float* activated,
                        const BatchNormGradients& results) {
  Normalization normalization = normalization_of(norm);
  const auto [of_bias, of_weight] =
      sum_over_pixels(norm.pixels, [&](Pixels own, Index at, ChannelSums into) {
        microkernels().sum_gradient_moments(
            own, {normalization, norm.x + at, gradient + at, advanced(activated, at)}, into,
            advanced(results.of_residual, at));
      });

  thread_local Scratch<> scratch;
  const Index channels = norm.pixels.channels;
  float* const gain = scratch.reserve(2 * channels);
  float* const offset = gain + channels;
  const double share = 1 / static_cast<double>(norm.pixels.count);
  for (Index c = 0; c < channels; ++c) {
    const double inverse = norm.inverse_deviation[c];
    of_weight[c] *= inverse;
    gain[c] = static_cast<float>(-of_weight[c] * share * inverse * normalization.slope[c]);
    offset[c] = static_cast<float>(-of_bias[c] * share * normalization.slope[c]);
  }
  put(results.of_weight, channels, of_weight);
  put(results.of_bias, channels, of_bias);
  if (results.of_input == nullptr) {
    return;
  }
  if (results.of_residual != nullptr) {
    gradient = results.of_residual;
    normalization.activation = Activation::none;
  }
  map_pixels(norm.pixels, [&](Pixels own, Index at) {
    microkernels().normalize_backward(own, {normalization, norm.x + at, gradient + at, nullptr},
                                      gain, offset, results.of_input + at);
  });
}

void sum_pixels(Pixels pixels, const float* x, double scale, const Output& sums) {
  const ChannelSums totals = sum_over_pixels(pixels, [&](Pixels own, Index at, ChannelSums into) {
    microkernels().sum_pixels(own, x + at, into.first);
  });
  put(sums, pixels.channels, totals.first, scale);
}

}  // namespace millrace::kernels
