#include "experiments/results/report/html.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "runtime/util/json_fields.h"

namespace millrace::experiments::report {
namespace {

struct Unit {
  double size;
  const char* name;
  /// The unit is used from this many of it on.
  double least = 1;
};

/// Shows three digits, in the largest of `units` that `value` reaches.
std::string in_units(double value, std::initializer_list<Unit> units) {
  if (!std::isfinite(value)) {
    return "";
  }
  Unit unit = *units.begin();
  for (const Unit& larger : units) {
    unit = value >= larger.least * larger.size ? larger : unit;
  }
  const double count = value / unit.size;
  return fmt::format("{:.{}f} {}", count, count < 10 ? 2 : (count < 100 ? 1 : 0), unit.name);
}

std::string with_valid_utf8(std::string_view bytes) {
  if (std::ranges::all_of(bytes, [](unsigned char byte) { return byte < 0x80; })) {
    return std::string(bytes);
  }
  return Json::parse(dump_json(bytes)).get<std::string>();
}

}  // namespace

std::string whole(double value) {
  if (!std::isfinite(value)) {
    return "";
  }
  std::string digits = fmt::format("{:.0f}", std::abs(value));
  for (auto place = std::ssize(digits) - 3; place > 0; place -= 3) {
    digits.insert(place, ",");
  }
  return value < 0 ? "-" + digits : digits;
}

std::string count_of(double count, std::string_view singular, std::string_view plural) {
  return std::isfinite(count) ? fmt::format("{} {}", whole(count), count == 1 ? singular : plural)
                              : "";
}

std::string decimal(double value) {
  if (std::abs(value) >= 999.95 && std::abs(value) < 1e9) {
    return whole(value);
  }
  return std::isfinite(value) ? fmt::format("{:#.4g}", value) : "";
}

std::string percent(double share, int decimals) {
  return std::isfinite(share) ? fmt::format("{:.{}f}%", 100 * share, decimals) : "";
}

std::string factor(double value) {
  return std::isfinite(value) ? fmt::format("{:.2f}×", value) : "";
}

std::string duration(double seconds) {
  if (seconds == 0) {
    return "0 s";
  }
  return in_units(seconds, {{1e-6, "µs"}, {1e-3, "ms"}, {1, "s"}, {60, "min", 3}, {3600, "h", 3}});
}

std::string byte_size(double bytes) {
  return in_units(bytes, {{0x1p10, "KiB"}, {0x1p20, "MiB"}, {0x1p30, "GiB"}});
}

std::string escaped(std::string_view text) {
  std::string markup;
  for (const char byte : with_valid_utf8(text)) {
    const bool is_control = static_cast<unsigned char>(byte) < ' ' || byte == '\x7f';
    if (is_control && byte != '\n' && byte != '\t') {
      markup += "\uFFFD";
    } else if (std::string_view("<>&\"'").find(byte) != std::string_view::npos) {
      markup += fmt::format("&#{};", static_cast<int>(byte));
    } else {
      markup += byte;
    }
  }
  return markup;
}

Html text(std::string_view text) { return {escaped(text)}; }

Html section(std::string_view heading, std::string_view note, const Html& body) {
  if (body.empty()) {
    return {};
  }
  return html("<section><h2>{}</h2><p class='note'>{}</p>\n{}</section>\n", heading, note, body);
}

Html table(const std::vector<Column>& columns, const std::vector<Cells>& rows) {
  Html headings;
  std::vector<Html> lines(rows.size());
  for (std::size_t column = 0; column < columns.size(); ++column) {
    if (std::ranges::all_of(rows, [&](const Cells& row) { return row.at(column).empty(); })) {
      continue;
    }
    const auto& [heading, style] = columns[column];
    headings += html("<th class='{}'>{}</th>", style, heading);
    for (std::size_t row = 0; row < rows.size(); ++row) {
      lines[row] += html("<td class='{}'>{}</td>", style, rows[row].at(column));
    }
  }
  Html body;
  for (const Html& line : lines) {
    body += html("<tr>{}</tr>\n", line);
  }
  return html(
      "<div class='scrolls'><table><thead><tr>{}</tr></thead><tbody>\n{}</tbody></table></div>\n",
      headings, body);
}

}  // namespace millrace::experiments::report
