#include "experiments/cli/table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <span>

namespace millrace::experiments {
namespace {

constexpr std::size_t kGap = 2;

struct LaidOutColumn {
  std::vector<std::string> cells;
  Table::Alignment alignment;
  std::size_t width = std::ranges::max(cells, {}, &std::string::size).size();

  /// The column's width if its heading is wrapped at every space and no other cell is wrapped.
  [[nodiscard]] std::size_t width_of_contents() const {
    std::size_t least = 0;
    for (const auto word : std::views::split(cells.front(), ' ')) {
      least = std::max<std::size_t>(least, std::ranges::distance(word));
    }
    for (const std::string& cell : std::span(cells).subspan(1)) {
      least = std::max(least, cell.size());
    }
    return least;
  }
};

void squeeze(std::vector<LaidOutColumn>& columns) {
  const auto is_too_wide = [&] {
    std::size_t total = 0;
    for (const LaidOutColumn& column : columns) {
      total += column.width + kGap;
    }
    return total > kColumns + kGap;
  };
  for (std::size_t i = columns.size(); i-- > 0 && is_too_wide();) {
    columns[i].width = columns[i].width_of_contents();
  }
  constexpr std::size_t kNarrowest = 8;
  const auto spare = [](const LaidOutColumn& column) {
    return column.alignment == Table::left ? column.width : 0;
  };
  while (is_too_wide()) {
    LaidOutColumn& widest = *std::ranges::max_element(columns, {}, spare);
    if (spare(widest) <= kNarrowest) {
      return;
    }
    --widest.width;
  }
}

}  // namespace

std::vector<std::string> wrapped(std::string_view text, std::size_t width) {
  std::vector<std::string> lines;
  while (text.size() > width) {
    const std::size_t space = text.rfind(' ', width);
    const std::size_t comma = text.rfind(',', width - 1);
    std::size_t end = width;
    if (space != std::string_view::npos) {
      end = space;
    } else if (comma != std::string_view::npos) {
      end = comma + 1;
    }
    lines.emplace_back(text.substr(0, end));
    text.remove_prefix(end == space ? end + 1 : end);
  }
  lines.emplace_back(text);
  return lines;
}

std::string Table::text() const {
  std::vector<LaidOutColumn> shown;
  for (std::size_t column = 0; column < columns_.size(); ++column) {
    std::vector<std::string> cells{columns_[column].heading};
    for (const std::vector<std::string>& row : rows_) {
      cells.push_back(row.at(column));
    }
    if (std::ranges::count(cells, "-") != std::ssize(rows_)) {
      shown.push_back({std::move(cells), columns_[column].alignment});
    }
  }
  squeeze(shown);

  std::vector<std::string> lines;
  for (std::size_t row = 0; row <= rows_.size(); ++row) {
    const std::size_t first = lines.size();
    std::size_t start = 0;
    for (const auto& [cells, alignment, width] : shown) {
      const std::vector<std::string> parts = wrapped(cells[row], width);
      lines.resize(std::max(lines.size(), first + parts.size()));
      for (std::size_t i = 0; i < parts.size(); ++i) {
        lines[first + i].resize(alignment == left ? start : start + width - parts[i].size(), ' ');
        lines[first + i] += parts[i];
      }
      start += width + kGap;
    }
  }
  for (std::string& line : lines) {
    line.erase(line.find_last_not_of(' ') + 1);
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace millrace::experiments
