// Losses that micro-batches or the optimizer would get wrong.

#include <millrace/error.h>

#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn_like.h>

#include "tests/support/checks.h"

namespace millrace::test {
namespace {

class OwnLoss : public testing::Test {
 protected:
  void expect_refusal(const std::string& cause) const {
    EXPECT_THAT([&] { trained(mlp(), {2, 3}, options_, stream_); }, throws<StageError>(cause));
  }

  Options options_ = options_for("1f1b");
  const std::vector<Batch> stream_ = vector_batches({64, 64});
  const Tensor class_weights_ = at::arange(1, kClasses + 1, at::kDouble).square();
};

TEST_F(OwnLoss, ThatIsNoMeanOverRowsIsRefusedWhereverABatchIsSplit) {
  const Loss summed = [](const Tensor& output, const Tensor& target) {
    return at::cross_entropy_loss(output, target, {}, at::Reduction::Sum);
  };
  const Loss weighted = [&](const Tensor& output, const Tensor& target) {
    return at::cross_entropy_loss(output, target, class_weights_);
  };
  for (const Loss& loss : {summed, weighted}) {
    options_.loss = loss;
    for (const auto& [schedule, microbatches] :
         {std::pair{"1f1b", 4}, {"1f1b", 64}, {"online", 0}}) {
      options_.schedule = schedule;
      options_.microbatches = microbatches;
      expect_refusal("no mean over the rows");
    }
    options_.microbatches = 1;
    EXPECT_TRUE(follows_its_rule([] { return mlp(); }, {2, 3}, options_, stream_));
  }
}

TEST_F(OwnLoss, GivesThePlainStepOnceItSaysWhatItDividesBy) {
  options_.loss = {[&](const Tensor& output, const Tensor& target) {
                     return at::cross_entropy_loss(output, target, class_weights_);
                   },
                   [&](const Value& target) {
                     return class_weights_.take(target.tensor()).sum().item<double>();
                   }};
  const State split = trained(mlp(), {2, 3}, options_, stream_);
  options_.schedule = "sequential";
  EXPECT_TRUE(near(split, trained(mlp(), {5}, options_, stream_)));
}

TEST_F(OwnLoss, ThatDrawsRandomNumbersPasses) {
  options_.loss = [](const Tensor& output, const Tensor& target) {
    return at::cross_entropy_loss(output.add(at::randn_like(output)), target);
  };
  EXPECT_FALSE(near(trained(mlp(), {2, 3}, options_, stream_), mlp().state()));
}

TEST_F(OwnLoss, WithALearnableTensorIsRefused) {
  const Tensor temperature = at::ones({}, at::kDouble).set_requires_grad(true);
  options_.loss = [&](const Tensor& output, const Tensor& target) {
    return at::cross_entropy_loss(output.div(temperature), target);
  };
  expect_refusal("learnable tensor");
}

}  // namespace
}  // namespace millrace::test
