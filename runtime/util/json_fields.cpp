#include "runtime/util/json_fields.h"

#include <fmt/format.h>

#include <algorithm>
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
  // Deeper nesting is damage, and copying it would overflow the stack.
  const auto limit_depth = [this](int depth, Json::parse_event_t, const Json&) {
    constexpr int kDeepest = 16;
    if (depth > kDeepest) {
      throw InvalidArgument(fmt::format("the {} is nested too deeply", name));
    }
    return true;
  };
  Json json;
  try {
    json = Json::parse(text, limit_depth);
  } catch (const Json::exception& error) {
    const std::string_view text_with_id = error.what();
    throw InvalidArgument(fmt::format("the {} is not valid UTF-8 JSON: {}", name,
                                      text_with_id.substr(text_with_id.find(' ') + 1)));
  }
  const JsonFields fields(json, *this);
  if (!json.is_object() || json.value("format", Json()) != header()["format"]) {
    fields.refuse("format", fmt::format("be \"millrace-{0}\"; give a {0}.json", name));
  }
  if (const Json found = json.value("format_version", Json());
      !rules::kCount.holds(found) || found > version) {
    fields.refuse("format_version",
                  fmt::format("be the number {}{}; a higher one needs a newer millrace", version,
                              version > 1 ? " or an earlier one" : ""));
  }
  return json;
}

std::string dump_json(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

JsonFields::JsonFields(const Json& json, const JsonFormat& format)
    : json_(&json), document_(format.name), read_{"format", "format_version"} {}

void JsonFields::refuse(std::string_view field, std::string_view rule) const {
  throw InvalidArgument(fmt::format("the {}'s \"{}{}\" must {}", document_, path_, field, rule));
}

void JsonFields::refuse_unread_fields() const {
  for (const auto& [field, value] : json_->items()) {
    if (std::ranges::count(read_, field) == 0) {
      throw InvalidArgument(
          fmt::format("the {} has the unknown field \"{}{}\"; remove it", document_, path_, field));
    }
  }
}

const Json* JsonFields::find(const char* field) {
  read_.emplace_back(field);
  const auto found = json_->find(field);
  return found == json_->end() ? nullptr : &*found;
}

const Json& JsonFields::require(const char* field) {
  const Json* value = find(field);
  if (value == nullptr) {
    refuse(field, "be given");
  }
  return *value;
}

void JsonFields::check(const char* field, const Json& value, const FieldRule& rule,
                       bool is_list) const {
  if (!is_list && !rule.holds(value)) {
    refuse(field, fmt::format("be {}", rule.text));
  }
  if (is_list && !(value.is_array() && std::all_of(value.begin(), value.end(), rule.holds))) {
    refuse(field, fmt::format("be a list whose items are each {}", rule.text));
  }
}

std::vector<JsonFields> JsonFields::objects(const char* field) {
  const Json& list = require(field);
  check(field, list, {[](const Json& item) { return item.is_object(); }, "an object"}, true);
  std::vector<JsonFields> items;
  for (const Json& item : list) {
    items.push_back({item, document_, fmt::format("{}{}[{}].", path_, field, items.size())});
  }
  return items;
}

}  // namespace millrace
