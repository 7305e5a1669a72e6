#pragma once

// Batch norm reads its images twice in each direction: once for sums, and once to map each pixel.
// A residual and an activation come along in those passes.

#include "runtime/kernels/microkernels.h"

namespace millrace::kernels {

/// Either pointer may be null.
struct RunningStatistics {
  float* mean = nullptr;
  float* variance = nullptr;
  double momentum = 0;
};

void take_statistics(Pixels pixels, const float* x, double epsilon,
                     const RunningStatistics& running, float* mean, float* inverse_deviation);

void invert_deviations(Index channels, const float* variance, double epsilon,
                       float* inverse_deviation);

struct BatchNorm {
  Pixels pixels;
  const float* x;
  const float* mean;
  const float* inverse_deviation;
  // Either may be null.
  const float* weight;
  const float* bias;
  Activation activation = Activation::none;
};

/// `residual` may be null.
void normalize(const BatchNorm& norm, const float* residual, float* y);

/// Those with a null pointer are left out.
struct BatchNormGradients {
  float* of_input = nullptr;
  Output of_weight{};
  Output of_bias{};
  /// The gradient before the activation, which a residual gets too.
  float* of_residual = nullptr;
};

/// For statistics that came from the batch. After a residual, the activation must be a ReLU, with
/// its result in `activated` and with `of_residual` wanted. Otherwise both are null.
void normalize_backward(const BatchNorm& norm, const float* gradient, const float* activated,
                        const BatchNormGradients& results);

/// For each channel, `scale` times the sum over the pixels.
void sum_pixels(Pixels pixels, const float* x, double scale, const Output& sums);

}  // namespace millrace::kernels
