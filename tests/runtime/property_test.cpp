// Random networks, cuts, schedules, options and batch sizes against the reference.
// MILLRACE_PROPERTY_CASES sets how many; a failure names the seed of its case.

#include <cstdlib>

#include "tests/support/checks.h"
#include "tests/support/dice.h"

namespace millrace::test {
namespace {

void add_residual_block(Net& net) {
  net.custom<Tensors, Tensor>(
         [](const Tensor& x, const Tensors& w) { return Tensors{x.mul(w[0]), x}; }, {{4}})
      .custom<Tensors, Tensors>(
          [](const Tensors& x, const Tensors& w) {
            return Tensors{x[0].tanh().matmul(w[0]), x[1]};
          },
          {{4, 4}})
      .custom<Tensor, Tensors>([](const Tensors& x, const Tensors&) { return x[0].add(x[1]); });
}

/// Every block keeps the shape [N, 2, 4, 4].
Net random_net(int seed, bool may_tie) {
  Dice dice(seed);
  Net net(at::kDouble, seed);
  net.conv(2, 2);
  for (int blocks = dice.between(1, 6); blocks > 0; --blocks) {
    switch (dice.between(0, 6)) {
      case 0:
        net.conv(2, 2).relu_in_place();
        break;
      case 1:
        net.batch_norm(2);
        break;
      case 2:
        net.layer_norm(4).tanh();
        break;
      case 3:
        net.map([](const Tensor& x) { return x.transpose(2, 3); });
        break;
      case 4:
        add_residual_block(net);
        break;
      case 5:
        may_tie ? net.again(0) : net.tanh();
        break;
      default:
        net.linear(4, 4);
    }
  }
  net.flatten().linear(32, kClasses);
  for (const Tensor& parameter : net.parameters()) {
    parameter.set_requires_grad(!dice.one_in(6));
  }
  return net;
}

std::vector<int> random_balance(Dice& dice, int layers, int chunks) {
  std::vector<int> balance(chunks, 1);
  for (int left = layers - chunks; left > 0; --left) {
    ++balance[dice.between(0, chunks - 1)];
  }
  return balance;
}

TEST(Property, EveryScheduleFollowsItsRule) {
  const char* wanted = std::getenv("MILLRACE_PROPERTY_CASES");
  for (int seed = 0; seed < (wanted != nullptr ? std::stoi(wanted) : 200); ++seed) {
    Dice dice(-1 - seed);
    Options options = options_for(kPipelined[dice.between(0, 6)]);
    const bool exact = std::ranges::count(kSynchronous, options.schedule) > 0;
    const bool accumulates = std::ranges::count(kAccumulating, options.schedule) > 0;
    const auto make = [=] { return random_net(seed, accumulates); };
    const int layers = make().size();

    options.optimizer =
        SGD{.lr = 0.02, .momentum = 0.45 * dice.between(0, 2), .weight_decay = 0.01};
    options.chunks = options.schedule == "interleaved" ? dice.between(1, 3) : 1;
    options.microbatches = accumulates ? dice.between(1, 7) : 1;
    options.clip_norm = accumulates && dice.one_in(3) ? 0.5 : 0;
    options.recompute = dice.one_in(3);
    options.on_nonfinite = dice.one_in(4) ? OnNonFinite::skip : OnNonFinite::stop;
    options.max_in_flight = dice.between(0, 3);
    options.online = {dice.between(0, 3), 0.25 * dice.between(0, 4), 0.5 * dice.between(0, 4),
                      dice.between(0, 2)};
    if (seed % 2 == 0) {
      options.online = {.delay_per_stage = seed % 4 / 2, .ramp = options.online.ramp};
    }
    const int stages = dice.between(1, std::min(6, layers / options.chunks));

    const int usual_rows = dice.between(1, 9);
    std::vector<int> rows(dice.between(1, exact ? 3 : 12));
    for (int& count : rows) {
      count = dice.one_in(4) ? dice.between(1, 9) : usual_rows;
    }
    const std::vector<int> balance = random_balance(dice, layers, stages * options.chunks);
    options.replicas = dice.one_in(2) ? dice.between(1, std::min(options.microbatches, 3)) : 1;
    ASSERT_TRUE(follows_its_rule(make, balance, options, image_batches(rows))) << "seed " << seed;
  }
}

}  // namespace
}  // namespace millrace::test
