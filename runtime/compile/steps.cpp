#include "runtime/compile/steps.h"

#include "runtime/compile/libtorch_step.h"
#include "runtime/kernels/batch_norm.h"
#include "runtime/kernels/convolution.h"
#include "runtime/kernels/max_pool.h"

namespace millrace::compile {
namespace {

std::vector<Address> addresses_of(const std::vector<View>& views) {
  return {views.begin(), views.end()};
}

/// With a null address.
kernels::Matrix matrix_of(const View& view) {
  const Index row_step = view.strides.end()[-2];
  const Index column_step = view.sizes.back() == 1 ? 1 : view.strides.back();
  return {nullptr, column_step != 1 && view.sizes.end()[-2] == 1 ? 1 : row_step, column_step};
}

/// Makes the step for each operation. It works out beforehand all that depends only on sizes.
class StepMaker {
 public:
  explicit StepMaker(const Node& node)
      : node_(node), in_(addresses_of(node.inputs)), out_(addresses_of(node.outputs)) {}

  Step operator()(const LibtorchCall& call) const { return libtorch_step(node_, call); }

  Step operator()(const Map& map) const {
    return [kernel = *plan_map(map.formula, node_.inputs[0], node_.inputs[1], node_.outputs[0]),
            a = in_[0], b = in_[1], result = out_[0]](const Frame& frame) {
      kernel(frame.at(a), frame.at(b), frame.at(result));
    };
  }

  Step operator()(const Increment& increment) const {
    return [increment, counter = out_[0]](const Frame& frame) {
      *frame.at<std::int64_t>(counter) += increment.amount;
    };
  }

  Step operator()(const Sum& sum) const {
    return [sum, input = in_[0], result = out_[0]](const Frame& frame) {
      const auto [count, channels] = sum.pixels;
      const kernels::Output all = frame.output(result);
      for (Index group = 0; group < sum.groups; ++group) {
        kernels::sum_pixels(sum.pixels, frame.at(input) + (group * count * channels), sum.scale,
                            {all.data + (group * channels), all.accumulate});
      }
    };
  }

  Step operator()(const MatrixProduct& product) const {
    const View& first = node_.inputs[kFirst];
    const View& second = node_.inputs[kSecond];
    const Index batches = first.dim() == 3 ? first.sizes[0] : 1;
    return [sizes = product_sizes(first, second), a = matrix_of(first), b = matrix_of(second),
            batches, a_step = first.strides[0], b_step = second.strides[0], in = in_,
            output_in = output_of(product.relu)](const Frame& frame) mutable {
      const kernels::Output all = output_in(frame);
      for (Index batch = 0; batch < batches; ++batch) {
        a.data = frame.at(in[kFirst]) + (batch * a_step);
        b.data = frame.at(in[kSecond]) + (batch * b_step);
        const Index offset = batch * sizes.rows * sizes.columns;
        kernels::Output output = all;
        output.data += offset;
        output.epilogue.addend += all.epilogue.addend != nullptr ? offset : 0;
        kernels::multiply_matrices(sizes, a, b, output, sizes.columns);
      }
    };
  }

  Step operator()(const Convolution& convolution) const {
    return [kernel = kernels::plan_convolution(convolution.geometry, convolution.pass,
                                               /*allows_large_patches=*/true),
            in = in_, output_in = output_of(convolution.relu)](const Frame& frame) {
      kernel(frame.at(in[kFirst]), frame.at(in[kSecond]), output_in(frame));
    };
  }

  Step operator()(const Statistics& statistics) const {
    return [statistics, images = in_[0], out = out_](const Frame& frame) {
      kernels::take_statistics(statistics.pixels, frame.at(images), statistics.epsilon,
                               {frame.at(out[2]), frame.at(out[3]), statistics.momentum},
                               frame.at(out[0]), frame.at(out[1]));
    };
  }

  Step operator()(const InverseDeviation& inverse) const {
    return [inverse, channels = node_.inputs[0].numel(), variance = in_[0],
            result = out_[0]](const Frame& frame) {
      kernels::invert_deviations(channels, frame.at(variance), inverse.epsilon, frame.at(result));
    };
  }

  Step operator()(const Normalize& norm) const {
    return [norm, in = in_, result = out_[0]](const Frame& frame) {
      kernels::normalize(batch_norm_in(frame, norm, in), frame.at(in[Normalize::kResidual]),
                         frame.at(result));
    };
  }

  Step operator()(const NormalizeBackward& norm) const {
    using Backward = NormalizeBackward;
    return [norm, in = in_, out = out_](const Frame& frame) {
      kernels::normalize_backward(
          batch_norm_in(frame, norm, in), frame.at(in[Backward::kGradient]),
          frame.at(in[Backward::kActivated]),
          {frame.at(out[Backward::kOfImages]), frame.output(out[Backward::kOfWeight]),
           frame.output(out[Backward::kOfBias]), frame.at(out[Backward::kOfResidual])});
    };
  }

  Step operator()(const MaxPool& pool) const {
    return [pool, images = in_[0], out = out_](const Frame& frame) {
      kernels::max_pool(pool.geometry, frame.at(images), frame.at(out[0]),
                        frame.at<std::int32_t>(out[1]));
    };
  }

  Step operator()(const MaxPoolBackward& pool) const {
    return [pool, in = in_, result = out_[0]](const Frame& frame) {
      kernels::max_pool_backward(pool.geometry, frame.at(in[0]), frame.at<std::int32_t>(in[1]),
                                 frame.at(result));
    };
  }

  /// The forward pass has checked the indices.
  Step operator()(const EmbeddingBackward& embedding) const {
    return [embedding, count = node_.inputs[1].numel(), rows = node_.outputs[0].sizes[0],
            width = node_.outputs[0].sizes[1], in = in_, result = out_[0]](const Frame& frame) {
      const kernels::Output sums = frame.output(result);
      if (!sums.accumulate) {
        std::fill_n(sums.data, rows * width, 0);
      }
      for (Index i = 0; i < count; ++i) {
        if (const Index row = frame.at<std::int64_t>(in[1])[i]; row != embedding.padding_index) {
          float* const sum = sums.data + (row * width);
          kernels::microkernels().map({kernels::Function::add}, 1, width, {sum, 0, false},
                                      {frame.at(in[0]) + (i * width), 0, false}, sum, 0);
        }
      }
    };
  }

  Step operator()(Accumulate /*accumulate*/) const {
    return [gradient = TensorAtView(node_.inputs[0]), sum = out_[0]](const Frame& frame) {
      const auto [total, has_terms] = frame.sums->open(frame.buffers[sum.buffer].index);
      has_terms ? total.add_(gradient.in(frame)) : total.copy_(gradient.in(frame));
    };
  }

  Step operator()(AccumulateProduct /*accumulate*/) const {
    return [a = TensorAtView(node_.inputs[0]), b = TensorAtView(node_.inputs[1]),
            sum = node_.outputs[0]](const Frame& frame) {
      const auto [total, has_terms] = frame.sums->open(frame.buffers[sum.buffer].index);
      // With a factor of 0, stale numbers are not read.
      total.as_strided(sum.sizes, sum.strides).addmm_(a.in(frame), b.in(frame), has_terms ? 1 : 0);
    };
  }

  Step operator()(Return /*end*/) const { return {}; }
  Step operator()(Removed /*nothing*/) const { return {}; }

 private:
  /// Gives the Output of a matrix product or a convolution in a frame.
  struct OutputInFrame {
    Address result;
    Address bias;
    Address addend;
    bool relu;

    kernels::Output operator()(const Frame& frame) const {
      kernels::Output output = frame.output(result);
      output.epilogue = {frame.at(bias), frame.at(addend), relu};
      return output;
    }
  };

  [[nodiscard]] OutputInFrame output_of(bool relu) const {
    return {out_[0], in_[kProductBias], in_[kAddend], relu};
  }

  static kernels::BatchNorm batch_norm_in(const Frame& frame, const auto& norm,
                                          const std::vector<Address>& in) {
    return {norm.pixels,           frame.at(in[kImages]),
            frame.at(in[kMean]),   frame.at(in[kInverseDeviation]),
            frame.at(in[kWeight]), frame.at(in[kBias]),
            norm.activation};
  }

  const Node& node_;
  std::vector<Address> in_;
  std::vector<Address> out_;
};

}  // namespace

Step step_for(const Node& node) { return std::visit(StepMaker(node), node.operation); }

std::optional<kernels::Elementwise> plan_map(const kernels::Formula& formula, const View& a,
                                             const View& b, const View& result) {
  return kernels::Elementwise::plan(formula, result.sizes, a.strides, b.strides, result.strides);
}

bool has_matrices(const View& view) {
  const kernels::Matrix matrix = matrix_of(view);
  return matrix.row_step == 1 || matrix.column_step == 1;
}

kernels::ProductSizes product_sizes(const View& a, const View& b) {
  return {a.sizes.end()[-2], a.sizes.back(), b.sizes.back()};
}

}  // namespace millrace::compile
