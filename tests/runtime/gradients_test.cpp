// A gradient that is not finite, although the loss is.

#include <millrace/error.h>

#include "tests/support/checks.h"
#include "tests/support/ranks.h"

namespace millrace::test {
namespace {

class BadGradient : public PerSchedule {
 protected:
  /// The square root of a ReLU's 0 has an infinite slope.
  static Net make() {
    return Net()
        .linear(kWidth, kWidth)
        .map([](const Tensor& x) { return x.relu().add(x.mul(0)).sqrt(); })
        .linear(kWidth, kWidth)
        .linear(kWidth, kClasses);
  }

  const std::vector<Batch> stream_ = vector_batches(std::vector(12, 8));
};

INSTANTIATE_TEST_SUITE_P(Schedules, BadGradient, testing::ValuesIn(kPipelined), name_of_schedule);

TEST_P(BadGradient, IsSkippedAndCounted) {
  options_.on_nonfinite = OnNonFinite::skip;
  const bool is_exact = std::ranges::count(kSynchronous, GetParam()) > 0;
  for (const std::vector<int>& balance : {std::vector{2, 2}, {1, 3}}) {
    const Net net = make();
    Pipeline pipeline(net, plan_for(options_, balance), options_);
    train(pipeline, stream_);
    EXPECT_TRUE(shared(pipeline.stats().skipped == (GetParam() == "partime" ? 10 : 12)));
    const State state = shared(net.state());
    EXPECT_TRUE(near(state.at("0.weight"), make().state().at("0.weight"), 0));
    // An asynchronous stage after the bad layer has updated by then.
    EXPECT_EQ(static_cast<bool>(identical(state, make().state())), is_exact || balance[0] == 1);
  }
}

TEST_P(BadGradient, StopsTheRunAndNamesTheLayer) {
  EXPECT_THAT([&] { trained(make(), {2, 2}, options_, stream_); },
              throws<NonFiniteLoss>("in layer '0' or layer '1' at step"));
}

}  // namespace
}  // namespace millrace::test
