// Labels that come after their prediction, in one process or across several.

#include <millrace/error.h>

#include <c10/util/intrusive_ptr.h>

#include <cmath>

#include "tests/support/audit.h"
#include "tests/support/checks.h"
#include "tests/support/ranks.h"

namespace millrace::test {
namespace {

class LateLabels : public testing::Test {
 protected:
  LateLabels() {
    options_.optimizer = SGD{.lr = 0.1};
    options_.online = {.reach = 0};
    options_.max_unlabelled = 3;
  }

  Options options_ = options_for("online");
  const std::vector<Batch> stream_ = image_batches(std::vector(12, 4));
};

// With plain SGD and no prediction, an update subtracts the gradient at the weights that the
// frame's forward pass saw. Stage s of 3 applies a label 2 * (2 - s) calls after it has come.
TEST_F(LateLabels, ApplyTheGradientOfThePassThatPredicted) {
  const std::vector<int> starts{0, 3, 7, 10};
  // A frame's number to push it, and its complement to label it. Frame 2 gets no label.
  const std::vector<int> calls{0, 1, ~0, 2, 3, ~3, ~1, 4, 5, ~4, 6, 7, ~5, ~7, 8, ~6, ~8};

  const Net plain = conv_net();
  std::map<int, std::vector<Tensors>> gradients;
  std::map<int, Tensor> outputs;
  std::map<int, double> losses;
  for (int now = 0; now < std::ssize(calls) + 4; ++now) {
    if (const int frame = now < std::ssize(calls) ? calls[now] : -1; frame >= 0) {
      outputs[frame] = plain.forward(stream_[frame].input).tensor();
      const Tensor loss = cross_entropy(outputs[frame], stream_[frame].target);
      loss.backward();
      losses[frame] = loss.item<double>();
      for (int s = 0; s < 3; ++s) {
        Tensors& own = gradients[frame].emplace_back();
        for (const Tensor& weight : plain.parameters(starts[s], starts[s + 1])) {
          own.push_back(std::exchange(weight.mutable_grad(), {}));
        }
      }
    }
    for (int s = 0; s < 3; ++s) {
      if (const int due = now - 2 * (2 - s);
          due >= 0 && due < std::ssize(calls) && calls[due] < 0) {
        const Tensors weights = plain.parameters(starts[s], starts[s + 1]);
        for (std::size_t i = 0; i < weights.size(); ++i) {
          weights[i].variable_data().sub_(gradients[~calls[due]][s][i], 0.1);
        }
      }
    }
  }

  const auto expect_that_of = [&](const Net& net, auto& pipeline) {
    for (const int call : calls) {
      if (call >= 0) {
        EXPECT_EQ(pipeline.push(stream_[call].input), call);
      } else {
        EXPECT_TRUE(pipeline.label(~call, stream_[~call].target));
      }
    }
    pipeline.drain();
    for (const int call : rank() == 0 ? calls : std::vector<int>()) {
      const Result result = pipeline.pop({}).value();
      EXPECT_EQ(result.index, call >= 0 ? call : ~call);
      EXPECT_EQ(result.outcome, call >= 0 ? Result::Outcome::predicted : Result::Outcome::trained);
      EXPECT_TRUE(call >= 0 ? bool{near(result.output, outputs[call])}
                            : std::abs(result.loss - losses[~call]) < kExact);
    }
    // Batch norm's statistics too have seen each frame once.
    EXPECT_TRUE(rank() > 0 || near(net.state(), plain.state()));
    EXPECT_EQ(pipeline.stats().steps, 8);
    EXPECT_EQ(pipeline.stats().completed, 9);
  };
  options_.max_unlabelled = 4;
  options_.recompute = true;
  {
    const Net net = conv_net();
    Pipeline pipeline(net, {{3, 4, 3}}, options_);
    expect_that_of(net, pipeline);
  }
  options_.devices = {"cuda"};
  const Net net = conv_net();
  Audit audit({.gpus = 3});
  lead_or_follow(net, {{3, 4, 3}}, options_, audit,
                 [&](Engine& engine) { expect_that_of(net, engine); });
  EXPECT_THAT(Audit::findings(), testing::IsEmpty());
}

TEST_F(LateLabels, AtOnceOnOneStageArePlainTraining) {
  const Net net = conv_net();
  Pipeline pipeline(net, {{10}}, options_);
  for (const auto& [input, target] : stream_) {
    pipeline.label(pipeline.push(input), target);
  }
  pipeline.drain();
  options_.max_unlabelled = 0;
  EXPECT_TRUE(near(shared(net.state()), trained(conv_net(), {10}, options_, stream_)));
}

TEST_F(LateLabels, RunEachFrameOnceAndKeepOnlyTheLatest) {
  options_.alone = true;
  options_.recompute = true;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
  const Net net = Net()
                      .linear(kWidth, kWidth)
                      .map([&](const Tensor& x) {
                        Tensor y = x.tanh();
                        activations.push_back(y.storage().getWeakStorageImpl());
                        return y;
                      })
                      .linear(kWidth, kClasses);
  const auto kept = [&] {
    return std::ranges::count_if(activations, [](const auto& each) { return !each.expired(); });
  };
  const Batch frame = vector_batch(1);
  Pipeline pipeline(net, {{2, 1}}, options_);
  for (int index = 0; index < 20; ++index) {
    pipeline.push(frame.input);
  }
  pipeline.weights();  // It waits for the stages.
  EXPECT_EQ(kept(), 3);
  EXPECT_FALSE(pipeline.label(16, frame.target));
  EXPECT_TRUE(pipeline.label(17, frame.target));
  EXPECT_FALSE(pipeline.label(17, frame.target));
  pipeline.drain();
  EXPECT_FALSE(pipeline.label(19, frame.target));
  EXPECT_EQ(kept(), 0);
  EXPECT_EQ(activations.size(), 20);
}

TEST_F(LateLabels, ThatAreWrongAreRefusedAndCostNothing) {
  Pipeline pipeline(conv_net(), {{5, 5}}, options_);
  pipeline.push(stream_[0].input);
  EXPECT_THAT([&] { pipeline.label(1, stream_[0].target); }, throws<InvalidArgument>("no push 1"));
  EXPECT_THAT([&] { pipeline.label(0, {}); }, throws<InvalidArgument>("is empty"));
  EXPECT_THAT([&] { pipeline.label(0, image_batch(3).target); },
              throws<InvalidArgument>("has 4 samples"));
  EXPECT_TRUE(pipeline.label(0, stream_[0].target));
  pipeline.drain();
}

TEST_F(LateLabels, OfAFrameThatIsNotFiniteAreSkipped) {
  options_.on_nonfinite = OnNonFinite::skip;
  stream_[0].input.tensor().fill_(NAN);
  const Net net = conv_net();
  Pipeline pipeline(net, {{3, 4, 3}}, options_);
  pipeline.label(pipeline.push(stream_[0].input), stream_[0].target);
  pipeline.drain();
  EXPECT_EQ(pipeline.stats().skipped, 1);
  EXPECT_TRUE(identical(shared(net.state()), conv_net().state()));
}

}  // namespace
}  // namespace millrace::test
