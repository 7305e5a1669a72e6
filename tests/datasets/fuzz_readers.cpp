// For libFuzzer: fuzz_readers --<reader> <corpus folder> [libFuzzer's flags]. See docs/data.md.
// A reader must either refuse its input with InvalidArgument or give a consistent result.

#include <millrace/error.h>
#include <millrace/exported.h>
#include <millrace/safetensors.h>

#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>

#include "experiments/data/formats/archive.h"
#include "experiments/data/formats/cifar10.h"
#include "experiments/data/formats/image_file.h"
#include "experiments/data/formats/mnist.h"
#include "tests/datasets/fixtures.h"

namespace millrace::experiments {
namespace {

using namespace std::string_literals;

void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

std::filesystem::path as_file(std::string_view bytes) {
  static const std::string path = fmt::format("/proc/self/fd/{}", ::memfd_create("input", 0));
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

template <auto append>
void read_batch(std::string_view bytes) {
  Images images = formats::no_cifar_images();
  append(bytes, "input", 2, images);
  require(std::ssize(images.pixels) == images.size() * 3 * 32 * 32);
  require(std::ranges::all_of(images.labels, [](auto label) { return label >= 0 && label < 10; }));
}

void read_idx(std::string_view bytes) {
  formats::IdxFile file(as_file(bytes), bytes.size() % 2 == 0 ? 3 : 1);
  std::vector<std::int64_t> shape = file.shape();
  const std::vector<std::uint8_t> row = std::move(file).read(1);
  require(std::ssize(row) == (shape.size() == 1 ? 1 : shape[1] * shape[2]));
}

void read_tar(std::string_view bytes) { formats::read_from_tar(as_file(bytes), {"test_batch"}); }

void read_small_image(std::string_view bytes) {
  if (const auto path = as_file(bytes); formats::read_image_shape(path).values() < 1'000'000) {
    const std::int64_t channels = formats::read_image(path).shape.channels;
    require(channels == 1 || channels == 3);
  }
}

void read_tensors(std::string_view bytes) {
  std::size_t total = 0;
  for (const auto& [name, tensor] : read_safetensors(as_file(bytes)).tensors) {
    total += tensor.nbytes();
  }
  require(total <= bytes.size());
}

std::string safetensors(const std::string& header, const std::string& data) {
  return static_cast<char>(header.size()) + std::string(7, '\0') + header + data;
}

/// The text of an exported graph. Loading checks it all, and runs nothing.
void read_graph(std::string_view text) {
  const std::map<std::string, at::Tensor> tensors{{"w", at::zeros({2})}, {"c", at::zeros({1})}};
  for (const Layer& layer : import_graph(text, tensors)) {
    require(layer.forward && layer.modes.size() == 1);
  }
}

std::string small_graph() {
  const std::string guards = R"({"inputs":1,"tensors":[],"outputs":[],"nodes":[)"
                             R"({"op":"aten::sym_size.int","args":{"self":{"value":0},"dim":0}},)"
                             R"({"op":"millrace::le","args":{"a":2,"b":{"value":1}}}]})";
  const std::string program =
      R"({"inputs":1,"tensors":["w","c"],"outputs":[5],"nodes":[)"
      R"({"op":"aten::cat","args":{"tensors":[{"value":1},{"value":2}],"dim":-1},"no_grad":true},)"
      R"({"op":"aten::pad","args":{"self":{"value":3},"pad":[0,1],"mode":"constant","value":"inf"}},)"
      R"({"op":"aten::to.dtype","autocast":"off","results":1,)"
      R"("args":{"self":{"value":4},"dtype":"float64","memory_format":"preserve_format"}}]})";
  return fmt::format(
      R"({{"format":"millrace-graph","format_version":1,"inputs":[{{"dtype":"int64","shape":[2]}}],)"
      R"("training_guards":{0},"evaluation_guards":{0},"layers":[{{"name":"a","buffers":[],)"
      R"("parameters":[{{"name":"a.w","tensor":"w"}}],"training":{1},"evaluation":{1}}}]}})",
      guards, program);
}

struct Reader {
  void (*read)(std::string_view);
  std::vector<std::string> seeds;
};

std::map<std::string, Reader> readers() {
  const auto colour = [](int count) { return fixtures::random_images(count, 3, 32, 0); };
  const std::string idx = fixtures::idx_images(fixtures::random_images(3, 1, 2, 0));
  const std::string tar = fixtures::tar({{"a/test_batch", "x"}, {.name = "a/b", .link = "../c"}});
  const std::string new_pickle =
      "\x80\x05}(C\6labels\x8c\x13numpy._core.numeric\x8c\x0b_frombuffer\x93\x94(C\0"
      "cnumpy\ndtype\nC\2i8\x85RK\0\x85X\1\0\0\0FtRc_codecs\nencode\nC\4data\x85Rh\0u."s;
  return {
      {"--pickle",
       {read_batch<formats::append_python_batch>,
        {fixtures::python_batch(colour(0)), fixtures::python_batch(colour(1)), new_pickle}}},
      {"--cifar", {read_batch<formats::append_binary_batch>, {fixtures::binary_batch(colour(2))}}},
      {"--idx", {read_idx, {idx, fixtures::gzip(idx), fixtures::idx({3}, "abc")}}},
      {"--tar", {read_tar, {tar, fixtures::gzip(tar)}}},
      {"--image",
       {read_small_image,
        {fixtures::png(fixtures::random_images(1, 3, 4, 0), 0), fixtures::jpeg(9, {1, 2, 3}),
         fixtures::jpeg(9, {1, 2, 3, 4})}}},
      {"--graph", {read_graph, {small_graph()}}},
      {"--safetensors",
       {read_tensors,
        {safetensors(R"({"a":{"dtype":"BOOL","shape":[2,1],"data_offsets":[0,2]},)"
                     R"("b":{"dtype":"F32","shape":[0,9007199254740993],"data_offsets":[2,2]},)"
                     R"("__metadata__":{"k":"v"}})",
                     "\1\1")}}}};
}

void (*chosen_reader)(std::string_view) = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const auto all = readers();
  if (*argc < 3 || !all.contains((*argv)[1])) {
    fmt::print(stderr, "usage: fuzz_readers --<reader> <corpus folder> [libFuzzer's flags]\n");
    std::exit(2);
  }
  const Reader& reader = all.at((*argv)[1]);
  chosen_reader = reader.read;
  for (int i = 0; const std::string& seed : reader.seeds) {
    std::ofstream(fmt::format("{}/seed-{}", (*argv)[2], i++), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) try {
  chosen_reader({bytes, size});
  return 0;
} catch (const InvalidArgument&) {
  return 0;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace millrace::experiments
