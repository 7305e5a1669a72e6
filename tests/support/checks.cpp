#include "tests/support/checks.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "partition/measure/watched_allocator.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace millrace::test {
namespace {

// The references work on tiny tensors, where OpenMP's threads would only spin.
struct OneThread : testing::Environment {
  void SetUp() override { at::set_num_threads(1); }
};
[[maybe_unused]] const auto* const kOneThread = testing::AddGlobalTestEnvironment(new OneThread);

testing::AssertionResult judge(State state, const std::vector<double>& losses,
                               const std::function<Net()>& make, const std::vector<int>& balance,
                               const Options& options, const std::vector<Batch>& stream) {
  if (rank_count() > 1 && options.replicas <= 1) {
    Options alone = options;
    alone.alone = true;
    const Net twin = make();
    Pipeline pipeline(twin, plan_for(options, balance), alone);
    if (train(pipeline, stream) != losses || !identical(state, twin.state())) {
      return testing::AssertionFailure() << "has other bits than in one process";
    }
  }
  const Net plain = make();
  const std::vector<double> expected_losses = Reference(plain, balance, options).train(stream);
  if (!std::ranges::equal(losses, expected_losses,
                          [](double a, double b) { return std::abs(a - b) <= kExact; })) {
    return testing::AssertionFailure() << "losses " << testing::PrintToString(losses) << ", not "
                                       << testing::PrintToString(expected_losses);
  }
  State expected = plain.state();
  // Batch norm's statistics are then of the first replica's micro-batches alone.
  const auto is_statistic = [&](const auto& named) {
    return options.replicas > 1 && (named.first.find(".running_") != std::string::npos ||
                                    named.first.ends_with("num_batches_tracked"));
  };
  std::erase_if(state, is_statistic);
  std::erase_if(expected, is_statistic);
  return near(state, expected);
}

}  // namespace

Options options_for(const std::string& schedule) {
  return {.loss = cross_entropy,
          .optimizer = SGD{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.01},
          .schedule = schedule,
          .devices = {"cpu"},
          .threads = 1,
          // Every part of the rule gets to matter within a few steps.
          .online = {.delay_per_stage = 2, .damping = 0.9, .reach = 1.25, .ramp = 1}};
}

Plan plan_for(const Options& options, const std::vector<int>& balance) {
  const bool two = options.schedule == "interleaved" && balance.size() % 2 == 0;
  return {.balance = balance, .chunks = options.chunks > 0 ? options.chunks : (two ? 2 : 1)};
}

testing::AssertionResult near(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (!actual.defined() || actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure() << "is missing, or has not the shape " << expected.sizes();
  }
  const auto difference =
      actual.cpu().to(at::kDouble).sub(expected.cpu().to(at::kDouble)).abs().max().item<double>();
  if (difference <= tolerance) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "differs by " << difference;
}

testing::AssertionResult near(const State& actual, const State& expected, double tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " tensors, not " << expected.size();
  }
  for (const auto& [name, tensor] : expected) {
    if (auto result = near(actual.contains(name) ? actual.at(name) : Tensor(), tensor, tolerance);
        !result) {
      return result << " in " << name;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult identical(const State& actual, const State& expected) {
  return near(actual, expected, 0);
}

State trained(const Net& net, const std::vector<int>& balance, const Options& options,
              const std::vector<Batch>& stream) {
  Pipeline pipeline(net, plan_for(options, balance), options);
  train(pipeline, stream);
  return shared(net.state());
}

testing::AssertionResult follows_its_rule(const std::function<Net()>& make,
                                          const std::vector<int>& balance, const Options& options,
                                          const std::vector<Batch>& stream) {
  const Net net = make();
  Pipeline pipeline(net, plan_for(options, balance), options);
  const std::vector<double> losses = train(pipeline, stream);
  testing::AssertionResult verdict =
      rank() == 0 ? judge(net.state(), losses, make, balance, options, stream)
                  : testing::AssertionSuccess();
  if (shared(static_cast<bool>(verdict))) {
    return verdict;
  }
  return testing::AssertionFailure() << verdict.message() << " under " << options.schedule << " at "
                                     << testing::PrintToString(balance);
}

std::string name_of_schedule(const testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::ranges::replace(name, '-', '_');
  return name;
}

std::size_t peak_bytes(const std::function<void()>& work) {
  std::unordered_map<const void*, std::size_t> sizes;
  std::size_t held = 0;
  std::size_t peak = 0;
  {
    const WatchedAllocator watching(
        [&](const void* memory, std::size_t bytes) {
          sizes[memory] = bytes;
          peak = std::max(peak, held += bytes);
        },
        [&](const void* memory) {
          if (const auto known = sizes.extract(memory)) {
            held -= known.mapped();
          }
        });
    work();
  }
  return peak;
}

}  // namespace millrace::test
