#include "tests/datasets/data_folder_test.h"

namespace millrace::experiments {
namespace {

using fixtures::gzip;
using fixtures::idx;
using fixtures::idx_images;
using fixtures::idx_labels;

class Mnist : public DataFolderTest {
 protected:
  const Images train = fixtures::random_images(20, 1, 28, 1);
  const Images test = fixtures::random_images(12, 1, 28, 2);
};

TEST_F(Mnist, EveryLayoutGivesTheSameImages) {
  for (const auto& [split, images] :
       {std::pair<std::string, Images>("train", train), {"t10k", test}}) {
    write_idx("plain/" + split, images);
    write_idx("torchvision/MNIST/raw/" + split, images);
    write("gzipped/" + split + "-images-idx3-ubyte.gz", gzip(idx_images(images)));
    write("gzipped/" + split + "-labels-idx1-ubyte.gz", gzip(idx_labels(images)));
    // A browser may decompress a file and keep its name.
    write("dotted/" + split + "-images.idx3-ubyte.gz", idx_images(images));
    write("dotted/" + split + "-labels.idx1-ubyte", idx_labels(images));
  }
  write_numbered_pngs("images/training", train);
  write_numbered_pngs("images/testing", test);

  for (const char* path : {"plain", "gzipped", "dotted", "torchvision", "torchvision/MNIST",
                           "torchvision/MNIST/raw", "images"}) {
    const ImageDataset data = load({.path = path, .limits = {.train = 17}});
    EXPECT_EQ(data.classes, 10) << path;
    EXPECT_TRUE(same_images(data.train, fixtures::slice(train, 0, 17))) << path;
    EXPECT_TRUE(same_images(data.test, test)) << path;
    EXPECT_THAT(loading({.path = path, .limits = {.test = 13}}), is_refused_with("12 or fewer"));
  }
}

TEST_F(Mnist, EvaluationNeedsOnlyTheTestFiles) {
  write_idx("t10k", test);
  EXPECT_TRUE(same_images(load({.test_only = true}).train, fixtures::slice(test, 0, 0)));
  EXPECT_THAT(loading(), is_refused_with("train-images-idx3-ubyte is missing"));
}

TEST_F(Mnist, FashionIsKnownByItsLabelsOrItsFolder) {
  Images official = test;
  official.labels = {9, 2, 1, 1, 6, 1, 4, 6, 5, 7, 4, 5};
  write_idx("official/t10k", official);
  write_idx("other/t10k", test);
  write_idx("root/FashionMNIST/raw/t10k", test);
  EXPECT_EQ(load({.path = "official", .test_only = true}).name, "fashion-mnist");
  EXPECT_EQ(load({.path = "root", .test_only = true}).name, "fashion-mnist");
  EXPECT_EQ(load({.path = "other", .test_only = true}).name, "mnist");
  EXPECT_THAT(load({.name = "mnist", .path = "official", .test_only = true}).notes,
              testing::ElementsAre(testing::HasSubstr("holds fashion-mnist, not mnist")));
}

TEST_F(Mnist, NamesWhatIsWrongWithTheImagesEvenIfFewAreNeeded) {
  const std::string whole = idx_images(test);
  const std::string packed = gzip(whole);
  std::string wrong_checksum = packed;
  wrong_checksum.end()[-5] ^= 1;
  const std::string noise = whole + idx_images(fixtures::random_images(1500, 1, 28, 3));
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "cut off inside its header"},
      {idx_labels(test), "not an IDX file of images"},
      {idx({12, 0, 28}, ""), "is empty"},
      {idx({~0U, ~0U, ~0U}, "x"), "more than the file holds"},
      {gzip(idx({12, 2800, 2800}, "x")), "more than the file holds"},
      {gzip(idx({12, 9600, 9600}, noise)), "limit of 1024 MiB"},
      {whole.substr(0, whole.size() - 1), "cut off after 11 of the 12"},
      {packed.substr(0, packed.size() - 1), "cut off in the middle of its gzip data"},
      {wrong_checksum, "damaged gzip data"},
      {gzip(noise), "goes on after the 12 samples"},
      {idx_images(train), "claims 12 labels, but"}};
  write_idx("t10k", test);
  for (const auto& [content, cause] : cases) {
    write("t10k-images-idx3-ubyte", content);
    const auto one_image = loading({.limits = {.test = 1}, .test_only = true});
    EXPECT_THAT(one_image, is_refused_with(cause));
    EXPECT_THAT(one_image, is_refused_with("t10k-images-idx3-ubyte"));
  }
}

TEST_F(Mnist, RefusesOtherLabelsAndSplitsOfDifferentSizes) {
  Images letters = test;
  letters.labels[2] = 26;
  write_idx("train", fixtures::random_images(3, 1, 14, 1));
  write_idx("t10k", letters);
  EXPECT_THAT(loading(), is_refused_with("sample 3 has label 26"));
  write_idx("t10k", test);
  EXPECT_THAT(loading(), is_refused_with("14x14, but test images of 28x28"));
}

}  // namespace
}  // namespace millrace::experiments
