#include "experiments/data/formats/download.h"

#include <dlfcn.h>

#include <stdexcept>

#include "tests/datasets/data_folder_test.h"
#include "tests/datasets/loopback_server.h"

namespace millrace::experiments {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

class Download : public DataFolderTest {
 protected:
  void SetUp() override {
    DataFolderTest::SetUp();
    if (::dlopen("libcurl.so.4", RTLD_NOW) == nullptr) {
      GTEST_SKIP() << "libcurl.so.4 is not installed";
    }
  }

  /// The content is the million letters of the third example in the standard for SHA-256.
  void fetch(const LoopbackServer& server, const DownloadProgress& progress = {}) {
    download_files(
        {{"a.gz", 1'000'000, {"cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"}}},
        folder, server.url() + "/data", progress,
        {.attempts = 4, .pause = {}, .timeout = std::chrono::seconds(1)});
  }

  static auto fails_with(const std::string& cause) {
    return testing::ThrowsMessage<Error>(HasSubstr(cause));
  }

  const std::string content = std::string(1'000'000, 'a');
  const std::string whole = http_response("200 OK", content);
  const std::string cut_off = whole.substr(0, whole.size() / 2);
  const std::string corrupt = http_response("200 OK", "b" + content.substr(1));
  const std::string not_found = http_response("404 Not Found");
};

TEST_F(Download, FollowsARedirectAndShowsNoFileUntilTheEnd) {
  const LoopbackServer server({http_response("302 Found\r\nLocation: /moved", "moved"), whole});
  std::vector<std::int64_t> steps;
  fetch(server, [&](const std::string& file, std::int64_t done, std::int64_t total) {
    EXPECT_EQ(file, "a.gz");
    EXPECT_EQ(total, 1'000'000);
    EXPECT_FALSE(std::filesystem::exists(folder / "a.gz"));
    steps.push_back(done);
  });
  EXPECT_TRUE(std::ranges::is_sorted(steps));
  EXPECT_THAT(steps, testing::Contains(1'000'000));
  EXPECT_TRUE(read("a.gz") == content);
  EXPECT_THAT(server.requested_paths(), ElementsAre("/data/a.gz", "/moved"));
}

TEST_F(Download, RetriesWhatMayPass) {
  const LoopbackServer server({http_response("503 Busy"), corrupt, whole});
  fetch(server);
  EXPECT_TRUE(read("a.gz") == content);
}

TEST_F(Download, GoesOnWhereAnEarlierRunBrokeOff) {
  EXPECT_THAT([&] { fetch(LoopbackServer({cut_off, not_found})); }, fails_with("404"));
  const std::size_t had = read("a.gz.part").size();
  const LoopbackServer server({http_response(
      "206 Partial Content\r\nContent-Range: bytes " + std::to_string(had) + "-999999/1000000",
      content.substr(had))});
  fetch(server);
  EXPECT_GT(had, 400'000);
  EXPECT_TRUE(read("a.gz") == content);
  EXPECT_FALSE(std::filesystem::exists(folder / "a.gz.part"));
}

TEST_F(Download, StartsOverIfTheServerTakesNoRanges) {
  const LoopbackServer server({cut_off, whole});
  fetch(server);
  EXPECT_TRUE(read("a.gz") == content);
  EXPECT_THAT(server.requested_paths(), SizeIs(3));
}

TEST_F(Download, LeavesAServerThatStandsStill) {
  const LoopbackServer server({"", whole});
  fetch(server);
  EXPECT_THAT(server.requested_paths(), SizeIs(2));
}

TEST_F(Download, AFailureLeavesNoFileUnderItsName) {
  const std::vector<std::tuple<std::string, std::string, int>> cases{
      {cut_off, "/data/a.gz", 7},
      {corrupt, "checksum", 4},
      {not_found, "404", 1},
      {http_response("200 OK", content + "a"), "more than the file's 1000000 bytes", 1},
      {http_response("302 Found\r\nLocation: /again"), "redirects", 11}};
  for (const auto& [response, cause, requests] : cases) {
    const LoopbackServer server({response});
    EXPECT_THAT([&] { fetch(server); }, fails_with(cause));
    EXPECT_THAT(server.requested_paths(), SizeIs(requests)) << cause;
    std::filesystem::remove(folder / "a.gz.part");
    EXPECT_TRUE(std::filesystem::is_empty(folder)) << cause;
  }
}

TEST_F(Download, ProgressCanStopIt) {
  const LoopbackServer server({whole});
  const auto stop = [](const std::string&, std::int64_t done, std::int64_t) {
    if (done > 0) {
      throw std::logic_error("stop");
    }
  };
  EXPECT_THROW(fetch(server, stop), std::logic_error);
  EXPECT_THAT(server.requested_paths(), SizeIs(1));
  EXPECT_FALSE(std::filesystem::exists(folder / "a.gz"));
}

TEST_F(Download, ReplacesABadFileAndKeepsAGoodOne) {
  const LoopbackServer server({whole});
  write("a.gz", "aaa");
  fetch(server);
  fetch(server);
  EXPECT_TRUE(read("a.gz") == content);
  EXPECT_THAT(server.requested_paths(), SizeIs(1));
}

TEST_F(Download, FetchesADataSetOnlyIfItCannotBeRead) {
  const LoopbackServer server({not_found});
  Images digits = fixtures::random_images(12, 1, 28, 1);
  digits.labels = {7, 2, 1, 0, 4, 1, 4, 9, 5, 9, 0, 6};
  write_idx("t10k", digits);
  download_dataset("mnist", folder, server.url(), {}, /*test_only=*/true);
  EXPECT_THAT([&] { download_dataset("mnist", folder, server.url(), {}); }, fails_with("404"));
  write_idx("train", digits);
  download_dataset("mnist", folder, server.url(), {});
  EXPECT_THAT(server.requested_paths(), SizeIs(1));

  EXPECT_THAT([&] { download_dataset("fashion-mnist", folder, server.url(), {}); },
              fails_with("404"));
  EXPECT_TRUE(std::filesystem::is_directory(folder / "FashionMNIST/raw"));
  EXPECT_THAT([&] { download_dataset("cifar10", folder / "new", server.url() + "/", {}); },
              fails_with(server.url() + "/cifar-10-binary.tar.gz"));
}

TEST_F(Download, RefusesWrongArgumentsBeforeAnyRequest) {
  const LoopbackServer server({whole});
  const auto downloading = [](const char* name, const std::filesystem::path& path,
                              const std::string& mirror) {
    return [=] { download_dataset(name, path, mirror, {}); };
  };
  EXPECT_THAT(downloading("folder", folder, server.url()), is_refused_with("--dataset cifar10"));
  EXPECT_THAT(downloading("mnist", "", server.url()), is_refused_with("--data"));
  EXPECT_THAT(downloading("mnist", folder, server.url().substr(7)), is_refused_with("http://"));
  EXPECT_THAT(downloading("cifar10", write("file", ""), server.url()),
              is_refused_with("cannot take the download"));
  EXPECT_THAT(server.requested_paths(), IsEmpty());
}

}  // namespace
}  // namespace millrace::experiments
