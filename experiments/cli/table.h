#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace millrace::experiments {

/// The width that the help and the tables must fit.
inline constexpr std::size_t kColumns = 80;

/// Breaks text into lines of at most `width` characters, after spaces or commas where it can.
std::vector<std::string> wrapped(std::string_view text, std::size_t width);

/// A table of text. If it is too wide for a terminal, it wraps the headings first, and then the
/// left-aligned cells.
class Table {
 public:
  enum Alignment : std::uint8_t { right, left };
  struct Column {
    std::string heading;
    Alignment alignment = right;
  };

  explicit Table(std::vector<Column> columns) : columns_(std::move(columns)) {}

  void add(std::vector<std::string> row) { rows_.push_back(std::move(row)); }
  /// Leaves out a column that has only "-" in it.
  [[nodiscard]] std::string text() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace millrace::experiments
