#pragma once

#include <millrace/options.h>
#include <millrace/pipeline.h>

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "tests/support/net.h"

namespace millrace::test {

inline constexpr double kExact = 1e-9;

inline const std::vector<std::string> kAsynchronous{"online", "pipedream", "partime"};
inline const std::vector<std::string> kSynchronous{"gpipe", "1f1b", "interleaved", "zero-bubble"};
inline const std::vector<std::string> kAccumulating{"online", "gpipe", "1f1b", "interleaved",
                                                    "zero-bubble"};
inline const std::vector<std::string> kPipelined{"online", "pipedream",   "partime",    "gpipe",
                                                 "1f1b",   "interleaved", "zero-bubble"};

/// On the CPU, with SGD: Adam would hide a gradient of the wrong scale.
Options options_for(const std::string& schedule);
/// Under `interleaved`, an even number of chunks makes two chunks a stage.
Plan plan_for(const Options& options, const std::vector<int>& balance);

/// Same names, shapes and numbers. NaN never passes.
testing::AssertionResult near(const State& actual, const State& expected,
                              double tolerance = kExact);
testing::AssertionResult near(const Tensor& actual, const Tensor& expected,
                              double tolerance = kExact);
testing::AssertionResult identical(const State& actual, const State& expected);

/// Pushes the batches, drains, and returns their losses. For a Pipeline or an Engine.
template <class Runner>
std::vector<double> train(Runner& pipeline, const std::vector<Batch>& stream) {
  for (const auto& [input, target] : stream) {
    pipeline.push(input, target);
  }
  pipeline.drain();
  std::vector<double> losses;
  while (const auto result = pipeline.pop({})) {
    losses.push_back(result->loss);
  }
  return losses;
}

/// The state of `net` after one stream.
State trained(const Net& net, const std::vector<int>& balance, const Options& options,
              const std::vector<Batch>& stream);

/// Trains one `make()` in a pipeline and another by the reference, and compares every loss,
/// parameter and buffer. Across processes, it also expects the bits of one.
testing::AssertionResult follows_its_rule(const std::function<Net()>& make,
                                          const std::vector<int>& balance, const Options& options,
                                          const std::vector<Batch>& stream);

template <class Error>
auto throws(const std::string& part_of_message) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(part_of_message));
}

/// A suite that runs once for each schedule that it is instantiated with.
class PerSchedule : public testing::TestWithParam<std::string> {
 protected:
  Options options_ = options_for(GetParam());
};
std::string name_of_schedule(const testing::TestParamInfo<std::string>& info);

/// The most bytes that tensors allocated by `work` hold at once.
std::size_t peak_bytes(const std::function<void()>& work);

}  // namespace millrace::test
