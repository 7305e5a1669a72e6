// The ordering of the GPU path, on the auditing back end.

#include "tests/support/audit.h"

#include <millrace/error.h>

#include <cmath>

#include "runtime/engine/engine.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"

namespace millrace::test {
namespace {

using Role = Audit::Role;
using testing::Contains;
using testing::HasSubstr;

struct DeviceLayout {
  std::vector<std::string> devices;
  Link link = Link::automatic;
  at::Device callers_device = at::kCPU;
};

const at::Device kSecondGpu(at::kCUDA, 1);
const std::vector<DeviceLayout> kPlacements{{{"cuda:0"}},
                                            {{"cuda:0"}, Link::nccl},
                                            {{"cuda:0"}, Link::copy},
                                            {{"cuda"}},
                                            {{"cuda"}, Link::copy},
                                            {{"cuda:0", "cuda:1"}, Link::automatic, kSecondGpu},
                                            {{"cuda:1"}, Link::automatic, kSecondGpu},
                                            {{"cpu", "cuda:0", "cpu", "cuda:1"}},
                                            {{"cuda:0", "cpu"}, Link::automatic, kSecondGpu}};

struct Audited {
  State state;
  std::vector<double> losses;
  std::set<std::string> findings{};
};

/// Uses every call, and touches the weights on the caller's stream whenever that is allowed.
Audited exercise(const Net& net, const Options& options, const std::vector<Batch>& stream,
                 Backend& backend, at::Device callers_device) {
  Engine engine(flatten(net), plan_for(options, even_balance(net.size(), 4)), options, backend);
  Audited audited;
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (std::size_t step = 0; step < stream.size(); ++step) {
      engine.push(stream[step].input, stream[step].target);
      if (step == 7) {
        engine.push(stream[0].input);
        audited.losses.push_back(engine.evaluate({stream[0], stream[1]}).back().loss);
        audited.state = engine.weights();
      }
    }
    if (epoch == 0) {
      const ScratchFolder folder;
      engine.save(folder.path());
      engine.push(stream[0].input, stream[0].target);
      engine.load(folder.path());
    }
    engine.drain();
    backend.current_stream(callers_device)->run([&] {
      for (const Tensor& parameter : net.parameters()) {
        parameter.variable_data().mul_(0.99);
      }
    });
    // The caller's one stream stands for those of all devices, and the host.
    if (engine.plan().devices != std::vector<std::string>(engine.plan().stages(), "cuda:0")) {
      backend.current_stream(callers_device)->synchronize();
    }
  }
  while (const auto result = engine.pop({})) {
    audited.losses.push_back(std::isnan(result->loss) ? result->output.sum().item<double>()
                                                      : result->loss);
  }
  return audited;
}

Audited audit(const Net& net, Options options, const DeviceLayout& placement,
              const std::vector<Batch>& stream, Audit::Settings settings = {}) {
  options.devices = placement.devices;
  options.link = placement.link;
  settings.gpus = 4;
  settings.callers_device = placement.callers_device;
  Audit backend(settings);
  Audited audited = exercise(net, options, stream, backend, at::Device(at::kCUDA, 0));
  audited.findings = Audit::findings();
  return audited;
}

class Ordering : public PerSchedule {
 protected:
  void expect_clean_everywhere(const std::function<Net()>& make, const std::vector<Batch>& stream) {
    // As on a GPU, so that the bits are the same.
    options_.compile = false;
    const Audited on_cpu = exercise(make(), options_, stream, system_backend(), at::kCPU);
    for (std::size_t i = 0; i < kPlacements.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "placement " << i);
      const Audited audited = audit(make(), options_, kPlacements[i], stream, {.jitter = i == 3});
      EXPECT_THAT(audited.findings, testing::IsEmpty());
      EXPECT_TRUE(identical(audited.state, on_cpu.state));
      EXPECT_EQ(audited.losses, on_cpu.losses);
    }
  }
};
INSTANTIATE_TEST_SUITE_P(All, Ordering, testing::ValuesIn(kPipelined), name_of_schedule);

TEST_P(Ordering, IsCleanOnEveryLink) {
  options_.optimizer = Adam{.lr = 0.01};
  expect_clean_everywhere([] { return conv_net(); }, image_batches(std::vector(9, 4)));
}

TEST_P(Ordering, IsCleanWithTiesClippingRecomputationAndSkipping) {
  const bool accumulates = std::ranges::count(kAccumulating, GetParam()) > 0;
  options_.recompute = true;
  options_.on_nonfinite = OnNonFinite::skip;
  options_.clip_norm = accumulates ? 0.1 : 0;
  if (accumulates) {
    options_.microbatches = 2;
    expect_clean_everywhere(tied_net, batches(std::vector(9, 2), token_batch));
  } else {
    expect_clean_everywhere([] { return conv_net(); }, image_batches(std::vector(9, 2)));
  }
}

TEST_P(Ordering, NoWorkerWaitsForItsGpuAndOneThreadUsesNccl) {
  options_.devices = {"cuda"};
  options_.clip_norm = GetParam() == "1f1b" ? 0.1 : 0;
  const Net net = conv_net();
  Audit backend({.gpus = 4});
  Engine engine(flatten(net), plan_for(options_, {2, 3, 3, 2}), options_, backend);
  Audit::take_counts();
  train(engine, image_batches(std::vector(10, 4)));
  const Audit::Counts counts = Audit::take_counts();
  EXPECT_EQ(counts.worker_synchronizations, 0);
  EXPECT_EQ(counts.threads_using_communicators, 1);
  EXPECT_GE(counts.communicator_transfers, 10 * 3 * 2);
  EXPECT_GE(counts.pinned_buffers, 10 * 4);
}

TEST_P(Ordering, AFailedTransferOrABadLossReachesTheCaller) {
  options_.devices = {"cuda"};
  std::vector<Batch> stream = vector_batches(std::vector(40, 4));
  const auto run = [&](const Audit::Settings& settings) {
    const Net net = mlp();
    Audit backend(settings);
    Engine engine(flatten(net), plan_for(options_, {1, 1, 2, 1}), options_, backend);
    train(engine, stream);
  };
  EXPECT_THAT([&] { run({.transfers_until_failure = 20}); }, throws<Error>("the cable fell out"));
  stream[4].input.tensor().fill_(NAN);
  EXPECT_THAT([&] { run({}); }, throws<NonFiniteLoss>("step 5"));
}

TEST(Audit, CountsAWorkersSynchronization) {
  Options options = options_for("online");
  options.devices = {"cuda"};
  options.on_nonfinite = OnNonFinite::skip;
  const Net net = mlp();
  Audit backend({});
  Engine engine(flatten(net), {{2, 3}}, options, backend);
  train(engine, vector_batches({4}));
  EXPECT_GT(Audit::take_counts().worker_synchronizations, 0);
}

std::set<std::string> findings_with(const DeviceLayout& placement, const Audit::Settings& fault) {
  return audit(conv_net(), options_for("online"), placement, image_batches(std::vector(12, 2)),
               fault)
      .findings;
}

TEST(Audit, CatchesEachKindOfRemovedWait) {
  const DeviceLayout one_gpu{{"cuda:0"}};
  const DeviceLayout nccl{{"cuda"}};
  const DeviceLayout copies{{"cuda"}, Link::copy};
  const std::vector<std::tuple<const char*, DeviceLayout, Role, Role>> waits{
      {"a message on one GPU", one_gpu, Role::compute, Role::compute},
      {"an input", one_gpu, Role::compute, Role::transfer},
      {"the caller's weights", one_gpu, Role::compute, Role::caller},
      {"a result", one_gpu, Role::host, Role::transfer},
      {"a drain", one_gpu, Role::host, Role::compute},
      {"a send", nccl, Role::transfer, Role::compute},
      {"fresh memory", copies, Role::transfer, Role::transfer},
      {"an input on a GPU",
       {{"cuda:0"}, Link::automatic, kSecondGpu},
       Role::transfer,
       Role::caller}};
  for (const auto& [what, placement, waiting, awaited] : waits) {
    EXPECT_THAT(findings_with(placement, {.dropped_wait = std::pair(waiting, awaited)}),
                Contains(HasSubstr("unordered")))
        << "the wait for " << what;
  }
}

TEST(Audit, CatchesMemoryThatIsReleasedTooEarly) {
  EXPECT_THAT(findings_with({{"cuda:0"}}, {.dropped_retain = Role::compute}),
              Contains(HasSubstr("is released")));
  EXPECT_THAT(findings_with({{"cuda"}}, {.dropped_retain = Role::transfer}),
              Contains(HasSubstr("is released")));
}

}  // namespace
}  // namespace millrace::test
