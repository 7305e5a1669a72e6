// What may cross a cut: on the CPU, and over links that move only bytes.

#include <millrace/error.h>

#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include "tests/support/audit.h"
#include "tests/support/checks.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace millrace::test {
namespace {

class Crossing : public PerSchedule {
 protected:
  /// Tries each single cut and all at once.
  void expect_rule_at_every_cut(const std::function<Net()>& make,
                                const std::vector<Batch>& stream) {
    const int layers = make().size();
    for (const bool recompute : {false, true}) {
      options_.recompute = recompute;
      for (int cut = 1; cut < layers; ++cut) {
        EXPECT_TRUE(follows_its_rule(make, {cut, layers - cut}, options_, stream));
      }
      EXPECT_TRUE(follows_its_rule(make, std::vector(layers, 1), options_, stream));
    }

    const std::vector<int> balance(layers, 1);
    const Net plain = make();
    Reference(plain, balance, options_).train(stream);
    const Net net = make();
    Options on_gpus = options_;
    on_gpus.devices = {"cuda"};
    Audit audit({.gpus = layers});
    lead_or_follow(net, plan_for(on_gpus, balance), on_gpus, audit, [&](Engine& engine) {
      train(engine, stream);
      EXPECT_TRUE(near(net.state(), plain.state()));
    });
    EXPECT_THAT(Audit::findings(), testing::IsEmpty());
  }

  const std::vector<Batch> vectors_ = vector_batches(std::vector(8, 4));
};
INSTANTIATE_TEST_SUITE_P(All, Crossing, testing::ValuesIn(kPipelined), name_of_schedule);

TEST_P(Crossing, TransposesSlicesAndExpansions) {
  const auto make = [] {
    return Net()
        .linear(kWidth, 8)
        .map([](const Tensor& x) { return x.narrow(1, 1, 6); })
        .map([](const Tensor& x) { return x.t(); })
        .map([](const Tensor& x) { return x.t().unsqueeze(1).expand({-1, 3, -1}); })
        .map([](const Tensor& x) {
          return x.reshape({-1, 3, 2, 3}).contiguous(at::MemoryFormat::ChannelsLast);
        })
        .flatten()
        .linear(18, kClasses);
  };
  expect_rule_at_every_cut(make, vectors_);
}

TEST_P(Crossing, FloatsLargeIntegersAndBooleansTogether) {
  constexpr std::int64_t kLarge = (std::int64_t{1} << 53) + 1;
  const auto make = [=] {
    return Net()
        .custom<Tensors, Tensor>(
            [=](const Tensor& x, const Tensors& w) {
              return Tensors{x.mm(w[0]), x.gt(0).to(at::kLong).add(kLarge), x.lt(0.5)};
            },
            {{kWidth, kWidth}})
        .custom<Tensors, Tensors>(
            [](const Tensors& x, const Tensors& w) { return Tensors{x[0].mm(w[0]), x[1], x[2]}; },
            {{kWidth, kWidth}})
        .custom<Tensor, Tensors>([=](const Tensors& x, const Tensors&) {
          return x[0].add(x[1].sub(kLarge)).masked_fill(x[2], 0);
        })
        .linear(kWidth, kClasses);
  };
  expect_rule_at_every_cut(make, vectors_);
}

TEST_P(Crossing, ASkipConnectionThatIsAddedInPlace) {
  const auto make = [] {
    return Net()
        .linear(kWidth, kWidth)
        .custom<Tensors, Tensor>([](const Tensor& x, const Tensors&) { return Tensors{x, x}; })
        .custom<Tensors, Tensors>(
            [](const Tensors& x, const Tensors& w) { return Tensors{x[0].mm(w[0]), x[1]}; },
            {{kWidth, kWidth}})
        .custom<Tensor, Tensors>([](const Tensors& x, const Tensors&) { return x[0].add_(x[1]); })
        .relu_in_place()
        .linear(kWidth, kClasses);
  };
  expect_rule_at_every_cut(make, vectors_);
}

TEST_P(Crossing, OneTensorTwiceStaysOneTensor) {
  const auto make = [] {
    return Net()
        .map([](const Tensor& x) { return x.mul_(2); })
        .linear(kWidth, kClasses)
        .custom<Tensors, Tensor>([](const Tensor& x, const Tensors&) { return Tensors{x, x}; })
        .custom<Tensor, Tensors>([](const Tensors& x, const Tensors&) {
          x[0].mul_(0.5);
          return x[1];
        });
  };
  expect_rule_at_every_cut(make, vectors_);
}

TEST_P(Crossing, ASideTensorThatIsUsedOnlySometimes) {
  // Without a gradient there must be no update, no decay, and no step on Adam's count.
  options_.optimizer = AdamW{.lr = 0.01, .weight_decay = 0.1};
  const auto make = [] {
    return Net()
        .custom<Tensors, Tensor>(
            [](const Tensor& x, const Tensors& w) {
              return Tensors{x.mm(w[0]), x.mm(w[1]), x.mm(w[2]), x};
            },
            {{kWidth, kWidth}, {kWidth, kWidth}, {kWidth, kWidth}})
        .custom<Tensor, Tensors>([](const Tensors& x, const Tensors&) {
          return x[3].max().item<double>() > 1.5 ? x[0].add(x[1]) : x[0];
        })
        .linear(kWidth, kClasses);
  };
  const std::vector<Batch> stream = vector_batches(std::vector(12, 2));
  expect_rule_at_every_cut(make, stream);
  EXPECT_TRUE(
      near(trained(make(), {1, 2}, options_, stream).at("0.w2"), make().state().at("0.w2"), 0));
}

TEST_P(Crossing, AViewOfAWeight) {
  const auto make = [] {
    return Net()
        .custom<Tensors, Tensor>(
            [](const Tensor& x, const Tensors& w) { return Tensors{x, w[0].t()}; },
            {{kWidth, kWidth}})
        .custom<Tensor, Tensors>(
            [](const Tensors& x, const Tensors& w) { return x[0].mm(w[0]).mm(x[1]); },
            {{kWidth, kWidth}})
        .linear(kWidth, kClasses);
  };
  expect_rule_at_every_cut(make, vectors_);
}

TEST_P(Crossing, SeveralInputsOutputsAndTargetsOfChangingLength) {
  options_.loss = [](const Value& output, const Value& target) {
    return cross_entropy(output.tensors()[0], target.tensors()[0])
        .add(mean_squared_error(output.tensors()[1], target.tensors()[1]));
  };
  const auto make = [] {
    return Net()
        .custom<Tensors, Tensors>(
            [](const Tensors& x, const Tensors& w) { return Tensors{x[0].matmul(w[0]), x[1]}; },
            {{kWidth, kWidth}})
        .custom<Tensor, Tensors>([](const Tensors& x, const Tensors&) {
          return x[0].tanh().mul(x[1].unsqueeze(2)).mean(1);
        })
        .custom<Tensors, Tensor>(
            [](const Tensor& x, const Tensors& w) { return Tensors{x.mm(w[0]), x.mm(w[1])}; },
            {{kWidth, kClasses}, {kWidth, 2}});
  };
  const auto of_length = [](int length) {
    return Batch{Tensors{at::randn({5, length, kWidth}, at::kDouble), at::randn({5, length}).gt(0)},
                 Tensors{at::randint(kClasses, {5}, at::kLong), at::randn({5, 2}, at::kDouble)}};
  };
  expect_rule_at_every_cut(make, batches({3, 7, 3, 1, 3, 3, 9, 3}, of_length));
}

TEST(Cuts, DoNotHideAnInPlaceChangeThatAutogradForbids) {
  const Net net =
      Net().linear(kWidth, kClasses).tanh().map([](const Tensor& x) { return x.mul_(2); });
  EXPECT_THAT([&] { trained(net, {2, 1}, options_for("1f1b"), vector_batches({4})); },
              throws<StageError>("modified by an inplace operation"));
}

}  // namespace
}  // namespace millrace::test
