#include "experiments/data/formats/cifar10.h"
#include "tests/datasets/data_folder_test.h"

namespace millrace::experiments {
namespace {

using namespace std::string_literals;

Images unpickled(const std::string& bytes) {
  Images images = formats::no_cifar_images();
  formats::append_python_batch(bytes, "batch", 100, images);
  return images;
}

auto unpickling(const std::string& bytes) {
  return [bytes] { unpickled(bytes); };
}

std::string replaced(std::string text, const std::string& old_part, const std::string& new_part) {
  return text.replace(text.find(old_part), old_part.size(), new_part);
}

std::string repeated(const std::string& part, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) {
    text += part;
  }
  return text;
}

const Images kTwoImages = fixtures::random_images(2, 3, 32, 3);
const std::string kTwoPickled = fixtures::python_batch(kTwoImages);

TEST(Pickle, ReadsBytesAsPython3WritesThemInProtocol2) {
  const std::string pixels(kTwoImages.pixels.begin(), kTwoImages.pixels.end());
  std::string utf8;
  for (const std::uint8_t byte : kTwoImages.pixels) {
    utf8 += byte < 0x80 ? std::string(1, byte)
                        : std::string{static_cast<char>(0xc0 | (byte >> 6)),
                                      static_cast<char>(0x80 | (byte & 0x3f))};
  }
  const std::string length{static_cast<char>(utf8.size()), static_cast<char>(utf8.size() >> 8), 0,
                           0};
  const std::string call = "c_codecs\nencode\nX" + length + utf8 + "U\x06latin1\x86R";
  EXPECT_TRUE(
      same_images(unpickled(replaced(kTwoPickled, "T\0\x18\0\0"s + pixels, call)), kTwoImages));
}

TEST(Pickle, ReadsProtocol5WithAnArrayOfLabels) {
  const auto text = [](const std::string& each) {
    return "\x8c"s + static_cast<char>(each.size()) + each;
  };
  const auto array = [&](const std::string& content, const char* dtype, const std::string& shape) {
    return text("numpy._core.numeric") + text("_frombuffer") + "\x93\x94(" + content +
           text("numpy") + text("dtype") + "\x93" + text(dtype) + "\x85R" + shape + text("C") +
           "tR";
  };
  const std::string pixels(kTwoImages.pixels.begin(), kTwoImages.pixels.end());
  const std::string labels = "C\x10\0\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0"s;
  EXPECT_TRUE(same_images(
      unpickled("\x80\x05}" + text("labels") + array(labels, "i8", "K\x02\x85") + "s" +
                text("data") +
                array("\x96\0\x18\0\0\0\0\0\0"s + pixels, "u1", "\x8a\x01\x02M\0\x0c\x86"s) + "s."),
      kTwoImages));
}

TEST(Pickle, TransposesAColumnMajorArray) {
  const Images images = unpickled(replaced(kTwoPickled, "tb\x89T", "tb\x88T"));
  EXPECT_EQ(images.plane(std::span(images.pixels), 0, 0)[3], kTwoImages.pixels[6]);
  EXPECT_EQ(images.plane(std::span(images.pixels), 1, 1)[0], kTwoImages.pixels[2049]);
}

TEST(Pickle, RefusesWhatWouldRunCode) {
  EXPECT_THAT(unpickling("\x80\x02"
                         "cbuiltins\nprint\n)R."),
              is_refused_with("would run \"builtins.print\""));
  EXPECT_THAT(unpickling("\x80\x04\x8c\x02os\x8c\x03\x1b[m\x93."),
              is_refused_with("\"os.\\x1b[m\""));
  EXPECT_THAT(unpickling("\x80\x02(ibuiltins\nprint\n."), is_refused_with("opcode 0x69"));
}

TEST(Pickle, NamesWhatIsWrongWithABatch) {
  const std::vector<std::tuple<std::string, std::string, std::string>> cases{
      {"labels", "fine_l", "has no 'labels'"},
      {"\x02u1", "\x02i1", "not a uint8 array of 2 by 3072"},
      {"K\0K\1eu."s, "K\0eu."s, "has 1 labels"},
      {"K\1eu.", "K\neu.", "record 2 has label 10"},
      {"K\1eu.",
       "J\xff\xff\xff\xff"
       "eu.",
       "record 2 has label -1"},
      {"K\1eu.", "Neu.", "neither a list of integers"},
      {"T\0\x18\0\0"s, "T\xff\xff\xff\xff", "claims more than the file holds"}};
  for (const auto& [old_part, new_part, cause] : cases) {
    EXPECT_THAT(unpickling(replaced(kTwoPickled, old_part, new_part)), is_refused_with(cause));
  }
  const std::string three = replaced(kTwoPickled, "K\1eu.", "K\1K\1eu.");
  EXPECT_THAT(unpickling(replaced(three, "M\2\0"s, "M\3\0"s)),
              is_refused_with("claims 3 images, but holds 6144 bytes"));
}

// Fuzzing found a copy to a null pointer here.
TEST(Pickle, RefusesAnEmptyArrayOfLabelsWithoutData) {
  EXPECT_THAT(unpickling("\x80\x05}(C\6labelscnumpy._core.numeric\n_frombuffer\n(C\0"
                         "cnumpy\ndtype\nC\2i8\x85RK\0\x85X\1\0\0\0CtRu."s),
              is_refused_with("no 'data'"));
}

TEST(Pickle, RefusesEveryPrefix) {
  const std::string whole = fixtures::python_batch(formats::no_cifar_images());
  for (std::size_t size = 1; size < whole.size(); ++size) {
    EXPECT_THAT(unpickling(whole.substr(0, size)), is_refused_with("batch is cut off")) << size;
  }
}

TEST(Pickle, RefusesAProgramThatBreaksItsStack) {
  for (const char* program : {".", "e.", "h\x01.", "N(\x86NR.", "NN(\x87t.", "}(Nu.", "NNa.",
                              "NNb.", "\x8a\x09ninebytes."}) {
    EXPECT_THAT(unpickling("\x80\x02"s + program), is_refused_with("damaged pickle")) << program;
  }
}

TEST(Pickle, NeitherDepthNorCyclesNorRepetitionExhaustTheReader) {
  const std::string dtype = "cnumpy\ndtype\nq\x01";
  EXPECT_THAT(unpickling("\x80\x02N" + std::string(200'000, '\x85') + "."),
              is_refused_with("no 'labels'"));
  EXPECT_THAT(unpickling("\x80\x02}q\x01h\x01h\x01s."), is_refused_with("no 'labels'"));
  EXPECT_THAT(unpickling("\x80\x02" + std::string(1'000'000, '(')), is_refused_with("limit of"));
  EXPECT_THAT(unpickling("\x80\x02" + dtype + "(" + std::string(1000, 'N') + "tq\x02" +
                         repeated("h\x01h\x02R", 1000) + "."),
              is_refused_with("damaged pickle"));
}

}  // namespace
}  // namespace millrace::experiments
