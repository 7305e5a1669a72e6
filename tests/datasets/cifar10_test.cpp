#include "tests/datasets/data_folder_test.h"

namespace millrace::experiments {
namespace {

using fixtures::binary_batch;
using fixtures::gzip;
using fixtures::python_batch;
using fixtures::slice;
using fixtures::tar;

class Cifar10 : public DataFolderTest {
 protected:
  /// Record i has label i mod 10, and its three planes hold 1, 2 and 3.
  static std::string records(int count) {
    const std::string planes = std::string(1024, 1) + std::string(1024, 2) + std::string(1024, 3);
    std::string bytes;
    for (int i = 0; i < count; ++i) {
      bytes += static_cast<char>(i % 10) + planes;
    }
    return bytes;
  }

  auto loading_archive(const std::string& content) {
    return loading({.path = write("data.tar.gz", content), .test_only = true});
  }

  const Images train = fixtures::random_images(15, 3, 32, 1);
  const Images test = fixtures::random_images(11, 3, 32, 2);
};

TEST_F(Cifar10, EveryLayoutGivesTheSameImages) {
  std::vector<fixtures::TarMember> python{{"cifar-10-batches-py/test_batch", python_batch(test)}};
  for (int i = 0; i < 5; ++i) {
    python.push_back({"cifar-10-batches-py/data_batch_" + std::to_string(i + 1),
                      python_batch(slice(train, 3 * i, 3))});
  }
  const std::vector<fixtures::TarMember> binary{
      {"./cifar-10-batches-bin/._test_batch.bin", "from a Mac"},
      {"./cifar-10-batches-bin/test_batch.bin", binary_batch(test)},
      {"./cifar-10-batches-bin/data_batch_1.bin", binary_batch(train)}};
  for (const auto& [name, members] : {std::pair("python", python), std::pair("binary", binary)}) {
    for (const fixtures::TarMember& member : members) {
      write(std::string(name) + "/" + member.name, member.content);
    }
  }
  write("python-gz/cifar-10-python.tar.gz", gzip(tar(python)));
  write("binary-gz/cifar-10-binary.tar.gz", gzip(tar(binary)));
  write("renamed.tar", tar(binary));
  write_numbered_pngs("images/train", train);
  write_numbered_pngs("images/test", test);

  for (const char* path :
       {"binary", "binary/cifar-10-batches-bin", "python", "python/cifar-10-batches-py/",
        "binary-gz", "python-gz", "python-gz/cifar-10-python.tar.gz", "renamed.tar", "images"}) {
    const ImageDataset data = load({.path = path, .limits = {14, 11}});
    EXPECT_EQ(data.classes, 10) << path;
    EXPECT_TRUE(same_images(data.train, slice(train, 0, 14))) << path;
    EXPECT_TRUE(same_images(data.test, test)) << path;
  }
  EXPECT_TRUE(same_images(load({.path = "python"}).train, train));
  EXPECT_THAT(loading({.path = "python", .limits = {16}}), is_refused_with("15 or fewer"));
}

TEST_F(Cifar10, BinaryRecordsGoOnInTheNextFile) {
  write("data_batch_1.bin", records(10'000));
  write("data_batch_2.bin", records(3));
  write("test_batch.bin", records(2));
  const ImageDataset data = load({.limits = {10'003, 2}});
  EXPECT_EQ(data.name, "cifar10");
  EXPECT_EQ(data.train.size(), 10'003);
  EXPECT_EQ(data.train.labels.back(), 2);
  EXPECT_THAT(data.train.plane(std::span(data.train.pixels), 10'002, 1), testing::Each(2));
}

TEST_F(Cifar10, AShortFileIsCutOffOnlyIfItsRecordsAreNeeded) {
  write("data_batch_1.bin", records(4).substr(0, 10'000));
  write("test_batch.bin", records(1));
  EXPECT_EQ(load({.limits = {3, 1}}).train.size(), 3);
  EXPECT_THAT(loading({.limits = {4, 1}}), is_refused_with("cut off after 3 of 10000"));
  EXPECT_THAT(loading({.limits = {3}}), is_refused_with("test_batch.bin is cut off"));
}

TEST_F(Cifar10, EvaluationNeedsOnlyTheTestBatch) {
  write("test_batch", python_batch(test));
  const ImageDataset data = load({.limits = {.train = 5}, .test_only = true});
  EXPECT_TRUE(same_images(data.train, slice(test, 0, 0)));
  EXPECT_TRUE(same_images(data.test, test));
  EXPECT_THAT(loading(), is_refused_with("data_batch_1 is missing"));
}

TEST_F(Cifar10, NamesWhatIsWrongWithABinaryFile) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is empty"},
      {records(1) + '\x0a' + std::string(3072, 0), "record 2 has label 10"},
      {std::string(2 * 3074, 1), "CIFAR-100"},
      {python_batch(test), "Python layout"},
      {gzip(records(2)), "is gzipped"},
      {records(10'001), "more than"}};
  for (const auto& [content, cause] : cases) {
    write("data_batch_1.bin", content);
    EXPECT_THAT(loading({.limits = {2}}), is_refused_with(cause));
  }
  std::filesystem::resize_file(folder / "data_batch_1.bin", 1LL << 30);
  EXPECT_THAT(loading(), is_refused_with("limit of 64 MiB"));
}

TEST_F(Cifar10, RefusesAnArchivePathThatLeavesItsFolder) {
  const std::vector<fixtures::TarMember> strays{{"../x"},
                                                {"/tmp/x"},
                                                {"a/../../x"},
                                                {.name = "a/x", .link = "../../x"},
                                                {.name = "x", .link = "/tmp"}};
  const fixtures::TarMember batch{"test_batch", python_batch(test)};
  for (const fixtures::TarMember& stray : strays) {
    EXPECT_THAT(loading_archive(gzip(tar({batch, stray}))),
                is_refused_with(stray.name + "\", which leads out"));
  }
  EXPECT_NO_THROW(loading_archive(tar({batch, {.name = "a/x", .link = "../test_batch"}}))());
}

TEST_F(Cifar10, NamesWhatIsWrongWithAnArchive) {
  const std::string batch = python_batch(test);
  const std::string whole = gzip(tar({{"test_batch", batch}}));
  std::string wrong_checksum = gzip(tar({{"test_batch", batch}}) + std::string(1 << 20, '\0'));
  wrong_checksum.end()[-5] ^= 1;
  const std::vector<std::pair<std::string, std::string>> cases{
      {"<html>Not found</html>", "neither a .tar.gz nor"},
      {"", "neither a .tar.gz nor"},
      {whole.substr(0, whole.size() / 2), "data.tar.gz is cut off"},
      {wrong_checksum, "damaged gzip data"},
      {tar({{"readme", "text"}}), "holds no batch"},
      {tar({{"test_batch", batch, 1 << 20}}), "claims more than the archive holds"},
      {tar({{"test_batch", batch, 1 << 27}}), "limit of 64 MiB"},
      {gzip(tar({{"bomb", "", 1LL << 32}})), "limit of 512 MiB"},
      {tar({{"a/test_batch", batch}, {"b/test_batch", batch}}), "more than one test_batch"},
      {tar({{.name = "test_batch", .link = "x"}}), "not a regular file"},
      {tar({{"test_batch", "text"}}), "data.tar.gz/test_batch is not a pickle"}};
  for (const auto& [content, cause] : cases) {
    EXPECT_THAT(loading_archive(content), is_refused_with(cause));
  }
}

TEST_F(Cifar10, StopsABombThatFollowsTheLastMember) {
  std::string bomb = gzip(tar({{"test_batch", python_batch(test)}}));
  const std::string mebibyte = gzip(std::string(1 << 20, '\0'));
  for (int i = 0; i < 513; ++i) {
    bomb += mebibyte;
  }
  EXPECT_THAT(loading_archive(bomb), is_refused_with("limit of 512 MiB"));
}

}  // namespace
}  // namespace millrace::experiments
