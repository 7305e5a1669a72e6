// Bytes of tensors, counted at the allocator. Nothing here depends on timing by more than the
// stated margins, which are whole activations.

#include <ATen/ops/randn.h>

#include "tests/support/checks.h"

namespace millrace::test {
namespace {

constexpr int kRows = 4;
constexpr int kCopies = 512;
constexpr double kActivation = kRows * kCopies * kWidth * sizeof(double);

/// Two stages with small inputs and outputs, each of which keeps 16 large activations.
Net wide_inside() {
  Net net;
  for (int stage = 0; stage < 2; ++stage) {
    net.linear(kWidth, kWidth).map([](const Tensor& x) {
      Tensor wide = x.unsqueeze(1).expand({-1, kCopies, -1});
      for (int depth = 0; depth < 16; ++depth) {
        wide = wide.tanh();
      }
      return wide.mean(1);
    });
  }
  return net;
}

/// In activations.
double peak_of(Options options, int microbatches, int steps = 1) {
  options.microbatches = microbatches;
  options.keep_results = false;
  const std::vector<Batch> stream(steps, vector_batch(kRows * microbatches));
  const Net net = wide_inside();
  return static_cast<double>(peak_bytes([&] { trained(net, {2, 2}, options, stream); })) /
         kActivation;
}

TEST(Memory, OneFOneBHoldsThreeMicrobatchesHoweverManyThereAre) {
  for (const int microbatches : {8, 256}) {
    const double peak = peak_of(options_for("1f1b"), microbatches);
    EXPECT_GT(peak, 2 * 16) << microbatches;
    EXPECT_LT(peak, 3 * 16 + 8) << microbatches;
  }
}

TEST(Memory, GPipeHoldsThemAllUnlessItRecomputes) {
  Options options = options_for("gpipe");
  EXPECT_GT(peak_of(options, 16), 2 * 16 * 16);
  options.recompute = true;
  EXPECT_LT(peak_of(options, 16), 2 * 16 + 8);
}

TEST(Memory, StaysFlatOverALongStream) {
  for (const auto& [schedule, held] : {std::pair{"online", 3 + 1},
                                       {"pipedream", 2 + 1},
                                       {"partime", 1 + 1},
                                       {"zero-bubble", 1 + 1}}) {
    EXPECT_LT(peak_of(options_for(schedule), 1, 300), held * 16 + 8) << schedule;
  }
}

TEST(Memory, WeightVersionsAreReused) {
  constexpr int kLarge = 256;
  constexpr double kWeights = kLarge * kLarge * sizeof(double);
  Options options = options_for("online");
  options.optimizer = SGD{.lr = 1e-3};
  const Net net = Net().linear(kLarge, kLarge).tanh().tanh();
  const std::vector<Batch> stream(50,
                                  {at::randn({1, kLarge}, at::kDouble), vector_batch(1).target});
  // A delay of 4 needs 5 versions; then there is the gradient, perhaps in two layouts.
  EXPECT_LT(peak_bytes([&] { trained(net, {1, 1, 1}, options, stream); }), 7.5 * kWeights);
}

}  // namespace
}  // namespace millrace::test
