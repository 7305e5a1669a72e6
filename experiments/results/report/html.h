#pragma once

#include <fmt/format.h>

#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace millrace::experiments::report {

/// Stands for a number that is absent.
inline constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

inline double or_unknown(std::optional<double> value) { return value.value_or(kUnknown); }

// These format numbers for people. Each gives an empty text for a number that is not finite.

/// Such as "32,000".
std::string whole(double value);
/// Such as "2 stages".
std::string count_of(double count, std::string_view singular, std::string_view plural);
/// Shows at least four digits.
std::string decimal(double value);
std::string percent(double share, int decimals = 1);
/// Such as "1.52×".
std::string factor(double value);
std::string duration(double seconds);
std::string byte_size(double bytes);

/// Markup, as opposed to text.
struct Html {
  std::string markup{};

  [[nodiscard]] bool empty() const { return markup.empty(); }
  Html& operator+=(const Html& more) {
    markup += more.markup;
    return *this;
  }
};

/// Makes text safe between tags and in a quoted attribute. It also replaces invalid UTF-8.
std::string escaped(std::string_view text);

template <class Value>
auto as_markup(const Value& value) {
  if constexpr (std::is_same_v<Value, Html>) {
    return value.markup;
  } else if constexpr (std::is_arithmetic_v<Value>) {
    return value;
  } else {
    return escaped(value);
  }
}

/// Like fmt::format, but escapes every argument that is neither Html nor a number. The whole page
/// is made this way, so that no name can be left unescaped by mistake.
template <class... Values>
Html html(fmt::format_string<decltype(as_markup(std::declval<Values>()))...> pattern,
          const Values&... values) {
  return {fmt::format(pattern, as_markup(values)...)};
}

Html text(std::string_view text);

/// Is empty if `body` is.
Html section(std::string_view heading, std::string_view note, const Html& body);

struct Column {
  std::string heading;
  /// A class of report.css.
  const char* style = "number";
};
using Cells = std::vector<Html>;

/// Leaves out a column whose cells are all empty.
Html table(const std::vector<Column>& columns, const std::vector<Cells>& rows);

}  // namespace millrace::experiments::report
