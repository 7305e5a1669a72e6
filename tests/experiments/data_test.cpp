#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <set>
#include <stdexcept>
#include <vector>

#include "experiments/data/batch.h"
#include "experiments/data/device_images.h"
#include "experiments/data/formats/image_dataset.h"
#include "experiments/data/prefetcher.h"
#include "experiments/data/sampler.h"
#include "tests/experiments/helpers.h"

namespace millrace::experiments {
namespace {

using testing::DoubleEq;
using testing::ElementsAre;
using Indices = std::vector<std::int64_t>;

Indices epoch_order(Sampler sampler, std::int64_t epoch) {
  Indices order;
  for (auto number = sampler.steps_in(epoch); number < sampler.steps_in(epoch + 1); ++number) {
    const Step step = sampler.step(number);
    order.insert(order.end(), step.samples.begin(), step.samples.end());
  }
  return order;
}

TEST(Sampler, BatchesIncludeTheShortLastOne) {
  Sampler sampler({.samples = 5, .batch_size = 2, .shuffle = false});
  EXPECT_EQ(sampler.steps_in(2), 6);
  EXPECT_THAT(sampler.step(1).samples, ElementsAre(2, 3));
  EXPECT_FALSE(sampler.step(1).ends_epoch);
  EXPECT_THAT(sampler.step(2).samples, ElementsAre(4));
  EXPECT_TRUE(sampler.step(2).ends_epoch);
  EXPECT_EQ(sampler.step(3).epoch, 1);
  EXPECT_EQ(sampler.step(3).samples_seen, 7);
  EXPECT_THAT(sampler.batch_sizes(2), ElementsAre(2));
  EXPECT_THAT(sampler.batch_sizes(3), ElementsAre(2, 1));
}

TEST(Sampler, DropLastLeavesItOut) {
  Sampler sampler({.samples = 5, .batch_size = 2, .drop_last = true, .shuffle = false});
  EXPECT_EQ(sampler.steps_in(2), 4);
  EXPECT_THAT(sampler.step(2).samples, ElementsAre(0, 1));
  EXPECT_EQ(sampler.step(2).samples_seen, 6);
  EXPECT_THAT(sampler.batch_sizes(4), ElementsAre(2));
}

TEST(Sampler, ABatchLargerThanTheDataIsAllOfIt) {
  Sampler sampler({.samples = 3, .batch_size = 8, .shuffle = false});
  EXPECT_THAT(sampler.step(1).samples, ElementsAre(0, 1, 2));
  EXPECT_THAT(sampler.batch_sizes(2), ElementsAre(3));
}

TEST(Sampler, RefusesAnEpochWithoutAStep) {
  EXPECT_THAT([] { Sampler({.samples = 3, .batch_size = 4, .drop_last = true}); },
              is_refused_with("--drop-last"));
  EXPECT_THAT([] { Sampler({.kind = SamplerKind::window, .samples = 3, .batch_size = 4}); },
              is_refused_with("--stream window"));
}

TEST(Sampler, EachSeedAndEpochHasItsOwnPermutation) {
  Indices all(50);
  std::iota(all.begin(), all.end(), 0);
  std::set<Indices> orders;
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    for (std::int64_t epoch = 0; epoch < 3; ++epoch) {
      const Indices order =
          epoch_order(Sampler({.samples = 50, .batch_size = 7, .seed = seed}), epoch);
      EXPECT_TRUE(std::ranges::is_permutation(order, all));
      EXPECT_EQ(order, epoch_order(Sampler({.samples = 50, .batch_size = 1, .seed = seed}), epoch));
      orders.insert(order);
    }
  }
  EXPECT_EQ(orders.size(), 9);
}

TEST(Sampler, TheOrderForASeedNeverChanges) {
  EXPECT_THAT(epoch_order(Sampler({.samples = 8, .seed = 1}), 0),
              ElementsAre(1, 3, 5, 2, 0, 6, 7, 4));
}

TEST(Sampler, WindowEqualsAReplayBatchKeptAcrossEpochs) {
  constexpr std::int64_t kSamples = 7;
  constexpr std::int64_t kSlots = 3;
  Sampler window(
      {.kind = SamplerKind::window, .samples = kSamples, .batch_size = kSlots, .seed = 5});

  Indices replay(kSlots);
  std::int64_t seen = 0;
  std::int64_t steps = 0;
  for (std::int64_t epoch = 0; epoch < 4; ++epoch) {
    for (const auto sample : epoch_order(Sampler({.samples = kSamples, .seed = 5}), epoch)) {
      replay[seen++ % kSlots] = sample;
      if (seen >= kSlots) {
        const Step step = window.step(steps++);
        EXPECT_EQ(step.samples, replay);
        EXPECT_EQ(step.samples_seen, seen);
        EXPECT_EQ(step.epoch, epoch);
        EXPECT_EQ(step.ends_epoch, seen % kSamples == 0);
      }
    }
    EXPECT_EQ(window.steps_in(epoch + 1), steps);
  }
}

TEST(Prefetcher, GivesItemsInOrderAndThenTheFailure) {
  Prefetcher<std::int64_t> squares(
      100, [](std::int64_t i) { return i < 50 ? i * i : throw std::runtime_error("no more"); });
  for (std::int64_t i = 0; i < 50; ++i) {
    EXPECT_EQ(squares.next(), i * i);
  }
  EXPECT_THROW(squares.next(), std::runtime_error);
}

TEST(Prefetcher, RunsAheadUpToItsCapacityAndCanBeAbandoned) {
  constexpr int kCapacity = Prefetcher<int>::kCapacity;
  std::atomic<int> made = 0;
  {
    const Prefetcher<int> endless(1'000'000, [&](std::int64_t) { return ++made; });
    while (made < kCapacity) {
      std::this_thread::yield();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  EXPECT_EQ(made, kCapacity);
}

TEST(Shapes, AnImageDependsOnlyOnItsSplitAndIndex) {
  const ImageDataset few = make_shapes({.train = 10, .test = 10});
  const ImageDataset more = make_shapes({.train = 300, .test = 1});
  EXPECT_TRUE(few.synthetic);
  EXPECT_TRUE(std::ranges::equal(few.train.plane(std::span(few.train.pixels), 9, 2),
                                 more.train.plane(std::span(more.train.pixels), 9, 2)));
  EXPECT_NE(few.train.pixels, few.test.pixels);
  EXPECT_EQ(std::set(more.train.labels.begin(), more.train.labels.end()).size(), more.classes);
}

TEST(Normalization, IsPerChannelAndSurvivesMetadata) {
  const Images images{
      .channels = 2, .height = 1, .width = 1, .pixels = {0, 51, 255, 51}, .labels = {0, 0}};
  const Normalization normalization = measure_normalization(images);
  EXPECT_THAT(normalization.mean, ElementsAre(0.5, DoubleEq(0.2)));
  EXPECT_THAT(normalization.stddev, ElementsAre(0.5, 1));
  EXPECT_EQ(normalization_from(to_metadata(normalization), 2), normalization);
  EXPECT_EQ(normalization_from({}, 2), std::nullopt);
}

TEST(Normalization, RefusesDamagedMetadata) {
  for (const char* stddev : {"[1, 1]", "[0]", "[\"1\"]", "1", "[1e999]", ""}) {
    const Metadata metadata{{"normalize.mean", "[0]"}, {"normalize.std", stddev}};
    EXPECT_THAT([&] { normalization_from(metadata, 1); }, is_refused_with("normalize.std"));
  }
}

TEST(DeviceImages, GiveTheSameBitsAsTheHost) {
  const ImageDataset data = make_shapes({.train = 9, .test = 1});
  const std::vector<std::int64_t> samples{8, 0, 3, 3};
  for (const Preprocessing& preprocessing :
       {Preprocessing{}, Preprocessing{measure_normalization(data.train), at::kDouble}}) {
    const TensorBatch expected = gather(data.train, samples, preprocessing);
    const TensorBatch batch = DeviceImages(data.train, preprocessing, at::kCPU).gather(samples);
    EXPECT_TRUE(batch.inputs.equal(expected.inputs));
    EXPECT_TRUE(batch.targets.equal(expected.targets));
    const std::vector<Crop> crops{{-4, 4, true}, {4, -4, false}, {0, 0, true}, {1, -2, true}};
    EXPECT_TRUE(DeviceImages(data.train, preprocessing, at::kCPU)
                    .gather(samples, crops)
                    .inputs.equal(gather(data.train, samples, preprocessing, crops).inputs));
  }
}

TEST(Augmentation, PadsWithBlackThenCropsThenFlips) {
  const Images image{
      .channels = 1, .height = 2, .width = 3, .pixels = {1, 2, 3, 4, 5, 6}, .labels = {0}};
  const auto bytes = [&](const Crop& crop) {
    const at::Tensor inputs =
        gather(image, Indices{0}, {}, {&crop, 1}).inputs.mul(255).round().to(at::kLong);
    return Indices(inputs.data_ptr<std::int64_t>(), inputs.data_ptr<std::int64_t>() + 6);
  };
  EXPECT_THAT(bytes({}), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_THAT(bytes({.down = 1, .right = -1}), ElementsAre(0, 4, 5, 0, 0, 0));
  EXPECT_THAT(bytes({.down = -1, .right = 1, .flipped = true}), ElementsAre(0, 0, 0, 0, 3, 2));
}

TEST(Augmentation, DrawsEveryCropByTheSeedTheEpochAndTheSample) {
  using Drawn = std::tuple<std::int64_t, std::int64_t, bool>;
  const auto draw = [](std::uint64_t seed, std::int64_t epoch, const Indices& samples) {
    std::vector<Drawn> drawn;
    for (const Crop& crop : draw_crops(seed, epoch, samples)) {
      drawn.emplace_back(crop.down, crop.right, crop.flipped);
    }
    return drawn;
  };
  Indices samples(4000);
  std::iota(samples.begin(), samples.end(), 0);
  const std::vector<Drawn> all = draw(0, 0, samples);
  const std::set<Drawn> distinct(all.begin(), all.end());
  EXPECT_EQ(distinct.size(), 9 * 9 * 2);
  EXPECT_EQ(*distinct.begin(), Drawn(-4, -4, false));
  EXPECT_EQ(*distinct.rbegin(), Drawn(4, 4, true));
  EXPECT_THAT(draw(0, 0, {17, 3}), ElementsAre(all[17], all[3]));
  EXPECT_NE(draw(1, 0, samples), all);
  EXPECT_NE(draw(0, 1, samples), all);
}

}  // namespace
}  // namespace millrace::experiments
