#include "experiments/data/formats/splits.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <regex>
#include <vector>

#include "experiments/data/formats/limits.h"
#include "experiments/text.h"

namespace millrace::experiments::formats {
namespace {

std::vector<std::string> words_of(const std::string& name) {
  static const std::regex word("[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+");
  std::vector<std::string> words(std::sregex_token_iterator(name.begin(), name.end(), word), {});
  std::ranges::transform(words, words.begin(), lower_case);
  return words;
}

Part part_of_word(const std::string& word) {
  static const std::regex ending("(data|dataset|set|images|imgs|files|folder|dir|split)$");
  static const std::map<std::string, Part> parts{{"train", Part::train},
                                                 {"training", Part::train},
                                                 {"trainval", Part::train},
                                                 {"trn", Part::train},
                                                 {"val", Part::validation},
                                                 {"valid", Part::validation},
                                                 {"validate", Part::validation},
                                                 {"validation", Part::validation},
                                                 {"dev", Part::validation},
                                                 {"eval", Part::validation},
                                                 {"evaluation", Part::validation},
                                                 {"test", Part::test},
                                                 {"testing", Part::test},
                                                 {"tests", Part::test},
                                                 {"tst", Part::test},
                                                 {"holdout", Part::test},
                                                 {"pred", Part::unlabelled},
                                                 {"predict", Part::unlabelled},
                                                 {"prediction", Part::unlabelled},
                                                 {"unlabeled", Part::unlabelled},
                                                 {"unlabelled", Part::unlabelled}};
  const auto found = parts.find(std::regex_replace(word, ending, ""));
  return found == parts.end() ? Part::none : found->second;
}

std::map<std::int64_t, std::int64_t> class_sizes(std::span<const std::int64_t> labels) {
  std::map<std::int64_t, std::int64_t> sizes;
  for (const std::int64_t label : labels) {
    ++sizes[label];
  }
  return sizes;
}

/// Whether the class changes as seldom as it can, or half as often as it would after a shuffle.
bool is_grouped(std::span<const std::int64_t> labels) {
  std::int64_t changes = 0;
  for (std::size_t i = 1; i < labels.size(); ++i) {
    changes += labels[i] != labels[i - 1] ? 1 : 0;
  }
  const auto sizes = class_sizes(labels);
  const auto count = static_cast<double>(labels.size());
  double shuffled = count;
  for (const auto& [label, size] : sizes) {
    shuffled -= std::pow(size, 2) / count;
  }
  return changes < std::ssize(sizes) || 2 * static_cast<double>(changes) < shuffled;
}

}  // namespace

Part part_named(const std::string& name) {
  for (const std::string& word : words_of(name)) {
    if (const Part part = part_of_word(word); part != Part::none) {
      return part;
    }
  }
  return Part::none;
}

std::string rest_of_name(const std::string& name) {
  std::string rest;
  for (const std::string& word : words_of(name)) {
    rest += part_of_word(word) == Part::none ? word : "";
  }
  return rest;
}

std::optional<std::filesystem::path> path_of_part(std::span<const std::filesystem::path> paths,
                                                  Part part) {
  std::vector<std::filesystem::path> found;
  std::ranges::copy_if(paths, std::back_inserter(found),
                       [&](const auto& path) { return part_named(path.stem()) == part; });
  const auto plain = std::ranges::find_if(
      found, [](const auto& path) { return rest_of_name(path.stem()).empty(); });
  if (plain != found.end()) {
    return *plain;
  }
  if (found.size() > 1) {
    refuse(
        found[0].parent_path(),
        fmt::format("has both {} and {}; give the one to use a plain name, such as train, val or "
                    "test",
                    found[0].filename().string(), found[1].filename().string()));
  }
  return found.empty() ? std::nullopt : std::optional(found.front());
}

std::vector<std::int64_t> in_turns(std::span<const std::int64_t> labels) {
  std::map<std::int64_t, std::int64_t> seen;
  std::vector<std::pair<std::int64_t, std::int64_t>> turns;
  for (const std::int64_t label : labels) {
    turns.emplace_back(seen[label]++, label);
  }
  std::vector<std::int64_t> order(labels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t sample) { return turns[sample]; });
  return order;
}

std::vector<std::int64_t> first_samples(std::span<const std::int64_t> labels, std::int64_t count) {
  std::vector<std::int64_t> order(labels.size());
  std::iota(order.begin(), order.end(), 0);
  if (count < std::ssize(labels) && is_grouped(labels)) {
    order = in_turns(labels);
  }
  order.resize(count);
  return order;
}

std::vector<bool> last_tenth_of_each_class(std::span<const std::int64_t> labels) {
  constexpr std::int64_t kParts = 10;
  std::map<std::int64_t, std::int64_t> quotas = class_sizes(labels);
  for (std::int64_t before = 0; auto& [label, quota] : quotas) {
    const std::int64_t after = before + quota;
    quota = (after / kParts) - (before / kParts);
    before = after;
  }
  std::vector<bool> marks(labels.size());
  for (std::size_t i = labels.size(); i-- > 0;) {
    marks[i] = quotas[labels[i]]-- > 0;
  }
  marks.back() = marks.back() || std::ssize(labels) < kParts;
  return marks;
}

}  // namespace millrace::experiments::formats
