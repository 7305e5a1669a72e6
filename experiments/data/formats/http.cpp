#include "experiments/data/formats/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <cerrno>
#include <exception>
#include <fstream>
#include <memory>
#include <system_error>
#include <utility>

namespace millrace::experiments::formats {
namespace {

/// Loaded at first use, so that the programs start on machines without it. It is never unloaded.
class Curl {
  // First, because the members below are initialised from it.
  void* library_ = open_library();

  static void* open_library() {
    for (const char* name : {"libcurl.so.4", "libcurl-gnutls.so.4"}) {
      if (void* library = ::dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
        return library;
      }
    }
    throw Error(
        "--download needs libcurl.so.4, which is not installed (Debian and Ubuntu: `sudo apt-get "
        "install libcurl4`)");
  }

  template <typename Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(::dlsym(library_, name));
  }

 public:
  decltype(&curl_easy_init) init = function<decltype(curl_easy_init)>("curl_easy_init");
  decltype(&curl_easy_setopt) setopt = function<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(&curl_easy_perform) perform = function<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(&curl_easy_getinfo) getinfo = function<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  decltype(&curl_easy_cleanup) cleanup = function<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
};

/// What libcurl's callbacks share. An exception must not unwind through them.
struct Transfer {
  const HttpRequest& request;
  /// In the file, before this transfer and now.
  std::int64_t start = 0;
  std::int64_t size = start;
  std::ofstream file{};
  std::exception_ptr failure{};

  static std::size_t receive(char* bytes, std::size_t /*one*/, std::size_t count, void* self) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    try {
      if (std::cmp_greater(transfer.size + count, transfer.request.max_bytes)) {
        throw TransferError(fmt::format("the server sends more than the file's {} bytes",
                                        transfer.request.max_bytes),
                            /*may_pass=*/false);
      }
      if (!transfer.file.is_open()) {
        transfer.file.open(transfer.request.file, std::ios::binary | std::ios::app);
      }
      if (!transfer.file.write(bytes, static_cast<std::streamsize>(count)).flush()) {
        throw Error(fmt::format("cannot write {}: {}", transfer.request.file.string(),
                                std::generic_category().message(errno)));
      }
      transfer.size += static_cast<std::int64_t>(count);
      return count;
    } catch (...) {
      transfer.failure = std::current_exception();
      return 0;
    }
  }

  static int report(void* self, curl_off_t total, curl_off_t /*done*/, curl_off_t /*upload_total*/,
                    curl_off_t /*upload_done*/) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    try {
      // Until the body begins, libcurl's figures may be those of a redirect.
      transfer.request.progress(
          transfer.size, transfer.size > transfer.start && total > 0 ? transfer.start + total : 0);
      return 0;
    } catch (...) {
      transfer.failure = std::current_exception();
      return 1;
    }
  }
};

bool is_final(CURLcode result, long status) {
  if (result == CURLE_HTTP_RETURNED_ERROR) {
    constexpr long kRequestTimeout = 408;
    constexpr long kTooManyRequests = 429;
    return status < 500 && status != kRequestTimeout && status != kTooManyRequests;
  }
  return result == CURLE_URL_MALFORMAT || result == CURLE_UNSUPPORTED_PROTOCOL ||
         result == CURLE_TOO_MANY_REDIRECTS || result == CURLE_PEER_FAILED_VERIFICATION;
}

}  // namespace

void http_get(const HttpRequest& request) {
  static const Curl curl;
  Transfer transfer{request};
  if (std::filesystem::exists(request.file)) {
    transfer.size = transfer.start = static_cast<std::int64_t>(file_size(request.file));
  }
  std::array<char, CURL_ERROR_SIZE> message{};
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl.init(), curl.cleanup);
  const auto set = [&](CURLoption option, auto value) { curl.setopt(handle.get(), option, value); };
  const long seconds = request.timeout.count();
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_RESUME_FROM_LARGE, curl_off_t{transfer.start});
  set(CURLOPT_USERAGENT, "millrace");
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_ERRORBUFFER, message.data());
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, seconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, seconds);
  set(CURLOPT_WRITEFUNCTION, &Transfer::receive);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, &Transfer::report);
  set(CURLOPT_XFERINFODATA, &transfer);

  const CURLcode result = curl.perform(handle.get());
  if (transfer.failure) {
    std::rethrow_exception(transfer.failure);
  }
  long status = 0;
  curl.getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &status);
  constexpr long kRangeNotSatisfiable = 416;
  if (transfer.start > 0 && (result == CURLE_RANGE_ERROR || status == kRangeNotSatisfiable)) {
    std::filesystem::remove(request.file);
    http_get(request);
    return;
  }
  if (result == CURLE_OK) {
    return;
  }
  throw TransferError(message.data(), /*may_pass=*/!is_final(result, status));
}

}  // namespace millrace::experiments::formats
