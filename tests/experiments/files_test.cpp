#include <millrace/safetensors.h>

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

#include <array>
#include <bit>
#include <string>
#include <vector>

#include "experiments/results/run_folder.h"
#include "experiments/results/summary.h"
#include "experiments/training/weights.h"
#include "runtime/model/weights.h"
#include "runtime/util/file.h"
#include "tests/experiments/helpers.h"

namespace millrace::experiments {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

using AtomicWrite = FolderTest;

TEST_F(AtomicWrite, ReplacesTheFileAndLeavesNoOther) {
  io::write_atomically(write("file", "old and long"), "new");
  EXPECT_EQ(read("file"), "new");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(AtomicWrite, AFailureNamesTheFileAndChangesNothing) {
  write("taken/inner", "kept");
  EXPECT_THAT([&] { io::write_atomically(folder / "taken", "new"); },
              testing::ThrowsMessage<Error>(HasSubstr("taken: Is a directory")));
  EXPECT_EQ(read("taken/inner"), "kept");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

class Safetensors : public FolderTest {
 protected:
  static std::string file_of(const std::string& header, std::size_t data_bytes) {
    const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
    return std::string(length.begin(), length.end()) + header + std::string(data_bytes, 0);
  }

  auto reading(const std::string& content) {
    return [path = write("damaged", content)] { read_safetensors(path); };
  }
};

TEST_F(Safetensors, KeepsValuesTypesShapesAndMetadata) {
  const at::Tensor grid = at::arange(24, at::kFloat).reshape({1, 2, 3, 4});
  const TensorFile written{
      .tensors = {{"bool", grid.gt(4)},
                  {"bfloat16", grid.to(at::kBFloat16)},
                  {"channels last", grid.contiguous(at::MemoryFormat::ChannelsLast)},
                  {"empty", at::ones({0, 3})},
                  {"scalar", at::ones({}, at::kLong)},
                  {"transposed", grid.to(at::kDouble).transpose(2, 3)}},
      .metadata = {{"note", "\"ü\""}}};
  write_safetensors(folder / "file", written);

  const TensorFile loaded = read_safetensors(folder / "file");
  EXPECT_EQ(loaded.metadata, written.metadata);
  ASSERT_EQ(loaded.tensors.size(), written.tensors.size());
  for (const auto& [name, tensor] : written.tensors) {
    EXPECT_EQ(loaded.tensors.at(name).scalar_type(), tensor.scalar_type()) << name;
    EXPECT_TRUE(loaded.tensors.at(name).equal(tensor)) << name;
  }
}

TEST_F(Safetensors, RefusesAFileCutOffAnywhere) {
  write_safetensors(folder / "file", {.tensors = {{"a", at::ones({3})}}});
  const std::string whole = read("file");
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(reading(whole.substr(0, size)), is_refused_with("damaged is not a valid"));
  }
  EXPECT_THAT(reading(whole + "x"), is_refused_with("stray bytes"));
}

TEST_F(Safetensors, NamesWhatIsWrongWithAHeader) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"{", "not a JSON object"},
      {std::string(100'000, '[') + std::string(100'000, ']'), "not a JSON object"},
      {R"({"__metadata__": {"a": 1}})", "metadata"},
      {R"({"a": 1})", "no valid dtype"},
      {R"({"a": {"dtype": "F33", "shape": [1], "data_offsets": [0, 4]}})", "unknown dtype"},
      {R"({"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}})", "no valid shape"},
      {R"({"a": {"dtype": "F32", "shape": [1]}})", "no valid data_offsets"},
      {R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", "do not fit"},
      {R"({"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 0]}})", "do not fit"},
      {R"({"a": {"dtype": "U8", "shape": [3], "data_offsets": [1, 4]}})", "follows a gap"},
      {R"({"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},
           "b": {"dtype": "U8", "shape": [2], "data_offsets": [2, 4]}})",
       "overlaps"},
      {R"({"a": {"dtype": "U8", "shape": [1000000000000], "data_offsets": [0, 1000000000000]}})",
       "cut off"},
      {R"({"a": {"dtype": "U8", "shape": [0, 4294967296, 4294967296], "data_offsets": [0, 0]}})",
       "impossibly large"}};
  for (const auto& [header, cause] : cases) {
    EXPECT_THAT(reading(file_of(header, 4)), is_refused_with(cause));
  }
  EXPECT_THAT(reading("PK\x03\x04 and so on"), is_refused_with("torch.save"));
}

TEST(InitialWeights, EachKindOfMismatchIsNamed) {
  const at::Tensor two = at::ones({2});
  const NamedTensors model{{"fits", two}, {"lost", two.clone()}, {"wide", at::ones({3})}};
  const WeightMatch match = match_weights({{"extra", two}, {"fits", two}, {"wide", two}}, model);
  EXPECT_THAT(match.usable, ElementsAre(Key("fits")));
  EXPECT_THAT(match.mismatches,
              ElementsAre("'lost' is missing", "'wide' is [2] in the file but [3] in the model",
                          "'extra' is not in the model"));
}

TEST(InitialWeights, ATiedNameAndBatchNormsCounterMayBeMissing) {
  const at::Tensor tied = at::ones({2});
  const NamedTensors model{{"a", tied}, {"b", tied}, {"bn.num_batches_tracked", at::ones({})}};
  EXPECT_THAT(match_weights({{"a", at::ones({2})}}, model).mismatches, testing::IsEmpty());
}

TEST(InitialWeights, LoseTheirWrappersPrefixes) {
  const at::Tensor one = at::ones({1});
  const NamedTensors model{{"0.weight", one}, {"1.weight", one}, {"1.bias", one}};
  const auto under = [&](const std::string& before, const std::string& between = "") {
    return NamedTensors{{before + "0." + between + "weight", one},
                        {before + "1.weight", one},
                        {before + "1.bias", one}};
  };
  for (const NamedTensors& file :
       {under("module."), under("_orig_mod.model.net."), under("", "_orig_mod."),
        under("0.", "_checkpoint_wrapped_module.")}) {
    EXPECT_THAT(unwrapped(file, model),
                ElementsAre(Key("0.weight"), Key("1.bias"), Key("1.weight")));
  }
  NamedTensors twice = under("model.");
  twice.merge(under("ema."));
  EXPECT_THAT([&] { unwrapped(twice, model); }, is_refused_with("'ema.' and 'model.'"));
  EXPECT_THAT(unwrapped({{"block.0.weight", one}}, model), ElementsAre(Key("block.0.weight")));
}

using InitFolder = FolderTest;

TEST_F(InitFolder, EvenAPartialLoadNeedsSomethingSound) {
  const NamedTensors model{{"a", at::ones({2})}};
  const auto loading = [&](const NamedTensors& file) {
    return [&, file] {
      write_safetensors(folder / "model.safetensors", {file});
      select_weights({.init_partial = true}, Use::training, WeightFiles(folder), {.state = model});
    };
  };
  EXPECT_THAT(loading({{"b", at::ones({2})}}), is_refused_with("no tensor of this model"));
  EXPECT_THAT(loading({{"a", at::ones({2}).neg().sqrt()}}), is_refused_with("NaN in 'a'"));
}

using OutFolder = FolderTest;

TEST_F(OutFolder, AnyFileOfARunNeedsOverwrite) {
  const std::vector<std::string> subfolders{"online"};
  const auto claiming = [&] { RunFolder({.out = folder}, subfolders).claim(); };
  write("notes.txt", "mine");
  EXPECT_NO_THROW(claiming());
  for (const char* name : {"metrics.csv", "model.safetensors", "online/plan.json"}) {
    const fs::path file = write(name, "earlier");
    EXPECT_THAT(claiming, is_refused_with("--overwrite"));
    EXPECT_EQ(read(name), "earlier");
    fs::remove(file);
  }
}

TEST_F(OutFolder, OverwriteRemovesOnlyTheEarlierRun) {
  write("out/summary.json", to_json(Comparison{.folders = {"sequential", "online", ".."}}));
  const std::vector ours{write("out/sequential/metrics.csv", ""), write("out/online/plan.json", ""),
                         folder / "out/sequential", folder / "out/summary.json"};
  const fs::path init = write("out/online/model.safetensors", "");
  const std::vector others{write("out/online/notes.txt", ""), write("out/gpipe/summary.json", ""),
                           write("summary.json", ""), init};

  RunFolder({.init = init, .out = folder / "out", .overwrite = true}).claim();
  for (const fs::path& path : ours) {
    EXPECT_FALSE(fs::exists(path)) << path;
  }
  for (const fs::path& path : others) {
    EXPECT_TRUE(fs::exists(path)) << path;
  }
}

TEST_F(OutFolder, HasOneWriterAtATime) {
  write("summary.json", to_json(Comparison{.folders = {"sequential", "online"}}));
  write("online/plan.json", "");
  const Config whole{.out = folder, .overwrite = true};
  const Config part{.out = folder / "online/", .overwrite = true};
  for (const auto& [first, second] : {std::pair{whole, whole}, {whole, part}, {part, whole}}) {
    const RunFolder writing(first);
    EXPECT_THAT([&other = second] { RunFolder(other).claim(); },
                is_refused_with("another run is writing"));
  }
  RunFolder(whole).claim();
  EXPECT_TRUE(fs::is_empty(folder));
}

TEST_F(OutFolder, ResumingNeverReplacesWeightsThatHaveNoCheckpoint) {
  const auto resuming = [&] { RunFolder({.out = folder, .resume = true}).claim(); };
  write("metrics.csv", "");
  write("summary.json",
        R"({"format_version": 1, "version": "0", "status": "running", "checkpoint_saved": false})");
  EXPECT_NO_THROW(resuming());
  write("model.safetensors", "precious");
  EXPECT_THAT(resuming, is_refused_with("model.safetensors but no checkpoint"));
}

TEST_F(OutFolder, RefusesAFileInPlaceOfAFolder) {
  const fs::path file = write("file", "");
  EXPECT_THAT([&] { RunFolder({.out = file}).claim(); }, is_refused_with("is not a folder"));
  EXPECT_THAT([&] { RunFolder({.out = file / "a"}).claim(); }, is_refused_with("not a folder"));
}

}  // namespace
}  // namespace millrace::experiments
