#include "experiments/data/formats/image_file.h"
#include "experiments/data/formats/resize.h"
#include "tests/datasets/data_folder_test.h"

namespace millrace::experiments {
namespace {

using fixtures::jpeg;
using fixtures::png;
using fixtures::PngColour;
using testing::ElementsAre;
using testing::HasSubstr;
using namespace std::string_literals;

class ImageFolder : public DataFolderTest {
 protected:
  static std::string grey(std::uint32_t width, std::uint32_t height, char value) {
    return png({width, height, PngColour::grey, {height, std::string(width, value)}});
  }

  /// One pixel each, whose values count the files from 0.
  void write_dots(const std::vector<std::string>& names) {
    for (char value = 0; const std::string& name : names) {
      write(name, grey(1, 1, value++));
    }
  }

  std::vector<std::uint16_t> decoded(const std::string& content) {
    return formats::read_image(write("image", content)).pixels;
  }
};

TEST_F(ImageFolder, DecodesEveryKindOfPng) {
  const auto colours = ElementsAre(1, 4, 2, 5, 3, 6);
  EXPECT_THAT(decoded(png({2, 1, PngColour::rgb, {"\1\2\3\4\5\6"}})), colours);
  EXPECT_THAT(decoded(png({2, 1, PngColour::rgba, {"\1\2\3\0\4\5\6\x80"s}})), colours);
  EXPECT_THAT(decoded(png({2, 1, PngColour::rgb, {"\1\1\2\2\3\3\4\4\5\5\6\6"}, 16})),
              ElementsAre(0x101, 0x404, 0x202, 0x505, 0x303, 0x606));
  EXPECT_THAT(decoded(png({2, 1, PngColour::palette, {"\x10"}, 4, "\4\5\6\1\2\3", "\x80"})),
              colours);
  EXPECT_THAT(decoded(png({1, 2, PngColour::grey_alpha, {"\7\1", "\6\xff"}})), ElementsAre(7, 6));
  EXPECT_THAT(decoded(png({1, 1, PngColour::grey, {"\x80\x01"}, 16})), ElementsAre(0x8001));
  EXPECT_THAT(decoded(png({3, 1, PngColour::grey, {"\xa0"}, 1})), ElementsAre(255, 0, 255));
}

TEST_F(ImageFolder, DecodesGreyColourAndCmykJpeg) {
  const auto near = [](int value) {
    return testing::AllOf(testing::Ge(value - 1), testing::Le(value + 1));
  };
  EXPECT_THAT(decoded(jpeg(1, {77})), ElementsAre(77));
  EXPECT_THAT(decoded(jpeg(1, {200, 100, 50})), ElementsAre(near(200), near(100), near(50)));
  EXPECT_THAT(decoded(jpeg(1, {200, 100, 50, 51})), ElementsAre(40, 20, 10));
}

TEST_F(ImageFolder, ScalesAPgmByItsOwnWhite) {
  EXPECT_THAT(decoded("P5 2 1 100\n\1\x50"), ElementsAre(3, 204));
  EXPECT_THAT(decoded("P5\n# 10 bits\n2 1\n1023\n\1\2\3\xff"), ElementsAre(16528, 65535));
  EXPECT_THAT(decoded("P2 2 1 65535\n258 772\n"), ElementsAre(258, 772));
}

TEST_F(ImageFolder, NamesWhatIsWrongWithAnImage) {
  const std::string noise = png(fixtures::random_images(1, 3, 32, 1), 0);
  const std::string photo = jpeg(256, {1, 2, 3});
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is empty"},
      {"<html>", "is no PNG, JPEG, WebP"},
      {"BM cut off", "is a cut-off or damaged image"},
      {"P5 20000 20000 255 abc", "claims 20000x20000 pixels, more than the limit"},
      {noise.substr(0, 20), "is a cut-off or damaged PNG"},
      {noise.substr(0, noise.size() / 2), "is a cut-off or damaged PNG"},
      {photo.substr(0, 20), "is a cut-off or damaged JPEG"},
      {photo.substr(0, photo.size() - 100), "is a cut-off or damaged JPEG"},
      {png({9000, 9000, PngColour::rgb, {"abc"}}), "claims 9000x9000 pixels, more than the file"},
      {png({20000, 20000, PngColour::rgb, {"abc"}}),
       "claims 20000x20000 pixels, more than the limit"}};
  write_dots({"a/1.png", "a/2.png"});
  for (const auto& [content, cause] : cases) {
    write("b/bad.png", content);
    EXPECT_THAT(loading(), is_refused_with("b/bad.png " + cause));
  }
}

TEST_F(ImageFolder, LeavesOutWhatIsNoImageAndLetsClassesTakeTurns) {
  write_dots({"Train/cat/a.PNG", "Train/cat/b.JPG", "Train/cat/more/c.jpeg", "Train/Dog/a.png",
              "Train/Dog/b.png", "val/cat/a.png", "test/unlabelled.png", "Train/cover.png",
              "Train/.ipynb_checkpoints/a.png", "Train/cat/.cache/a.png", "Train/__MACOSX/a.png"});
  for (const char* stray : {"Train/cat/._a.PNG", "Train/cat/Thumbs.db", "Train/a/notes.txt"}) {
    write(stray, "text");
  }
  const ImageDataset data = load();
  EXPECT_EQ(data.name, "folder");
  EXPECT_EQ(data.classes, 2);
  EXPECT_THAT(data.train.pixels, ElementsAre(3, 0, 4, 1, 2));
  EXPECT_THAT(data.train.labels, ElementsAre(0, 1, 0, 1, 1));
  EXPECT_THAT(data.test.labels, ElementsAre(1));
  EXPECT_THAT(data.notes, ElementsAre(HasSubstr("test is not used, since it has no labels"),
                                      HasSubstr(".ipynb_checkpoints and 5 more")));
  EXPECT_THAT(
      load({.name = "folder", .path = "val", .test_only = true, .is_final_test = true}).test.labels,
      ElementsAre(1));
}

TEST_F(ImageFolder, NumbersWithGapsDoNotSetTheOrder) {
  write_dots({"train/a/1.png", "train/a/2.png", "train/b/4.png", "test/a/1.png"});
  EXPECT_THAT(load().train.pixels, ElementsAre(0, 2, 1));
}

TEST_F(ImageFolder, WithoutASplitEveryTenthImageIsHeldOut) {
  std::vector<std::string> names;
  for (char letter = 'a'; letter < 'm'; ++letter) {
    names.push_back("pets/cat/"s + letter + ".png");
  }
  names.insert(names.end(), {"pets/dog/a.png", "pets/dog/b.png"});
  write_dots(names);
  for (const char* path : {"pets", "."}) {
    const ImageDataset data = load({.path = path});
    EXPECT_THAT(data.train.pixels, ElementsAre(0, 12, 2, 3, 4, 5, 6, 7, 8, 9, 10));
    EXPECT_THAT(data.test.pixels, ElementsAre(1, 13, 11));
    EXPECT_THAT(data.notes, ElementsAre(HasSubstr("held out")));
    DataRequest later{.path = path, .test_only = true, .is_final_test = true};
    EXPECT_EQ(load(later).test.size(), 14);
    later.held_out_from = data.held_out_from;
    EXPECT_TRUE(same_images(load(later).test, data.test));
  }
}

TEST_F(ImageFolder, NamesWhatASplitLacks) {
  write_dots({"test/a/1.png", "test/c/1.png"});
  EXPECT_THAT(load({.test_only = true}).test.labels, ElementsAre(0, 1));
  EXPECT_THAT(loading(), is_refused_with("has test/, but no train/"));
  write_dots({"train/a/1.png"});
  EXPECT_THAT(loading(), is_refused_with("train needs two or more folders"));
  write_dots({"train/b/1.png"});
  EXPECT_THAT(loading(), is_refused_with("class 'c', which has no training images"));
  std::filesystem::remove_all(folder / "test");
  EXPECT_THAT(loading(), is_refused_with("has no test images"));
}

TEST_F(ImageFolder, FindsTheSplitsOfWellKnownLayouts) {
  for (const auto& [train, test] : {std::pair{"seg_train/seg_train", "seg_test/seg_test"},
                                    {"training_set", "test_set"},
                                    {"TRAIN", "TEST"},
                                    {"Train Data", "ValidationData"},
                                    {"trainset", "dev"},
                                    {"x/y/train2017", "x/y/val2017"}}) {
    const std::string root = "data/";
    write_dots(
        {root + train + "/a/1.png", root + train + "/b/images/x.png", root + test + "/b/1.png"});
    const ImageDataset data = load({.path = folder / root});
    EXPECT_THAT(data.class_names, ElementsAre("a", "b")) << train;
    EXPECT_THAT(data.test.labels, ElementsAre(1)) << train;
    std::filesystem::remove_all(folder / root);
  }
}

TEST_F(ImageFolder, TellsClassesThatAreNamedLikeSplitsFromSplitsWithoutClasses) {
  write_dots({"flat/Train/cat.1.png", "flat/Train/dog.1.png", "flat/test1/1.png"});
  EXPECT_THAT(loading({.path = "flat"}), is_refused_with("Train needs two or more folders"));
  write_dots({"things/bus/1.png", "things/bus/2.png", "things/car/1.png", "things/test tube/1.png",
              "things/train/1.png"});
  EXPECT_THAT(load({.path = "things"}).class_names,
              ElementsAre("bus", "car", "test tube", "train"));
}

TEST_F(ImageFolder, RefusesToGuessWhatNestedFoldersAre) {
  write_dots({"one/healthy/1.png", "one/sick/mild/1.png", "one/sick/severe/1.png",
              "two/lernen/a/1.png", "two/lernen/b/1.png", "two/probe/a/1.png",
              "two/probe/b/1.png"});
  for (const char* path : {"one", "two"}) {
    EXPECT_THAT(loading({.path = path}), is_refused_with("may be a class, a split or a data set"));
  }
  EXPECT_THAT(load({.name = "folder", .path = "one"}).class_names, ElementsAre("healthy", "sick"));
}

TEST_F(ImageFolder, TrainingWatchesValidationAndLeavesTheTestForLater) {
  write_dots({"train/a/1.png", "train/b/1.png", "val/a/1.png", "test/b/1.png"});
  const ImageDataset data = load();
  EXPECT_TRUE(data.validates);
  EXPECT_THAT(data.test.labels, ElementsAre(0));
  EXPECT_THAT(load({.test_only = true, .is_final_test = true}).test.labels, ElementsAre(1));
}

TEST_F(ImageFolder, FollowsLinksButNotInCircles) {
  write_dots({"data/train/a/1.png", "elsewhere/1.png", "elsewhere/2.png", "data/test/a/1.png"});
  std::filesystem::create_directory_symlink(folder / "elsewhere", folder / "data/train/b");
  std::filesystem::create_directory_symlink(folder / "elsewhere", folder / "data/train/a/more");
  std::filesystem::create_directory_symlink("..", folder / "data/train/a/up");
  EXPECT_THAT(load({.path = "data"}).train.labels, ElementsAre(0, 1, 0, 1, 0));
  std::filesystem::create_symlink("gone.png", folder / "data/train/a/2.png");
  EXPECT_THAT(loading({.path = "data"}), is_refused_with("2.png cannot be read"));
}

TEST_F(ImageFolder, RefusesAClassThatItCannotRead) {
  write_dots({"train/a/1.png", "train/b/1.heic", "train/c/1.png", "test/a/1.png"});
  EXPECT_THAT(loading(), is_refused_with("b has no image that can be read"));
}

TEST_F(ImageFolder, ALimitTakesTheClassesInTurnsIfTheNumbersGroupThem) {
  write_dots({"train/a/0.png", "train/a/1.png", "train/b/2.png", "train/b/3.png", "test/a/1.png"});
  EXPECT_THAT(load().train.labels, ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(load({.limits = {.train = 2}}).train.labels, ElementsAre(0, 1));
}

TEST_F(ImageFolder, SizeAndChannelsFollowFromAllImages) {
  write("train/a/x.png", grey(2, 9, 50));
  write("train/b/x.png", grey(7, 5, 60));
  write("test/a/x.png", grey(5, 5, 70));
  write("test/b/x.jpg", jpeg(40, {1, 2, 3}));
  const ImageDataset data = load({.limits = {1, 1}});
  EXPECT_TRUE(same_images(data.train, {3, 5, 5, std::vector<std::uint8_t>(75, 50), {0}}));
  EXPECT_THAT(data.notes, ElementsAre(HasSubstr("become 5x5")));
  EXPECT_TRUE(same_images(load({.limits = {.test = 1}, .resolution = 2}).test,
                          {3, 2, 2, std::vector<std::uint8_t>(12, 70), {0}}));
  EXPECT_THAT(loading({.resolution = 1LL << 40}), is_refused_with("limit of 100 million"));
}

TEST(Resize, InterpolatesWhenGrowingAndAveragesWhenShrinking) {
  const auto resized = [](const std::vector<std::uint16_t>& line, std::int64_t length) {
    std::vector<std::uint8_t> row;
    std::vector<std::uint8_t> column;
    formats::append_resized(std::span(line), {1, 1, std::ssize(line)}, {1, 1, length}, row);
    formats::append_resized(std::span(line), {1, std::ssize(line), 1}, {1, length, 1}, column);
    EXPECT_EQ(row, column);
    return row;
  };
  EXPECT_THAT(resized({0, 200}, 4), ElementsAre(0, 50, 150, 200));
  EXPECT_THAT(resized({0, 70, 140, 210}, 2), ElementsAre(50, 160));
}

}  // namespace
}  // namespace millrace::experiments
