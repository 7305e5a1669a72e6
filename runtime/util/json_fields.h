#pragma once

#include <millrace/error.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The one way to store a struct as JSON. A function in the struct's namespace lists its fields, and
// serves both `write_fields` and `read_fields`:
//
//   void each_field(Layer& layer, auto field) {
//     field("name", layer.name, rules::kText);
//     field("sizes", layer.sizes, rules::kCount.optional());  // a list; it may be left out
//     field("children", layer.children);                      // structs with an `each_field`
//   }
//
// An empty std::optional is written as null. Every complaint of the reader names its field.

namespace millrace {

using Json = nlohmann::ordered_json;

/// The values that a field may have. For a list, it applies to each item.
struct FieldRule {
  bool (*holds)(const Json&) = [](const Json&) { return true; };
  /// Follows "must be".
  const char* text = "of the right type";
  bool is_optional = false;

  /// The same rule for a field that keeps its default if it is absent.
  [[nodiscard]] constexpr FieldRule optional() const { return {holds, text, true}; }
};

namespace rules {

extern const FieldRule kText;
extern const FieldRule kFlag;
/// An int from 1 up.
extern const FieldRule kCount;
/// An int from 0 up.
extern const FieldRule kIndex;
/// A number of bytes or elements.
extern const FieldRule kSize;
extern const FieldRule kSeconds;

}  // namespace rules

/// A kind of file, such as "plan", whose "format" field is then "millrace-plan".
struct JsonFormat {
  const char* name;
  /// The newest version. Every earlier one is read too.
  int version;

  /// The fields that every such file starts with.
  [[nodiscard]] Json header() const;
  /// Throws InvalidArgument for text that is not a file of this kind, or is too new.
  [[nodiscard]] Json parse(std::string_view text) const;
  /// Throws InvalidArgument, saying that `field` must do `what`.
  [[noreturn]] void refuse(std::string_view field, std::string_view what) const;
};

/// Indented JSON. Invalid UTF-8 is replaced, so that it cannot cost the whole file.
std::string dump_json(const Json& json);

struct IgnoreField {
  void operator()(auto&&... /*name, field and rule*/) const {}
};

template <class T>
concept HasFields = requires(T value) { each_field(value, IgnoreField()); };

template <class T>
concept IsList = !std::is_same_v<T, Json> && requires(T list) { list.emplace_back(); };

template <class T>
concept IsOptional = std::is_same_v<T, std::optional<typename T::value_type>>;

/// Adds the fields of `value` to `json`.
template <class T>
// NOLINTNEXTLINE(performance-unnecessary-value-param): `each_field` takes no const struct.
Json write_fields(T value, Json json = Json::object()) {
  if constexpr (HasFields<T>) {
    each_field(value, [&](const char* name, auto& field, auto&&... /*rule*/) {
      json[name] = write_fields(std::move(field));
    });
  } else if constexpr (IsList<T>) {
    json = Json::array();
    for (typename T::value_type item : value) {
      json.push_back(write_fields(std::move(item)));
    }
  } else if constexpr (IsOptional<T>) {
    json = value ? write_fields(std::move(*value)) : Json();
  } else {
    json = std::move(value);
  }
  return json;
}

/// Reads a file's JSON into structs. It throws InvalidArgument, also for an unknown field.
class FieldReader {
 public:
  /// `path` is empty for the outermost object, or such as "layers[3].".
  FieldReader(const Json& object, const JsonFormat& format, std::string path = {})
      : object_(object), format_(format), path_(std::move(path)) {}

  template <HasFields T>
  void read_all(T& into) {
    each_field(into, [&](const char* name, auto& field, const FieldRule& rule = {}) {
      if (const Json* value = find(name, rule)) {
        read(*value, field, path_ + name, rule, /*in_list=*/false);
      }
    });
    refuse_unknown_fields();
  }

 private:
  template <class T>
  void read(const Json& json, T& into, const std::string& path, const FieldRule& rule,
            bool in_list) const {
    if constexpr (HasFields<T>) {
      require(json.is_object(), path, "an object", /*in_list=*/false);
      FieldReader(json, format_, path + ".").read_all(into);
    } else if constexpr (IsList<T>) {
      constexpr bool kOfStructs = HasFields<typename T::value_type>;
      const auto fits = [](const Json& item) { return !kOfStructs || item.is_object(); };
      require(json.is_array() && std::all_of(json.begin(), json.end(), fits), path,
              kOfStructs ? "an object" : rule.text, /*in_list=*/true);
      into.clear();
      for (const Json& item : json) {
        const std::string index = kOfStructs ? "[" + std::to_string(into.size()) + "]" : "";
        read(item, into.emplace_back(), path + index, rule, /*in_list=*/true);
      }
    } else if constexpr (IsOptional<T>) {
      into.reset();
      if (!json.is_null()) {
        read(json, into.emplace(), path, rule, in_list);
      }
    } else {
      require(rule.holds(json), path, rule.text, in_list);
      try {
        json.get_to(into);
      } catch (const Json::exception&) {
        require(false, path, rule.text, in_list);
      }
    }
  }

  /// Null if an optional field is absent.
  const Json* find(const char* name, const FieldRule& rule);
  void require(bool holds, const std::string& path, const char* rule, bool in_list) const;
  void refuse_unknown_fields() const;

  const Json& object_;
  const JsonFormat& format_;
  std::string path_;
  std::vector<std::string_view> known_;
};

/// `json` is what `format.parse` gave.
template <HasFields T>
T read_fields(const Json& json, const JsonFormat& format) {
  T value{};
  FieldReader(json, format).read_all(value);
  return value;
}

}  // namespace millrace
