#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace millrace::experiments {

/// Of a terminal, for help and tables.
inline constexpr std::size_t kColumns = 80;

/// Lines of at most `width`, broken after spaces or commas where there are any.
std::vector<std::string> wrapped(std::string_view text, std::size_t width);

/// Columns of text. To fit a terminal, headings take several lines, and then the left-aligned
/// cells.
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
