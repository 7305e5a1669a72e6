#include "experiments/datasets/split_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <regex>
#include <vector>

#include "experiments/datasets/refusal.h"
#include "experiments/datasets/text.h"

namespace millrace::experiments::datasets {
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

}  // namespace millrace::experiments::datasets
