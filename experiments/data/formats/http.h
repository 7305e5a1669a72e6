#pragma once

#include <millrace/error.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace millrace::experiments::formats {

class TransferError : public Error {
 public:
  TransferError(const std::string& cause, bool may_pass) : Error(cause), may_pass_(may_pass) {}

  /// Whether another attempt could go better.
  [[nodiscard]] bool may_pass() const { return may_pass_; }

 private:
  bool may_pass_;
};

struct HttpRequest {
  std::string url;
  /// The body is appended to it. What it holds already is not asked for.
  std::filesystem::path file;
  std::int64_t max_bytes;
  /// For connecting, and for a transfer that stands still.
  std::chrono::seconds timeout;
  /// The total is 0 while it is unknown. What this throws ends the transfer and is passed on.
  std::function<void(std::int64_t done, std::int64_t total)> progress;
};

/// Follows redirects, and starts over if the server takes no ranges. Throws TransferError, or Error
/// without libcurl or room on the disk.
void http_get(const HttpRequest& request);

}  // namespace millrace::experiments::formats
