// Compiled stages against eager ones, on random networks, shapes, cuts and schedules. A failure
// names the seed of its case.

#include <ATen/ops/_weight_norm.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/hardsigmoid.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <cstdlib>
#include <mutex>

#include "runtime/kernels/own_kernels.h"
#include "tests/support/checks.h"
#include "tests/support/dice.h"
#include "tests/support/vector_widths.h"

namespace millrace::test {
namespace {

/// Static layers that pass a list of tensors on: the main branch, and then those that bypass it.
class RandomNetwork {
 public:
  RandomNetwork(int seed, bool takes_tokens) : dice_(seed) {
    at::manual_seed(seed);
    takes_tokens ? add_transformer() : add_convolutional();
  }

  [[nodiscard]] const std::vector<Layer>& layers() const { return layers_; }

  [[nodiscard]] Batch batch(int rows) const {
    std::vector<std::int64_t> shape = sample_shape_;
    shape.insert(shape.begin(), rows);
    return shape.size() == 2 ? Batch{at::randint(kClasses, shape, at::kLong),
                                     at::randint(kClasses, shape, at::kLong)}
                             : Batch{at::randn(shape), at::randint(kClasses, {rows}, at::kLong)};
  }

 private:
  using Branches = std::function<void(Tensors&)>;

  Tensor weight(const std::vector<std::int64_t>& shape, double mean = 0) {
    Tensor values = at::randn(shape);
    values.div_(shape.size() > 1 ? std::sqrt(values[0].numel()) : 4).add_(mean);
    const std::string name = std::to_string(layers_.size()) + "." + std::to_string(weights_.size());
    return weights_.emplace_back(name, values.set_requires_grad(!dice_.one_in(12))).tensor;
  }

  Tensor weight_or_none(std::int64_t size, double mean = 0) {
    return dice_.one_in(3) ? Tensor() : weight({size}, mean);
  }

  Layer& add_on_branches(const Branches& body) {
    return layers_.emplace_back(Layer{.name = std::to_string(layers_.size()),
                                      .forward =
                                          [body](const Value& input) {
                                            Tensors branches = input.tensors();
                                            body(branches);
                                            return branches.size() == 1 ? Value(branches.front())
                                                                        : Value(branches);
                                          },
                                      .parameters = std::exchange(weights_, {}),
                                      .is_static = true});
  }

  Layer& add(const std::function<Tensor(Tensor)>& body) {
    return add_on_branches([body](Tensors& branches) { branches[0] = body(branches[0]); });
  }

  void fork() {
    add_on_branches([](Tensors& branches) { branches.push_back(branches[0]); });
  }

  void join(const std::function<Tensor(Tensor, Tensor)>& body) {
    add_on_branches([body](Tensors& branches) {
      branches[0] = body(branches[0], branches.back());
      branches.pop_back();
    });
  }

  /// It may work in place, so the layer before must not have saved its output.
  void activation() {
    const std::vector<std::function<Tensor(Tensor)>> kinds{
        [](Tensor x) { return x.relu(); },
        [](Tensor x) { return x.relu_(); },
        [](Tensor x) { return x.relu_(); },
        [](Tensor x) { return at::hardswish(x); },
        [](Tensor x) { return at::hardswish_(x); },
        [](Tensor x) { return at::hardtanh_(x, 0, 6); },
        [](Tensor x) { return at::hardtanh(x, -1, 1); },
        [](Tensor x) { return at::silu_(x); },
        [](Tensor x) { return x.mul(0.5).mul(x.add(x.pow(3).mul(0.04)).tanh().add(1)); }};
    add(kinds[dice_.between(0, static_cast<int>(kinds.size()) - 1)]);
  }

  int some_channels() { return dice_.one_in(2) ? 16 * dice_.between(1, 3) : dice_.between(2, 36); }

  void convolution(int filters, int stride) {
    const int taps = 1 + (2 * dice_.between(0, dice_.one_in(4) ? 2 : 1));
    const int groups = filters == channels_ && dice_.one_in(3) ? channels_ : 1;
    const int dilation = dice_.one_in(10) ? 2 : 1;
    const Tensor w = weight({filters, channels_ / groups, taps, taps});
    const Tensor length = dice_.one_in(8) ? weight({filters, 1, 1, 1}) : Tensor();
    add([=, b = weight_or_none(filters)](Tensor x) {
      return at::conv2d(x, length.defined() ? at::_weight_norm(w, length, 0) : w, b, stride,
                        at::IntArrayRef{taps / 2 * dilation}, dilation, groups);
    });
    channels_ = filters;
    side_ = ((side_ - 1) / stride) + 1;
  }

  void batch_norm() {
    const Tensor w = weight_or_none(channels_, 1);
    const Tensor b = weight_or_none(channels_);
    const Tensor mean = at::zeros({channels_});
    const Tensor variance = mean.add(1);
    const Tensor count = at::zeros({}, at::kLong);
    const auto mode = std::make_shared<TrainingMode>();
    mode->train(!dice_.one_in(6));
    Layer& layer = add([=](Tensor x) {
      count.add_(mode->is_training() ? 1 : 0);
      return at::batch_norm(x, w, b, mean, variance, mode->is_training(), 0.2, 1e-2, false);
    });
    layer.buffers = {{layer.name + ".mean", mean},
                     {layer.name + ".variance", variance},
                     {layer.name + ".count", count}};
    layer.modes = {mode};
  }

  void unit(int filters, int stride) {
    convolution(filters, stride);
    if (dice_.one_in(8)) {
      // Its backward pass takes the gradient's layout on trust.
      add([w = weight({channels_}, 1), rearranges = dice_.one_in(2)](Tensor x) {
        return at::group_norm(rearranges ? x.contiguous() : x, 1, w, w, 1e-2);
      });
    } else if (!dice_.one_in(4)) {
      batch_norm();
    }
  }

  void residual_block() {
    const int channels = channels_;
    fork();
    unit(dice_.one_in(2) ? channels : some_channels(), 1);
    activation();
    unit(channels, 1);
    join([in_place = dice_.one_in(2)](Tensor a, Tensor b) {
      return in_place ? a.add_(b) : b.add(a);
    });
    activation();
  }

  void squeeze_and_excite() {
    fork();
    add([](Tensor x) { return x.mean({2, 3}, /*keepdim=*/true); });
    add([w = weight({channels_, channels_, 1, 1})](Tensor x) {
      return at::hardsigmoid(at::conv2d(x, w));
    });
    join([](Tensor scale, Tensor x) { return scale.mul(x); });
  }

  void linear(int in, int out) {
    const Tensor w = weight({out, in});
    add([=, b = weight_or_none(out)](Tensor x) { return at::linear(x, w, b); });
  }

  void dropout() {
    const auto mode = std::make_shared<TrainingMode>();
    add([=](Tensor x) {
      const Tensor once = at::dropout(x, 0.2, mode->is_training());
      return at::dropout(once, 0.1, mode->is_training());
    }).modes = {mode};
  }

  void add_convolutional() {
    channels_ = dice_.between(1, 4);
    side_ = dice_.between(5, 16);
    sample_shape_ = {channels_, side_, side_};
    unit(some_channels(), dice_.between(1, 2));
    activation();
    for (int block = dice_.between(1, 4); block > 0; --block) {
      const int kind = dice_.between(0, 6);
      if (kind <= 1) {
        residual_block();
      } else if (kind == 2) {
        squeeze_and_excite();
      } else if (kind == 3 && side_ >= 5) {
        add([](Tensor x) { return at::max_pool2d(x, 3, 2, 1); });
        side_ = ((side_ - 1) / 2) + 1;
      } else if (kind == 4) {
        const int before = channels_;
        fork();
        unit(some_channels(), 1);
        join([](Tensor a, Tensor b) { return at::cat({b, a}, 1); });
        channels_ += before;
      } else if (kind == 5) {
        dropout();
      } else {
        unit(dice_.one_in(2) ? channels_ : some_channels(), side_ >= 5 ? dice_.between(1, 2) : 1);
        activation();
      }
    }
    const bool averages = dice_.one_in(2);
    add([=](Tensor x) { return averages ? x.mean({2, 3}) : x.flatten(1); });
    const int hidden = some_channels();
    linear(channels_ * (averages ? 1 : side_ * side_), hidden);
    activation();
    linear(hidden, kClasses);
  }

  void add_transformer() {
    const int heads = dice_.between(1, 3);
    const int width = heads * dice_.between(3, 24);
    sample_shape_ = {dice_.between(1, 20)};
    const Tensor words = weight({kClasses, width});
    add([=, places = weight({32, width}), padding = dice_.between(-1, 1)](Tensor tokens) {
      return at::embedding(words, tokens, padding).add(places.narrow(0, 0, tokens.size(1)));
    });
    for (int block = dice_.between(1, 2); block > 0; --block) {
      fork();
      add([=, w = weight({width}, 1)](Tensor x) { return at::layer_norm(x, {width}, w); });
      linear(width, 3 * width);
      add([=, dropping = dice_.one_in(2) ? 0.1 : 0.0](Tensor x) {
        const Tensors qkv = x.unflatten(2, {3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
        return at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, dropping, true)
            .transpose(1, 2)
            .flatten(2);
      });
      join([](Tensor a, Tensor b) { return a.add(b); });
      fork();
      const int hidden = dice_.between(1, dice_.one_in(3) ? 600 : 40);
      linear(width, hidden);
      dice_.one_in(2) ? activation() : static_cast<void>(add([](Tensor x) { return at::gelu(x); }));
      // With the weight the other way round, and used twice.
      add([w = weight({hidden, width})](Tensor x) { return x.matmul(w).add(x.tanh().matmul(w)); });
      dropout();
      join([](Tensor a, Tensor b) { return b.add(a); });
    }
    weights_.push_back({"words", words});
    add([=](Tensor x) { return at::linear(x, words).transpose(1, 2); });
  }

  Dice dice_;
  std::vector<Layer> layers_;
  /// Those of the next layer.
  std::vector<NamedTensor> weights_;
  std::vector<std::int64_t> sample_shape_;
  int channels_ = 0;
  int side_ = 0;
};

/// Each gradient of two batches of different sizes, the buffers after them, and a prediction.
State outcome_of(int seed, int data_seed, bool compiles) {
  Dice dice(seed);
  const RandomNetwork network(seed, /*takes_tokens=*/seed % 4 == 0);
  const std::array schedules{"online", "gpipe", "1f1b", "zero-bubble"};
  Options options = options_for(schedules[dice.between(0, 3)]);
  options.compile = compiles;
  options.microbatches = dice.between(1, 3);
  options.recompute = dice.one_in(5);
  if (dice.one_in(3)) {
    options.loss = {[](const Tensor& x, const Tensor& y) { return at::cross_entropy_loss(x, y); },
                    count_rows};
  }
  State outcome;
  std::mutex mutex;
  options.optimizer = CustomOptimizer{.update = [&](const auto& update) {
    const std::lock_guard lock(mutex);
    outcome[update.name + " at step " + std::to_string(update.step)] = update.gradient;
  }};

  Plan plan{.channels_last = !dice.one_in(6)};
  for (int left = static_cast<int>(network.layers().size()); left > 0;
       left -= plan.balance.back()) {
    plan.balance.push_back(plan.balance.size() == 2 || dice.one_in(3) ? left
                                                                      : dice.between(1, left));
  }
  options.threads = static_cast<int>(plan.balance.size()) * dice.between(1, 2);
  Pipeline pipeline(Model(network.layers()), plan, options);
  at::manual_seed(data_seed);
  const int rows = options.microbatches * dice.between(2, 4);
  train(pipeline, {network.batch(rows), network.batch(rows + 1)});
  pipeline.push(network.batch(3).input);
  pipeline.drain();
  outcome["prediction"] = pipeline.try_pop().value().outputs.front();
  for (const Layer& layer : network.layers()) {
    for (const auto& [name, buffer] : layer.buffers) {
      outcome[name] = buffer;
    }
  }
  for (const StageStats& stage : pipeline.stats().stages) {
    EXPECT_EQ(stage.compile_obstacle.empty(), compiles) << stage.compile_obstacle;
    EXPECT_EQ(stage.compiled_passes > 0, compiles);
  }
  return outcome;
}

testing::AssertionResult agree_to_rounding(const State& compiled, const State& eager) {
  constexpr double kRounding = 2e-5;
  if (compiled.size() != eager.size()) {
    return testing::AssertionFailure() << "other parameters have a gradient";
  }
  for (const auto& [name, expected] : eager) {
    const double error = compiled.at(name).sub(expected).abs().max().item<double>();
    if (!(error <= kRounding * std::max(1.0, expected.abs().max().item<double>()))) {
      return testing::AssertionFailure() << name << " is off by " << error;
    }
  }
  return testing::AssertionSuccess();
}

/// By the lanes of a vector.
using CompiledProperty = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Lanes, CompiledProperty, testing::Values(0, 4, 16),
                         testing::PrintToStringParamName());

TEST_P(CompiledProperty, EqualsEagerToRoundingAndRepeatsItsBits) {
  if (!OwnKernels::available()) {
    GTEST_SKIP() << "There are no kernels for this processor";
  }
  const VectorWidth width(GetParam());
  const char* const asked = std::getenv("MILLRACE_PROPERTY_CASES");
  const int cases = (asked != nullptr ? std::stoi(asked) : 200) / (GetParam() == 0 ? 2 : 10);
  int ties = 0;
  for (int seed = GetParam() * cases; seed < (GetParam() + 1) * cases && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const State compiled = outcome_of(seed, 0, /*compiles=*/true);
    EXPECT_TRUE(identical(outcome_of(seed, 0, /*compiles=*/true), compiled));
    // Once in a while, rounding moves a number across a ReLU's corner. Other data will not do that.
    if (!agree_to_rounding(compiled, outcome_of(seed, 0, /*compiles=*/false))) {
      ++ties;
      EXPECT_TRUE(agree_to_rounding(outcome_of(seed, 1, /*compiles=*/true),
                                    outcome_of(seed, 1, /*compiles=*/false)));
    }
  }
  EXPECT_LE(ties, 2 + (cases / 50));
}

}  // namespace
}  // namespace millrace::test
