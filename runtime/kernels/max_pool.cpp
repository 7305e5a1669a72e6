#include "runtime/kernels/max_pool.h"

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/parallel.h"

namespace millrace::kernels {

void max_pool(const Geometry& g, const float* input, float* output, std::int32_t* indices) {
  const Range lines{0, g.images * g.y.output()};
  const Index threads = threads_for(g.output_pixels() * g.channels * g.taps() / 2);
  in_parallel(threads, [&](Index thread) {
    microkernels().max_pool(g, lines.part(thread, threads), input, output, indices);
  });
}

void max_pool_backward(const Geometry& g, const float* output_gradient, const std::int32_t* indices,
                       float* input_gradient) {
  const Index channels = g.channels;
  const Index inputs = g.y.input * g.x.input * channels;
  const Index outputs = g.y.output() * g.x.output() * channels;
  const Index threads = threads_for(2 * g.images * outputs);
  in_parallel(threads, [&](Index thread) {
    const Range images = Range{0, g.images}.part(thread, threads);
    for (Index image = images.begin; image < images.end; ++image) {
      float* const sums = input_gradient + (image * inputs);
      std::fill_n(sums, inputs, 0);
      for (Index pixel = image * outputs; pixel < (image + 1) * outputs; pixel += channels) {
        for (Index c = 0; c < channels; ++c) {
          sums[(indices[pixel + c] * channels) + c] += output_gradient[pixel + c];
        }
      }
    }
  });
}

}  // namespace millrace::kernels
