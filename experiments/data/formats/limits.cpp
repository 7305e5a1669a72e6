#include "experiments/data/formats/limits.h"

#include <millrace/error.h>

#include <fmt/format.h>

namespace millrace::experiments::formats {

void refuse(const std::filesystem::path& path, std::string_view cause) {
  throw InvalidArgument(fmt::format("{} {}", path.string(), cause));
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t kLength = 100;
  return fmt::format("{:?}{}", text.substr(0, kLength), text.size() > kLength ? "..." : "");
}

}  // namespace millrace::experiments::formats
