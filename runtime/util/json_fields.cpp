#include "runtime/util/json_fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

namespace millrace {
namespace {

template <std::int64_t kLeast, std::int64_t kMost>
bool is_whole_number(const Json& value) {
  return value.is_number_integer() && value.get<double>() >= kLeast && value.get<double>() <= kMost;
}

constexpr int kLargestInt = std::numeric_limits<int>::max();

}  // namespace

namespace rules {
constinit const FieldRule kText{[](const Json& value) { return value.is_string(); }, "text"};
constinit const FieldRule kFlag{[](const Json& value) { return value.is_boolean(); },
                                "true or false"};
constinit const FieldRule kCount{is_whole_number<1, kLargestInt>, "a whole number from 1 up"};
constinit const FieldRule kIndex{is_whole_number<0, kLargestInt>, "a whole number from 0 up"};
constinit const FieldRule kSize{is_whole_number<0, std::int64_t{1} << 50>,
                                "a whole number from 0 to 2^50"};
constinit const FieldRule kSeconds{
    [](const Json& value) { return value.is_number() && value >= 0 && value <= 1e9; },
    "a number of seconds from 0 to 1e9"};
}  // namespace rules

Json JsonFormat::header() const {
  return {{"format", fmt::format("millrace-{}", name)}, {"format_version", version}};
}

Json JsonFormat::parse(std::string_view text) const {
  // More is damage. Copying deep nesting would overflow the stack, and the time to parse a list
  // grows with the square of its length.
  constexpr int kDeepest = 16;
  constexpr int kMostItems = 65'536;
  std::array<int, kDeepest + 2> items{};
  const auto limit_size = [&](int depth, Json::parse_event_t event, const Json&) {
    using Event = Json::parse_event_t;
    if (depth > kDeepest) {
      throw InvalidArgument(fmt::format("the {} is nested too deeply", name));
    }
    if (event == Event::object_start || event == Event::array_start || event == Event::value) {
      items.at(depth + 1) = 0;
      if (++items.at(depth) > kMostItems) {
        throw InvalidArgument(fmt::format("the {} has a list of over {} items", name, kMostItems));
      }
    }
    return true;
  };
  Json json;
  try {
    json = Json::parse(text, limit_size);
  } catch (const Json::exception& error) {
    const std::string_view text_with_id = error.what();
    throw InvalidArgument(fmt::format("the {} is not valid UTF-8 JSON: {}", name,
                                      text_with_id.substr(text_with_id.find(' ') + 1)));
  }
  if (!json.is_object() || json.value("format", Json()) != header()["format"]) {
    refuse("format", fmt::format("be \"millrace-{0}\"; give a {0}.json", name));
  }
  if (const Json found = json.value("format_version", Json());
      !rules::kCount.holds(found) || found > version) {
    refuse("format_version", fmt::format("be the number {}{}; a higher one needs a newer millrace",
                                         version, version > 1 ? " or an earlier one" : ""));
  }
  return json;
}

void JsonFormat::refuse(std::string_view field, std::string_view what) const {
  throw InvalidArgument(fmt::format("the {}'s \"{}\" must {}", name, field, what));
}

std::string dump_json(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

const Json* FieldReader::find(const char* name, const FieldRule& rule) {
  known_.emplace_back(name);
  const auto found = object_.find(name);
  if (found == object_.end() && !rule.is_optional) {
    format_.refuse(path_ + name, "be given");
  }
  return found == object_.end() ? nullptr : &*found;
}

void FieldReader::require(bool holds, const std::string& path, const char* rule,
                          bool in_list) const {
  if (!holds) {
    format_.refuse(path,
                   fmt::format("be {}{}", in_list ? "a list whose items are each " : "", rule));
  }
}

void FieldReader::refuse_unknown_fields() const {
  for (const auto& [name, value] : object_.items()) {
    const bool is_header = path_.empty() && format_.header().contains(name);
    if (!is_header && std::ranges::count(known_, name) == 0) {
      throw InvalidArgument(fmt::format("the {} has the unknown field \"{}{}\"; remove it",
                                        format_.name, path_, name));
    }
  }
}

}  // namespace millrace
