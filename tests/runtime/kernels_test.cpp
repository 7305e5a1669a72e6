// millrace's CPU kernels against libtorch's, on random shapes. A failure names the seed of its
// case.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/conv_transpose2d.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/threshold_backward.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>

#include <functional>
#include <limits>
#include <thread>

#include "runtime/kernels/convolution.h"
#include "runtime/kernels/own_kernels.h"
#include "tests/support/dice.h"
#include "tests/support/vector_widths.h"

namespace millrace::test {
namespace {

/// By the threads, and the lanes of a vector.
class Kernels : public testing::TestWithParam<std::pair<int, int>> {
 protected:
  using Tensors = std::vector<at::Tensor>;
  using Function = std::function<Tensors(const Tensors&)>;

  static constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  void SetUp() override {
    if (!kernels::has_microkernels()) {
      GTEST_SKIP() << "There are no kernels for this processor";
    }
    ASSERT_TRUE(OwnKernels::available())
        << "This libtorch has taken the kernels' dispatch key; give own_kernels.cpp another";
    at::set_num_threads(GetParam().first);
  }
  void TearDown() override { at::set_num_threads(threads_before_); }

  static void for_each_seed(int cases, const std::function<void(Dice&)>& check) {
    const int first = (GetParam().first + GetParam().second) * cases;
    // The portable vectors are slow.
    for (int seed = first;
         seed < first + (GetParam().second == 0 ? cases : (cases + 2) / 3) && !HasFailure();
         ++seed) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      Dice dice(seed);
      check(dice);
    }
  }

  /// Channels-last, if it has four dimensions.
  at::Tensor noise(at::IntArrayRef sizes) {
    const at::Tensor values = at::randn(sizes, generator_);
    return sizes.size() == 4 ? values.to(at::MemoryFormat::ChannelsLast) : values;
  }

  /// Dense in either format, with gaps, or broadcast, as autograd's gradients may be.
  at::Tensor gradient_like(const at::Tensor& images, Dice& dice) {
    const at::IntArrayRef size = images.sizes();
    switch (dice.between(0, 5)) {
      case 0:
        return noise(size).contiguous();
      case 1:
        return noise({size[0], size[1] + 2, size[2], size[3]}).narrow(1, 1, size[1]);
      case 2:
        return noise({size[0], size[1], 1, 1}).expand(size);
      default:
        return noise(size);
    }
  }

  static int some_channels(Dice& dice) {
    return dice.one_in(2) ? dice.between(1, 40) : 8 * dice.between(1, dice.one_in(4) ? 20 : 4);
  }

  /// Calls `function` on copies of the arguments, whose layout is kept.
  static Tensors call(const Function& function, Tensors arguments, at::ScalarType type, bool own) {
    for (at::Tensor& argument : arguments) {
      if (argument.defined()) {
        argument = argument.to(type, /*non_blocking=*/false, /*copy=*/argument.dim() == 1);
      }
    }
    const OwnKernels kernels(own, /*even_if_slower=*/true);
    return function(arguments);
  }

  /// Expects the kernels to take `calls` calls, to repeat their bits, to give libtorch's layout,
  /// and to be about as near to float64 as libtorch's float32 is.
  static void expect_agreement(const Function& function, const Tensors& arguments, int calls = 1) {
    const Tensors exact = call(function, arguments, at::kDouble, /*own=*/false);
    const Tensors stock = call(function, arguments, at::kFloat, /*own=*/false);
    const std::int64_t calls_before = OwnKernels::calls();
    const Tensors own = call(function, arguments, at::kFloat, /*own=*/true);
    EXPECT_EQ(OwnKernels::calls() - calls_before, calls);
    const Tensors again = call(function, arguments, at::kFloat, /*own=*/true);
    for (std::size_t i = 0; i < own.size(); ++i) {
      SCOPED_TRACE("result " + std::to_string(i));
      ASSERT_EQ(own[i].defined(), stock[i].defined());
      if (own[i].defined()) {
        ASSERT_EQ(own[i].sizes(), stock[i].sizes());
        EXPECT_TRUE(own[i].is_contiguous(stock[i].suggest_memory_format()));
        EXPECT_TRUE(own[i].equal(again[i]));
        expect_as_near(own[i], stock[i], exact[i]);
      }
    }
  }

  static void expect_as_near(const at::Tensor& own, const at::Tensor& stock,
                             const at::Tensor& exact, double factor = 4) {
    if (exact.numel() > 0) {
      const auto largest = [](const at::Tensor& x) { return x.abs().max().item<double>(); };
      // libtorch may be exact by luck, so a few roundings are always allowed.
      const double rounding = std::numeric_limits<float>::epsilon() * std::max(1.0, largest(exact));
      EXPECT_LE(largest(own.sub(exact)), factor * (largest(stock.sub(exact)) + rounding));
    }
  }

  static Tensors listed(const std::tuple<at::Tensor, at::Tensor, at::Tensor>& results,
                        std::array<bool, 3> wanted = {true, true, true}) {
    const auto& [first, second, third] = results;
    return {wanted[0] ? first : at::Tensor(), wanted[1] ? second : at::Tensor(),
            wanted[2] ? third : at::Tensor()};
  }

  void check_convolution(Dice& dice, const at::Tensor& input, const at::Tensor& weight,
                         const std::vector<std::int64_t>& stride,
                         const std::vector<std::int64_t>& padding) {
    const std::int64_t groups = input.size(1) / weight.size(1);
    SCOPED_TRACE(
        c10::str(input.sizes(), " * ", weight.sizes(), ", stride ", stride, ", padding ", padding));
    const at::Tensor bias = dice.one_in(2) ? noise({weight.size(0)}) : at::Tensor();
    const Function forward = [&](const Tensors& t) {
      return Tensors{at::conv2d(t[0], t[1], t[2], stride, padding, 1, groups)};
    };
    expect_agreement(forward, {input, weight, bias});

    const std::array wanted{!dice.one_in(5), !dice.one_in(5), dice.one_in(2)};
    const Function backward = [&](const Tensors& t) {
      return listed(at::convolution_backward(t[0], t[1], t[2], weight.size(0), stride, padding, 1,
                                             false, 0, groups, wanted),
                    wanted);
    };
    expect_agreement(backward,
                     {gradient_like(forward({input, weight, bias})[0], dice), input, weight});
  }

 private:
  int threads_before_ = at::get_num_threads();
  at::Generator generator_ = at::detail::createCPUGenerator(GetParam().first);
  VectorWidth width_{GetParam().second};
};

INSTANTIATE_TEST_SUITE_P(ThreadsAndLanes, Kernels,
                         testing::Values(std::pair(1, 0), std::pair(2, 0), std::pair(1, 4),
                                         std::pair(2, 16)),
                         [](const auto& each) {
                           return c10::str(each.param.first, "_", each.param.second);
                         });

TEST_P(Kernels, ConvolveRandomShapes) {
  for_each_seed(100, [&](Dice& dice) {
    std::vector<std::int64_t> input{dice.between(1, 5), some_channels(dice)};
    std::vector<std::int64_t> weight{some_channels(dice), input[1]};
    if (dice.one_in(5)) {
      weight = {input[1], 1};
    }
    std::vector<std::int64_t> stride;
    std::vector<std::int64_t> padding;
    for (int axis = 0; axis < 2; ++axis) {
      const int taps = dice.between(1, dice.one_in(4) ? 7 : 3);
      const int pad = dice.between(0, dice.one_in(6) ? taps + 1 : taps / 2);
      input.push_back(std::max(taps - (2 * pad), dice.between(1, dice.one_in(3) ? 3 : 12)));
      weight.push_back(taps);
      stride.push_back(dice.one_in(2) ? 1 : dice.between(2, 3));
      padding.push_back(pad);
    }
    const at::Tensor images = dice.one_in(8) ? noise(input).contiguous() : noise(input);
    check_convolution(dice, images, noise(weight), stride, padding);
  });
}

TEST_P(Kernels, ConvolveShapesThatSuitWinograd) {
  for_each_seed(25, [&](Dice& dice) {
    const int channels = 16 * dice.between(1, 4);
    const at::Tensor input =
        noise({dice.between(1, 4), channels, 2 * dice.between(2, 9), 2 * dice.between(2, 9)});
    // As after a ReLU: the algorithm's differences must not lose what the mean hides.
    check_convolution(dice, dice.one_in(2) ? input.relu() : input,
                      noise({16 * dice.between(1, 4), channels, 3, 3}), {1, 1},
                      {dice.between(0, 2), dice.between(0, 2)});
  });
}

TEST_P(Kernels, ConvolveByLargePatchesWithAtMostTwiceTheRounding) {
  for_each_seed(20, [&](Dice& dice) {
    const int padding = dice.between(0, 2);
    const kernels::Geometry g{dice.between(2, 8),
                              16 * dice.between(1, 5),
                              16 * dice.between(1, 5),
                              {dice.between(7, 24), 3, 1, padding},
                              {dice.between(7, 24), 3, 1, padding}};
    const at::Tensor input = noise({g.images, g.channels, g.y.input, g.x.input}).relu();
    const at::Tensor weight = noise({g.filters, g.channels, 3, 3});
    const at::Tensor gradient = noise({g.images, g.filters, g.y.output(), g.x.output()});
    const Function passes = [&](const Tensors& t) {
      Tensors results = listed(at::convolution_backward(t[2], t[0], t[1], g.filters, 1, padding, 1,
                                                        false, 0, 1, {true, true, false}));
      return Tensors{at::conv2d(t[0], t[1], {}, 1, at::IntArrayRef{padding}), results[0],
                     results[1]};
    };
    const Tensors exact = call(passes, {input, weight, gradient}, at::kDouble, /*own=*/false);
    const Tensors stock = call(passes, {input, weight, gradient}, at::kFloat, /*own=*/false);
    const std::array<Tensors, 3> operands{{{input, weight}, {gradient, weight}, {gradient, input}}};
    for (int pass = 0; pass < 3; ++pass) {
      const at::Tensor own = stock[pass].clone(at::MemoryFormat::ChannelsLast).fill_(kNan);
      kernels::plan_convolution(g, static_cast<kernels::Pass>(pass), /*allows_large_patches=*/true)(
          operands[pass][0].const_data_ptr<float>(), operands[pass][1].const_data_ptr<float>(),
          {own.mutable_data_ptr<float>()});
      expect_as_near(own, stock[pass], exact[pass], /*factor=*/8);
    }
  });
}

TEST_P(Kernels, ConvolveShapesOfSeveralBlocks) {
  for_each_seed(2, [&](Dice& dice) {
    check_convolution(dice, noise({5, 3, 33, 31}), noise({6, 3, 5, 5}), {1, 1}, {2, 2});
    check_convolution(dice, noise({3, 16, 41, 40}), noise({16, 16, 3, 3}), {1, 1}, {1, 1});
    check_convolution(dice, noise({7, 1100, 2, 2}), noise({150, 1100, 1, 1}), {2, 2}, {0, 0});
    check_convolution(dice, noise({5, 530, 1, 1}), noise({90, 530, 3, 3}), {1, 1}, {1, 1});
    check_convolution(dice, noise({1, 16, 1, 3000}), noise({16, 16, 1, 3}), {1, 1}, {0, 1});
    check_convolution(dice, noise({6, 200, 8, 8}), noise({40, 200, 1, 1}), {1, 1}, {0, 0});
    check_convolution(dice, noise({2, 512, 17, 16}), noise({270, 512, 1, 1}), {1, 1}, {0, 0});
    check_convolution(dice, noise({3, 140, 5, 5}), noise({90, 140, 3, 3}), {2, 2}, {1, 1});
    check_convolution(dice, noise({20, 3, 40, 40}), noise({32, 3, 3, 3}), {2, 2}, {1, 1});
    check_convolution(dice, noise({3, 70, 30, 30}), noise({70, 1, 5, 5}), {1, 1}, {2, 2});
  });
}

TEST_P(Kernels, NormalizeRandomShapes) {
  for_each_seed(60, [&](Dice& dice) {
    const int channels = some_channels(dice) + 1;
    const int side = dice.one_in(4) ? 24 : 5;
    const at::Tensor input =
        noise({dice.between(3, 6), channels, dice.between(1, side), dice.between(1, side)});
    const bool training = !dice.one_in(4);
    const bool tracks = !training || !dice.one_in(4);
    const auto vector_if = [&](bool given) {
      return given ? noise({channels}).abs().add(0.1) : at::Tensor();
    };
    const at::Tensor weight = vector_if(!dice.one_in(4));
    const Function forward = [&](const Tensors& t) {
      Tensors results =
          listed(at::native_batch_norm(t[0], t[1], t[2], t[3], t[4], training, 0.3, 1e-5));
      results.insert(results.end(), {t[3], t[4]});
      return results;
    };
    const Tensors arguments{input, weight, vector_if(!dice.one_in(4)), vector_if(tracks),
                            vector_if(tracks)};
    expect_agreement(forward, arguments);
    if (training) {
      const std::array wanted{!dice.one_in(5), weight.defined(), dice.one_in(2)};
      const Function backward = [&](const Tensors& t) {
        return listed(at::native_batch_norm_backward(t[0], t[1], t[2], {}, {}, t[3], t[4], true,
                                                     1e-5, wanted));
      };
      const Tensors saved = forward(arguments);
      expect_agreement(backward, {gradient_like(input, dice), input, weight, saved[1], saved[2]});
    }
  });
}

TEST_P(Kernels, NormalizeFarFromZero) {
  const at::Tensor input = noise({8, 12, 32, 32}).mul(0.01).add(1000);
  input[0][0][0][0] = 0;
  const Function normalize = [](const Tensors& t) {
    return listed(at::native_batch_norm(t[0], {}, {}, {}, {}, true, 0.1, 1e-12));
  };
  expect_agreement(normalize, {input});
  const at::Tensor inverse_deviation = call(normalize, {input}, at::kFloat, /*own=*/true)[2];
  const at::Tensor exact = input.to(at::kDouble).var({0, 2, 3}, /*unbiased=*/false).rsqrt();
  EXPECT_TRUE(inverse_deviation.to(at::kDouble).allclose(exact, 2e-7, 0));
}

TEST_P(Kernels, PoolExactlyAsLibtorchDoes) {
  for_each_seed(60, [&](Dice& dice) {
    const std::vector<std::int64_t> window{dice.between(1, 4), dice.between(2, 4)};
    const std::vector<std::int64_t> padding{window[0] / 2 * dice.one_in(2), dice.between(0, 1)};
    const std::vector<std::int64_t> stride(dice.between(0, 2), dice.between(1, 3));
    at::Tensor input = noise(
        {dice.between(1, 4), some_channels(dice) + 1, dice.between(4, 20), dice.between(4, 20)});
    input.round_().masked_fill_(input.gt(1), kNan).masked_fill_(input.lt(0), -kInfinity);
    const auto [values, indices] = at::max_pool2d_with_indices(input, window, stride, padding);

    const OwnKernels kernels(/*enabled=*/true);
    const std::int64_t calls_before = OwnKernels::calls();
    const auto [own_values, own_indices] =
        at::max_pool2d_with_indices(input, window, stride, padding);
    EXPECT_EQ(OwnKernels::calls(), calls_before + 1);
    EXPECT_TRUE(own_values.allclose(values, 0, 0, /*equal_nan=*/true));
    EXPECT_TRUE(own_indices.equal(indices));
    EXPECT_EQ(own_values.strides(), values.strides());
  });
}

TEST_P(Kernels, TakeReluGradientsInAnotherLayout) {
  const Function backward = [](const Tensors& t) {
    return Tensors{at::threshold_backward(t[0], t[1], 0)};
  };
  const at::Tensor images = noise({3, 10, 4, 5});
  expect_agreement(backward, {noise(images.sizes()).contiguous(), images});
  expect_agreement(backward, {noise(images.sizes()), images}, /*calls=*/0);
}

TEST_P(Kernels, ClaimTheFormatThatLibtorchDoesForOnePixel) {
  const Function layers = [](const Tensors& t) {
    return Tensors{at::conv2d(t[0], t[1]),
                   at::batch_norm(t[0], {}, {}, {}, {}, true, 0.1, 1e-5, false)};
  };
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    const Tensors arguments{noise({4, 8, 1, 1}).clone(format), noise({6, 8, 1, 1}).clone(format)};
    expect_agreement(layers, arguments, /*calls=*/2);
    const Tensors stock = call(layers, arguments, at::kFloat, /*own=*/false);
    const Tensors own = call(layers, arguments, at::kFloat, /*own=*/true);
    EXPECT_EQ(own[0].strides(), stock[0].strides());
    EXPECT_EQ(own[1].strides(), stock[1].strides());
  }
}

TEST_P(Kernels, SpreadNonFiniteValuesAsLibtorchDoes) {
  const Function layers = [](const Tensors& t) {
    Tensors results = listed(at::convolution_backward(t[0], t[0], t[1], t[1].size(0), 1, 1, 1,
                                                      false, 0, 1, {true, true, true}));
    results.push_back(at::conv2d(t[0], t[1], {}, 1, at::IntArrayRef{1, 1}));
    results.push_back(at::batch_norm(t[0], {}, {}, {}, {}, true, 0.1, 1e-5, false));
    return results;
  };
  for (const int channels : {5, 32}) {
    for (const float poison : {kNan, kInfinity}) {
      const Tensors arguments{noise({8, channels, 8, 8}), noise({channels, channels, 3, 3})};
      arguments[0][1][2][3][4] = poison;
      const Tensors stock = call(layers, arguments, at::kFloat, /*own=*/false);
      const Tensors own = call(layers, arguments, at::kFloat, /*own=*/true);
      for (std::size_t i = 0; i < own.size(); ++i) {
        EXPECT_TRUE(own[i].isfinite().equal(stock[i].isfinite())) << "result " << i;
      }
    }
  }
}

TEST_P(Kernels, ServeAutogradToTheSecondOrder) {
  for (const bool second_order : {false, true}) {
    const Function gradients = [&](const Tensors& t) {
      const at::Tensor weight = t[1].detach().requires_grad_();
      const at::Tensor features = at::conv2d(t[0], weight);
      const at::Tensor loss =
          at::max_pool2d(at::batch_norm(features, {}, {}, {}, {}, true, 0.1, 1e-5, false), 2)
              .square()
              .mean();
      const Tensors first = torch::autograd::grad({loss}, {weight}, {}, {}, second_order);
      return second_order ? torch::autograd::grad({first[0].square().sum()}, {weight}) : first;
    };
    expect_agreement(gradients, {noise({2, 4, 8, 8}), noise({8, 4, 3, 3})}, second_order ? 8 : 5);
  }
}

TEST_P(Kernels, TakeSmallConvolutionsAndLeaveLargeOnes) {
  const OwnKernels kernels(/*enabled=*/true);
  const std::int64_t calls_before = OwnKernels::calls();
  at::conv2d(noise({1, 16, 32, 32}), noise({16, 16, 3, 3}));
  EXPECT_EQ(OwnKernels::calls(), calls_before + 1);
  at::conv2d(noise({1, 32, 96, 96}), noise({32, 32, 5, 5}));
  EXPECT_EQ(OwnKernels::calls(), calls_before + 1);
}

TEST_P(Kernels, TakeTheConvolutionsWhoseGradientCrashesLibtorch) {
  const Tensors arguments{noise({16, 30, 160, 160}), noise({16, 3, 320, 320}),
                          noise({30, 3, 1, 1})};
  const Function weight_gradient = [](const Tensors& t) {
    return listed(at::convolution_backward(t[0], t[1], t[2], 30, /*stride=*/2, 0, /*dilation=*/2,
                                           false, 0, 1, {false, true, false}));
  };
  const at::Tensor exact = call(weight_gradient, arguments, at::kDouble, /*own=*/false)[1];
  const OwnKernels kernels(/*enabled=*/true);
  const std::int64_t calls_before = OwnKernels::calls();
  EXPECT_TRUE(weight_gradient(arguments)[1].to(at::kDouble).allclose(exact, 1e-5, 1e-2));
  EXPECT_EQ(OwnKernels::calls(), calls_before + 1);
}

TEST_P(Kernels, GuardTheGroupNormThatCrashesLibtorch) {
  const at::Tensor input = noise({2, 8, 5, 5});
  const at::Tensor weight = noise({8}).set_requires_grad(true);
  const auto gradient_for = [&](const at::Tensor& images) {
    return torch::autograd::grad({at::group_norm(images, 2, weight).square().sum()}, {weight})[0];
  };
  const OwnKernels kernels(/*enabled=*/true);
  EXPECT_TRUE(gradient_for(input).allclose(gradient_for(input.contiguous()), 1e-4));
}

TEST_P(Kernels, LeaveOtherCallsToLibtorch) {
  const at::Tensor input = noise({2, 4, 6, 6});
  const at::Tensor weight = noise({4, 4, 3, 3});
  const std::vector<std::int64_t> padding{1, 1};
  const std::int64_t calls_before = OwnKernels::calls();
  {
    const OwnKernels off(/*enabled=*/false);
    at::conv2d(input, weight);
  }
  const OwnKernels kernels(/*enabled=*/true);
  at::conv2d(input.contiguous(), weight.contiguous());
  at::conv2d(input.to(at::kDouble), weight.to(at::kDouble));
  at::conv2d(input.narrow(0, 0, 0), weight);
  at::conv2d(input, weight, {}, 1, padding, /*dilation=*/2);
  at::conv2d(input, noise({4, 2, 3, 3}), {}, 1, padding, 1, /*groups=*/2);
  at::conv_transpose2d(input, weight);
  at::batch_norm(input.contiguous(), {}, {}, {}, {}, true, 0.1, 1e-5, false);
  at::max_pool2d(input, 2, 2, 0, 1, /*ceil_mode=*/true);
  EXPECT_THROW(at::conv2d(input, noise({4, 3, 3, 3})), c10::Error);
  EXPECT_THROW(at::conv2d(input, noise({4, 4, 7, 7})), c10::Error);
  EXPECT_THROW(at::conv2d(input, weight, noise({3})), c10::Error);
  EXPECT_THROW(at::conv2d(input, weight, {}, /*stride=*/0), c10::Error);
  EXPECT_THROW(at::max_pool2d(input, 2, 2, /*padding=*/2), c10::Error);
  EXPECT_EQ(OwnKernels::calls(), calls_before);

  std::thread([&] {
    at::conv2d(input, weight);
    EXPECT_EQ(OwnKernels::calls(), 0);
  }).join();
}

}  // namespace
}  // namespace millrace::test
