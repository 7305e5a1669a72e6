#include <algorithm>
#include <cstdlib>

#include "tests/datasets/data_folder_test.h"

namespace millrace::experiments {
namespace {

using Recognition = DataFolderTest;

TEST_F(Recognition, SeveralDataSetsNeedAName) {
  const Images digits = fixtures::random_images(2, 1, 28, 1);
  const Images clothes = fixtures::random_images(2, 1, 28, 2);
  write_idx("MNIST/raw/t10k", digits);
  write_idx("FashionMNIST/raw/t10k", clothes);
  write("cifar-10-python.tar.gz", "");
  for (const char* phrase : {"cifar10 in", " mnist in", "fashion-mnist in", "--dataset"}) {
    EXPECT_THAT(loading(), is_refused_with(phrase));
  }
  EXPECT_TRUE(same_images(load({.name = "mnist", .test_only = true}).test, digits));
  EXPECT_TRUE(same_images(load({.name = "fashion-mnist", .test_only = true}).test, clothes));
}

TEST_F(Recognition, SaysWhatItLookedFor) {
  write("notes/a.txt", "text");
  EXPECT_THAT(loading(), is_refused_with("not recognised"));
  EXPECT_THAT(loading({"cifar10"}), is_refused_with("holds neither"));
  EXPECT_THAT(loading({"mnist"}), is_refused_with("MNIST/raw"));
  EXPECT_THAT(loading({"folder"}), is_refused_with("two or more folders"));
  EXPECT_THAT(loading({"mnist", "notes/a.txt"}), is_refused_with("takes a folder"));
  EXPECT_THAT(loading({"imagenet"}), is_refused_with("no data set named 'imagenet'"));
  EXPECT_THAT(loading({.path = "absent"}), is_refused_with("absent does not exist"));
  std::filesystem::create_symlink("loop", folder / "loop");
  EXPECT_THAT(loading({.path = "loop"}), is_refused_with("loop cannot be read"));
  write("cifar-100-binary/train.bin", "");
  EXPECT_THAT(loading(), is_refused_with("CIFAR-100"));
}

TEST(Shapes, TakeAResolutionAndCanBeTestOnly) {
  const ImageDataset data = load_dataset({.limits = {5, 2}, .resolution = 8, .test_only = true});
  EXPECT_TRUE(same_images(data.train, {3, 8, 8}));
  EXPECT_EQ(data.test.pixels.size(), 2 * 3 * 8 * 8);
  EXPECT_THAT([] { load_dataset({.resolution = 0}); }, is_refused_with("--resolution 0"));
}

/// Nothing, unless MILLRACE_DATA has that entry.
std::optional<std::filesystem::path> real_data(const char* entry) {
  const char* root = std::getenv("MILLRACE_DATA");
  if (root == nullptr || !std::filesystem::exists(std::filesystem::path(root) / entry)) {
    return std::nullopt;
  }
  return std::filesystem::path(root) / entry;
}

TEST(RealData, Cifar10IsTheSameInBothLayouts) {
  const auto binary = real_data("cifar-10-batches-bin");
  const auto python = real_data("cifar-10-batches-py");
  if (!binary || !python) {
    GTEST_SKIP() << "MILLRACE_DATA lacks cifar-10-batches-bin or cifar-10-batches-py";
  }
  const ImageDataset expected = load_dataset({.path = *binary});
  const ImageDataset found = load_dataset({.path = *python});
  EXPECT_EQ(std::ranges::count(found.train.labels, 7), 5000);
  EXPECT_TRUE(same_images(found.train, expected.train));
  EXPECT_TRUE(same_images(found.test, expected.test));
}

TEST(RealData, TheOfficialMnistTestFilesAreRead) {
  const auto path = real_data("mnist-test");
  if (!path) {
    GTEST_SKIP() << "MILLRACE_DATA lacks mnist-test";
  }
  const ImageDataset data =
      load_dataset({.name = "fashion-mnist", .path = *path, .test_only = true});
  EXPECT_THAT(data.notes, testing::ElementsAre(testing::HasSubstr("holds mnist")));
  EXPECT_EQ(data.test.pixels.size(), 10'000 * 28 * 28);
  EXPECT_EQ(std::ranges::count(data.test.labels, 1), 1135);
}

}  // namespace
}  // namespace millrace::experiments
