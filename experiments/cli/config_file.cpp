#include "experiments/cli/config_file.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "experiments/text.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

constexpr std::uint64_t kLargestConfig = 1'000'000;

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t by_swap = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({by_swap, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

std::string nearest_key(std::string flag, const FlagNames& known) {
  flag = lower_case(std::move(flag));
  if (flag == "--learning-rate") {
    return "lr";
  }
  const auto distance = [&](const auto& name) { return edit_distance(flag, name.first); };
  return std::ranges::min_element(known, {}, distance)->first.substr(2);
}

std::string text_of(const YAML::Node& value, const std::string& key, const std::string& place) {
  std::vector<std::string> items;
  if (value.IsSequence()) {
    for (const YAML::Node& item : value) {
      items.push_back(item.IsScalar() ? item.Scalar() : "");
    }
  } else {
    items.push_back(value.IsScalar() ? value.Scalar() : "");
  }
  if (items.empty() || std::ranges::count(items, "") > 0) {
    throw InvalidArgument(fmt::format("{}: '{}' needs a value, or a list of values", place, key));
  }
  return fmt::to_string(fmt::join(items, ","));
}

YAML::Node load_mapping(const std::filesystem::path& path) {
  io::InputFile file(path);
  if (file.size() > kLargestConfig) {
    throw InvalidArgument(fmt::format("{} is over 1 MB, too large for a config", path.string()));
  }
  std::vector<YAML::Node> documents;
  try {
    documents = YAML::LoadAll(file.read(file.size()));
  } catch (const YAML::Exception& error) {
    throw InvalidArgument(fmt::format("{}:{}: this is not valid YAML: {}", path.string(),
                                      error.mark.line + 1, error.msg));
  }
  const auto is_empty = [](const YAML::Node& document) { return document.IsNull(); };
  const auto found = std::ranges::find_if_not(documents, is_empty);
  if (found == documents.end()) {
    throw InvalidArgument(fmt::format("the config {} is empty", path.string()));
  }
  if (!found->IsMap() || !std::all_of(found + 1, documents.end(), is_empty)) {
    throw InvalidArgument(fmt::format(
        "{} must be one YAML document with lines such as 'batch-size: 64'", path.string()));
  }
  return *found;
}

}  // namespace

std::vector<Setting> read_config_file(const std::filesystem::path& path, const FlagNames& known) {
  std::vector<Setting> settings;
  for (const auto& entry : load_mapping(path)) {
    const std::string place = fmt::format("{}:{}", path.string(), entry.first.Mark().line + 1);
    const std::string key = entry.first.Scalar();
    std::string flag = key.starts_with("--") ? key : "--" + key;
    std::ranges::replace(flag, '_', '-');
    if (flag == "--format-version") {
      if (text_of(entry.second, key, place) != "1") {
        throw InvalidArgument(
            fmt::format("{}: '{}' must be 1; a higher one needs a newer millrace", place, key));
      }
      continue;
    }
    const auto name = known.find(flag);
    if (name == known.end()) {
      throw InvalidArgument(fmt::format("{}: the key '{}' is unknown; the nearest is '{}'", place,
                                        key, nearest_key(flag, known)));
    }
    if (std::ranges::count(settings, name->second, &Setting::flag) > 0) {
      throw InvalidArgument(fmt::format("{}: '{}' is set a second time", place, key));
    }
    settings.push_back({name->second, text_of(entry.second, key, place), place});
  }
  return settings;
}

}  // namespace millrace::experiments
