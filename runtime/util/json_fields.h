#pragma once

#include <millrace/error.h>

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>
#include <vector>

// Reading a versioned JSON file so that every complaint names its field.

namespace millrace {

using Json = nlohmann::ordered_json;

struct FieldRule {
  bool (*holds)(const Json&);
  /// Follows "must be".
  const char* text;
};

namespace rules {
extern const FieldRule kText;
extern const FieldRule kFlag;
/// These two fit an int.
extern const FieldRule kCount;
extern const FieldRule kIndex;
/// Of bytes or elements.
extern const FieldRule kSize;
extern const FieldRule kSeconds;
}  // namespace rules

/// A kind of file, such as "plan", whose "format" field is then "millrace-plan".
struct JsonFormat {
  const char* name;
  /// The newest. Every earlier one is read too.
  int version;

  /// The fields that every such file starts with.
  [[nodiscard]] Json header() const;
  /// Throws InvalidArgument for text that is not a file of this kind, or is too new.
  [[nodiscard]] Json parse(std::string_view text) const;
};

/// Indented. Text that is not UTF-8 is patched up, so that it cannot cost the file.
std::string dump_json(const Json& json);

/// One object of such a file. All functions throw InvalidArgument.
class JsonFields {
 public:
  /// The outermost object.
  JsonFields(const Json& json, const JsonFormat& format);

  /// Leaves `into` as it is if the field is absent.
  template <class T>
  void read_if_given(const char* field, const FieldRule& rule, T& into) {
    if (const Json* value = find(field)) {
      check(field, *value, rule, kIsList<T>);
      value->get_to(into);
    }
  }
  template <class T>
  void read(const char* field, const FieldRule& rule, T& into) {
    require(field);
    read_if_given(field, rule, into);
  }
  /// Calls `read_item(JsonFields&)` for each object of a list, and gives what it returns.
  template <class ReadItem>
  auto read_objects(const char* field, ReadItem read_item) {
    std::vector<std::invoke_result_t<ReadItem, JsonFields&>> items;
    for (JsonFields& object : objects(field)) {
      items.push_back(read_item(object));
      object.refuse_unread_fields();
    }
    return items;
  }

  void refuse_unread_fields() const;
  /// `rule` follows "must".
  [[noreturn]] void refuse(std::string_view field, std::string_view rule) const;

 private:
  template <class T>
  static constexpr bool kIsList =
      !std::is_same_v<T, Json> && requires(T list) { list.emplace_back(); };

  JsonFields(const Json& json, const char* document, std::string path)
      : json_(&json), document_(document), path_(std::move(path)) {}

  const Json* find(const char* field);
  const Json& require(const char* field);
  void check(const char* field, const Json& value, const FieldRule& rule, bool is_list) const;
  std::vector<JsonFields> objects(const char* field);

  const Json* json_;
  const char* document_;
  /// Empty, or such as "layers[3].".
  std::string path_;
  std::vector<std::string_view> read_;
};

}  // namespace millrace
