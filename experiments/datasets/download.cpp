#include "experiments/datasets/download.h"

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

#include "experiments/datasets/dataset.h"
#include "experiments/datasets/http.h"
#include "experiments/datasets/mnist.h"
#include "experiments/datasets/official_files.h"
#include "experiments/datasets/refusal.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

namespace fs = std::filesystem;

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

void fetch_checked(const RemoteFile& file, const datasets::HttpRequest& request) {
  datasets::http_get(request);
  const std::string found = sha256_of(fs::exists(request.file) ? io::read_file(request.file) : "");
  if (std::ranges::count(file.sha256, found) == 0) {
    fs::remove(request.file);
    throw datasets::TransferError(
        fmt::format("its SHA-256 checksum is {}, not the published {}", found, file.sha256.front()),
        /*may_pass=*/true);
  }
}

/// `part` outlasts a failure, and the next run goes on with it.
void fetch_patiently(const RemoteFile& file, const std::string& url, const fs::path& part,
                     const DownloadProgress& progress, const Patience& patience) {
  const auto report = [&](std::int64_t done, std::int64_t total) {
    if (progress) {
      progress(file.name, done, total > 0 ? total : file.bytes);
    }
  };
  std::uintmax_t furthest = 0;
  for (int failures = 0;;) {
    try {
      fetch_checked(file, {url, part, file.bytes, patience.timeout, report});
      return;
    } catch (const datasets::TransferError& error) {
      // An attempt that got further than all before it starts the count anew.
      const std::uintmax_t reached = fs::exists(part) ? fs::file_size(part) : 0;
      failures = reached > furthest ? 1 : failures + 1;
      furthest = std::max(furthest, reached);
      if (!error.may_pass() || failures >= patience.attempts) {
        throw Error(fmt::format("cannot download {}: {}; try another server with --mirror", url,
                                error.what()));
      }
    }
    std::this_thread::sleep_for(patience.pause * (1U << (failures - 1U)));
  }
}

void prepare_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (error) {
    datasets::refuse(folder, "cannot take the download: " + error.message());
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
                    const Patience& patience) {
  if (!base_url.starts_with("http://") && !base_url.starts_with("https://")) {
    throw InvalidArgument(
        fmt::format("--mirror '{}' does not begin with http:// or https://", base_url));
  }
  prepare_folder(folder);
  for (const RemoteFile& file : files) {
    if (!is_in_place(file, folder / file.name)) {
      const std::string url = base_url + (base_url.ends_with('/') ? "" : "/") + file.name;
      const fs::path part = folder / (file.name + ".part");
      fetch_patiently(file, url, part, progress, patience);
      io::write_atomically(folder / file.name, io::read_file(part));
      fs::remove(part);
    }
  }
}

void download_dataset(const std::string& name, const fs::path& folder, const std::string& mirror,
                      const DownloadProgress& progress, bool test_only) try {
  const datasets::OfficialFiles official = datasets::official_files(name, test_only);
  if (folder.empty()) {
    throw InvalidArgument("--download needs a folder to fetch into; give it with --data");
  }
  fs::path destination = folder;
  bool holds_the_other = false;
  if (name != "cifar10") {
    // The two MNISTs have the same file names, so one must never complete or replace the other.
    const std::optional<fs::path> begun = datasets::find_mnist(folder, name);
    holds_the_other = begun && datasets::official_mnist_name(*begun).value_or(name) != name;
    destination = begun && !holds_the_other ? *begun : datasets::torchvision_folder(folder, name);
    if (holds_the_other && destination == *begun) {
      datasets::refuse(destination, fmt::format("holds another data set than {}; move it", name));
    }
  }
  if (holds_the_other || !can_be_loaded({.name = name, .path = folder, .test_only = test_only})) {
    download_files(official.files, destination, mirror.empty() ? official.url : mirror, progress);
  }
} catch (const fs::filesystem_error& error) {
  datasets::refuse(folder, "cannot take the download: " + error.code().message());
}

}  // namespace millrace::experiments
