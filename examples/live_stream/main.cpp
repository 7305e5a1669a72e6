// Learns from a live stream. Frames come at a fixed rate, and one is NaN. Each gets its prediction
// without waiting for the next. Its label comes five frames later, or never.

#include <millrace/millrace.h>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <iostream>
#include <limits>
#include <thread>

namespace {

namespace nn = torch::nn;
using Clock = std::chrono::steady_clock;
using Outcome = millrace::Result::Outcome;

constexpr int kFrames = 600;
constexpr int kBrokenFrame = 301;
constexpr int kLabelDelay = 5;
constexpr int kReportEvery = 100;
constexpr std::chrono::milliseconds kFramePeriod{5};

/// In which quarter of the picture a frame has its bright patch.
std::int64_t label_of(std::int64_t frame) { return (frame * frame + frame / 7) % 4; }

torch::Tensor capture(std::int64_t frame) {
  torch::Tensor image = torch::randn({1, 1, 16, 16});
  image.narrow(2, label_of(frame) / 2 * 8, 8).narrow(3, label_of(frame) % 2 * 8, 8).add_(1);
  return frame == kBrokenFrame ? image.fill_(std::numeric_limits<float>::quiet_NaN()) : image;
}

/// Returns the accuracy on the last frames.
double watch(millrace::Pipeline& pipeline, Clock::time_point start) {
  double accuracy = 0;
  int correct = 0;
  std::vector<double> latencies;
  for (std::int64_t frame = -1; frame + 1 < kFrames;) {
    const millrace::Result result = pipeline.pop(std::chrono::minutes(1)).value();
    if (result.outcome == Outcome::skipped) {
      std::cout << "frame " << result.index << " was not finite, and was left out\n";
    }
    if (result.outcome != Outcome::predicted) {
      continue;  // A label's result has only the loss.
    }
    frame = result.index;
    const Clock::duration latency = Clock::now() - (start + frame * kFramePeriod);
    latencies.push_back(std::chrono::duration<double, std::milli>(latency).count());
    correct += result.output.argmax().item<std::int64_t>() == label_of(frame) ? 1 : 0;
    if (std::ssize(latencies) == kReportEvery) {
      std::ranges::sort(latencies);
      accuracy = static_cast<double>(std::exchange(correct, 0)) / kReportEvery;
      std::cout << "up to frame " << frame << ": accuracy " << accuracy << ", median latency "
                << latencies[kReportEvery / 2] << " ms\n";
      latencies.clear();
    }
  }
  return accuracy;
}

}  // namespace

int main() {
  torch::manual_seed(0);
  const nn::Sequential net(nn::Conv2d(nn::Conv2dOptions(1, 8, 4).stride(2)), nn::ReLU(),
                           nn::Conv2d(nn::Conv2dOptions(8, 8, 3).stride(2)), nn::ReLU(),
                           nn::Flatten(), nn::Linear(8 * 3 * 3, 4));
  const millrace::Options options{.stages = 2,
                                  .loss = millrace::cross_entropy,
                                  .optimizer = millrace::Adam{.lr = 2e-3},
                                  .on_nonfinite = millrace::OnNonFinite::skip,
                                  .max_unlabelled = kLabelDelay + 1};
  const millrace::Batch sample{capture(0), torch::tensor({label_of(0)})};
  millrace::Pipeline pipeline(net, millrace::balance(net, sample, options), options);

  const Clock::time_point start = Clock::now();
  std::future<double> accuracy = std::async(std::launch::async, watch, std::ref(pipeline), start);
  for (int frame = 0; frame < kFrames; ++frame) {
    std::this_thread::sleep_until(start + frame * kFramePeriod);
    pipeline.push(capture(frame));
    if (const int earlier = frame - kLabelDelay; earlier >= 0 && earlier % 3 != 0) {
      pipeline.label(earlier, torch::tensor({label_of(earlier)}));
    }
  }
  pipeline.drain();
  return accuracy.get() > 0.9 && pipeline.stats().skipped == 1 ? 0 : 1;
}
