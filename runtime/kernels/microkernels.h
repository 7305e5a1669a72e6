#pragma once

// The innermost loops of the CPU kernels, which run on one thread. simd/ has their source, which is
// compiled once for each instruction set.

#include <array>
#include <cstdint>

#include "runtime/kernels/geometry.h"
#include "runtime/kernels/product.h"

namespace millrace::kernels {

/// Dense channels-last images, as one matrix.
struct Pixels {
  Index count;
  Index channels;
};

enum class Activation : std::uint8_t { none, relu, relu6, hardswish };

/// For each channel, (x - mean) slope + shift, and then the activation. Folding the mean into the
/// shift would lose the digits of values far from zero.
struct Normalization {
  const float* mean;
  const float* slope;
  const float* shift;
  Activation activation;
};

/// The gradient of a normalization's result, which has yet to go back through the activation.
struct ActivationGradient {
  Normalization of;
  const float* x;
  const float* gradient;
  /// The result of a ReLU after a residual. If null, the activation's input follows from `x`.
  const float* activated;
};

/// Two sums over the pixels, for each channel. Both arrays have room for whole panels.
struct ChannelSums {
  double* first;
  double* second;
};

enum class Function : std::uint8_t {
  // Of a.
  copy,
  clamp,
  hardsigmoid,
  hardswish,
  cube,
  // Of a and b.
  add,
  multiply,
  divide,
  // Of a gradient a, and of the input or result b of the forward pass.
  clamp_backward,
  hardsigmoid_backward,
  hardswish_backward,
  tanh_backward,
};

struct Formula {
  Function function = Function::copy;
  /// The factor on b in a sum.
  float alpha = 1;
  // The bounds of a clamp. NaN is no bound.
  float low = 0;
  float high = 0;
};

/// A matrix whose rows have adjacent elements, or else repeat their first one.
struct Operand {
  const float* data;
  Index row_step;
  bool repeats;
};

/// Winograd's algorithm makes each square patch of a convolution's output from a window of the
/// input that is two pixels larger, by way of as many points as the window has pixels.
struct Winograd {
  /// A matrix for each point, with a row for each patch.
  struct Points {
    float* data;
    Index step;
  };
  /// The most channels that an image may have.
  static constexpr Index kMostChannels = 512;

  /// The side of a patch.
  Index side;

  // Patches are numbered line by line through all images.
  void (*transform_input)(const Geometry&, Range patches, const float* input, Points to);
  void (*transform_gradient)(const Geometry&, Range patches, const float* gradient, Points to);
  /// False if a result is not finite.
  bool (*restore_output)(const Geometry&, Range patches, Points from, const Epilogue&, float* to);

  // Each of the nine taps has `length` adjacent numbers.
  void (*transform_weight)(const float* taps, Index tap_step, Index length, Points to);
  void (*restore_weight)(Points from, Index length, bool accumulate, float* taps);
};

/// One step of Adam, AdamW or SGD on one parameter.
struct OptimizerStep {
  Index count = 0;
  float* weight = nullptr;
  const float* gradient = nullptr;
  /// Adam's average gradient, or SGD's momentum. Null for SGD without one.
  float* first_moment = nullptr;
  /// Null for SGD.
  float* second_moment = nullptr;

  /// Unless null, gets new + lookahead (new - old), of the weight.
  float* predicted = nullptr;
  float lookahead = 0;
  /// If true, only `predicted` is written.
  bool is_trial = false;
  float gradient_scale = 1;

  /// For Adam, with the first moment's bias correction.
  float rate = 0;
  /// The share of the weight that is added to the gradient.
  float weight_decay = 0;
  /// AdamW's factor on the weight.
  float shrinkage = 1;
  float momentum = 0;
  bool nesterov = false;
  // Adam's. The first two are 1 - beta.
  float first_share = 0;
  float second_share = 0;
  float beta2 = 0;
  /// The factor on the second moment's root that corrects its bias.
  float correction = 1;
  float epsilon = 0;
};

struct Microkernels {
  /// The floats in a vector.
  Index lanes;
  /// The sums that a product keeps in registers.
  Index tile_size;

  void (*multiply)(const Product&, const Rows&);
  /// `count` products of one run each, of evenly spaced rows, and without an epilogue. Each one's
  /// A, B and C come `steps` after those of the one before.
  void (*multiply_many)(const Product&, const Rows&, Index count, std::array<Index, 3> steps);
  /// For a depthwise convolution. Each run is one term: a stretch of A's row times a row of B,
  /// column by column.
  void (*multiply_by_column)(const Product&, std::span<const Row>);
  /// The reverse: adds the products of such stretches with C's rows, which it only reads, to `b`.
  void (*correlate_by_column)(std::span<const Run>, std::span<const Row>, Index columns, float* b);

  /// Copies a matrix into panels, and fills the last one up with zeros.
  void (*copy_to_panels)(const float* from, Index stride, Index rows, Index columns, float* to,
                         Index panel_step);
  /// `rows` and `columns` are those of `from`.
  void (*transpose)(const float* from, Index stride, Index rows, Index columns, float* to,
                    Index to_stride);

  /// F(2 x 2, 3 x 3) and F(4 x 4, 3 x 3).
  std::array<Winograd, 2> winograd;

  /// Adds up x - origin, and its square. All arithmetic is in double, so with any of the pixels as
  /// the origin, one pass gives a variance however large the mean is.
  void (*sum_moments)(Pixels, const float* x, const float* origin, ChannelSums);
  /// Adds to `sums`, which has room for whole panels.
  void (*sum_pixels)(Pixels, const float* x, double* sums);
  /// Unless null, `residual` is added before the activation.
  void (*normalize)(Pixels, const Normalization&, const float* x, const float* residual, float* y);
  /// With g the gradient before the activation, adds up g and g (x - mean). Unless null, `g` gets
  /// it.
  void (*sum_gradient_moments)(Pixels, const ActivationGradient&, ChannelSums, float* g);
  /// For each channel, g slope + (x - mean) gain + offset. It takes no `activated`.
  void (*normalize_backward)(Pixels, const ActivationGradient&, const float* gain,
                             const float* offset, float* result);

  /// Over some of the output's lines, counted through all images. `indices` gets the number of each
  /// winning pixel in its image. As in libtorch, the first of equal values wins, and the last NaN.
  void (*max_pool)(const Geometry&, Range lines, const float* input, float* output,
                   std::int32_t* indices);

  void (*map)(const Formula&, Index rows, Index columns, Operand a, Operand b, float* result,
              Index row_step);

  void (*step_optimizer)(const OptimizerStep&);
};

/// Whether this CPU has an instruction set that they are compiled for.
bool has_microkernels();

/// The widest that suit this CPU.
const Microkernels& microkernels();

/// Lets tests run another vector width. Null restores the usual one. No kernel may be running.
void use_microkernels(const Microkernels* others);

}  // namespace millrace::kernels
