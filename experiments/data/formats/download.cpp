#include "experiments/data/formats/download.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <sha2.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <thread>
#include <utility>

#include "experiments/data/formats/http.h"
#include "experiments/data/formats/image_dataset.h"
#include "experiments/data/formats/limits.h"
#include "experiments/data/formats/mnist.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

namespace fs = std::filesystem;

struct OfficialFiles {
  /// Of the folder that holds them.
  std::string url;
  std::vector<RemoteFile> files;
};

OfficialFiles all_official_files(const std::string& name) {
  if (name == "cifar10") {
    return {"https://www.cs.toronto.edu/~kriz/",
            {{"cifar-10-binary.tar.gz",
              170'052'171,
              {"c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"}}}};
  }
  if (name == "mnist") {
    // torchvision's copy, since the authors' site no longer serves the files.
    return {"https://ossci-datasets.s3.amazonaws.com/mnist/",
            {{"t10k-labels-idx1-ubyte.gz",
              4'542,
              {"f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"}},
             {"t10k-images-idx3-ubyte.gz",
              1'648'877,
              {"8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"}},
             {"train-labels-idx1-ubyte.gz",
              28'881,
              {"3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"}},
             {"train-images-idx3-ubyte.gz",
              9'912'422,
              {"440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"}}}};
  }
  if (name == "fashion-mnist") {
    // The second checksums are of Debian's dataset-fashion-mnist, whose gzip headers differ.
    return {"http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
            {{"t10k-labels-idx1-ubyte.gz",
              5'148,
              {"67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
               "8d3605d196f4be44669e46906da9733c8131fef761fdbfec72c424d5222f1a05"}},
             {"t10k-images-idx3-ubyte.gz",
              4'422'102,
              {"346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
               "cc1d090a38ace84dfa1aa66e3ada7c336ef481a96936906477e6dd344da56eaa"}},
             {"train-labels-idx1-ubyte.gz",
              29'515,
              {"a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
               "0ae29f65d86684f32d1b9c85147786c547b9c6aebcaf235f0400a0cce308b056"}},
             {"train-images-idx3-ubyte.gz",
              26'421'880,
              {"3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
               "b0564c3eedabfbf835052cff8503ea422014ce006caf5b757f851416ee8300c7"}}}};
  }
  throw InvalidArgument("--download needs --dataset cifar10, mnist or fashion-mnist");
}

OfficialFiles official_files(const std::string& name, bool test_only) {
  OfficialFiles official = all_official_files(name);
  std::erase_if(official.files, [&](const RemoteFile& file) {
    return test_only && file.name.starts_with("train");
  });
  return official;
}

std::string sha256_of(std::string_view bytes) {
  std::array<char, SHA256_DIGEST_STRING_LENGTH> digest{};
  return SHA256Data(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size(),
                    digest.data());
}

bool is_in_place(const RemoteFile& file, const fs::path& path) {
  if (!fs::is_regular_file(path)) {
    return false;
  }
  io::InputFile input(path);
  return std::cmp_less_equal(input.size(), file.bytes) &&
         std::ranges::count(file.sha256, sha256_of(input.read(input.size()))) > 0;
}

void fetch_checked(const RemoteFile& file, const formats::HttpRequest& request) {
  formats::http_get(request);
  const std::string found = sha256_of(fs::exists(request.file) ? io::read_file(request.file) : "");
  if (std::ranges::count(file.sha256, found) == 0) {
    fs::remove(request.file);
    throw formats::TransferError(
        fmt::format("its SHA-256 checksum is {}, not the published {}", found, file.sha256.front()),
        /*may_pass=*/true);
  }
}

/// `part` outlasts a failure, and the next run goes on with it.
void fetch_with_retries(const RemoteFile& file, const std::string& url, const fs::path& part,
                        const DownloadProgress& progress, const RetryPolicy& retries) {
  const auto report = [&](std::int64_t done, std::int64_t total) {
    if (progress) {
      progress(file.name, done, total > 0 ? total : file.bytes);
    }
  };
  std::uintmax_t furthest = 0;
  for (int failures = 0;;) {
    try {
      fetch_checked(file, {url, part, file.bytes, retries.timeout, report});
      return;
    } catch (const formats::TransferError& error) {
      // An attempt that got further than all before it starts the count anew.
      const std::uintmax_t reached = fs::exists(part) ? fs::file_size(part) : 0;
      failures = reached > furthest ? 1 : failures + 1;
      furthest = std::max(furthest, reached);
      if (!error.may_pass() || failures >= retries.attempts) {
        throw Error(fmt::format("cannot download {}: {}; try another server with --mirror", url,
                                error.what()));
      }
    }
    std::this_thread::sleep_for(retries.pause * (1U << (failures - 1U)));
  }
}

void prepare_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (error) {
    formats::refuse(folder, "cannot take the download: " + error.message());
  }
}

bool can_be_loaded(const DataRequest& request) try {
  load_dataset(request);
  return true;
} catch (const InvalidArgument&) {
  return false;
}

}  // namespace

void download_files(const std::vector<RemoteFile>& files, const fs::path& folder,
                    const std::string& base_url, const DownloadProgress& progress,
                    const RetryPolicy& retries) {
  if (!base_url.starts_with("http://") && !base_url.starts_with("https://")) {
    throw InvalidArgument(
        fmt::format("--mirror '{}' does not begin with http:// or https://", base_url));
  }
  prepare_folder(folder);
  for (const RemoteFile& file : files) {
    if (!is_in_place(file, folder / file.name)) {
      const std::string url = base_url + (base_url.ends_with('/') ? "" : "/") + file.name;
      const fs::path part = folder / (file.name + ".part");
      fetch_with_retries(file, url, part, progress, retries);
      io::write_atomically(folder / file.name, io::read_file(part));
      fs::remove(part);
    }
  }
}

void download_dataset(const std::string& name, const fs::path& folder, const std::string& mirror,
                      const DownloadProgress& progress, bool test_only) try {
  const OfficialFiles official = official_files(name, test_only);
  if (folder.empty()) {
    throw InvalidArgument("--download needs a folder to fetch into; give it with --data");
  }
  fs::path destination = folder;
  bool holds_the_other = false;
  if (name != "cifar10") {
    // The two MNISTs have the same file names, so one must never complete or replace the other.
    const std::optional<fs::path> begun = formats::find_mnist(folder, name);
    holds_the_other = begun && formats::official_mnist_name(*begun).value_or(name) != name;
    destination = begun && !holds_the_other ? *begun : formats::torchvision_folder(folder, name);
    if (holds_the_other && destination == *begun) {
      formats::refuse(destination, fmt::format("holds another data set than {}; move it", name));
    }
  }
  if (holds_the_other || !can_be_loaded({.name = name, .path = folder, .test_only = test_only})) {
    download_files(official.files, destination, mirror.empty() ? official.url : mirror, progress);
  }
} catch (const fs::filesystem_error& error) {
  formats::refuse(folder, "cannot take the download: " + error.code().message());
}

}  // namespace millrace::experiments
