#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace millrace::experiments {

// All text for people goes through here, from one thread at a time. A stream that nobody reads is
// no error: the run's files matter more.

/// Lines on standard output.
void print_result(std::string_view text);
/// Lines on standard error.
void print_notice(std::string_view text);
void print_warning(std::string_view text);

/// The width of standard error, if it is a terminal that can redraw a line.
std::optional<std::size_t> terminal_columns();
/// A line on that terminal which the next text replaces.
void print_transient(std::string_view line);

struct Progress {
  std::int64_t steps = 0;
  std::int64_t total_steps = 1;
  std::int64_t samples = 0;
  double seconds = 0;
  std::optional<double> loss{};
};

/// As "0:07", "12:30" or "1:02:03".
std::string format_duration(double seconds);
/// For a log.
std::string progress_line(const std::string& label, const Progress& progress);
/// For a terminal: narrower than `columns`, with a bar if there is room for one.
std::string progress_bar(const std::string& label, const Progress& progress, std::size_t columns);

/// Shows progress on standard error, as often as suits a terminal or a log.
class ProgressDisplay {
 public:
  explicit ProgressDisplay(std::string label);

  void update(const Progress& progress);

 private:
  std::string label_;
  bool on_terminal_;
  double shown_at_ = 0;
};

/// The same for planning.
class PlanningDisplay {
 public:
  void operator()(const std::string& progress);

 private:
  std::optional<std::chrono::steady_clock::time_point> shown_at_;
};

/// The same for downloads, at every tenth of a file where there is no terminal.
class DownloadDisplay {
 public:
  /// `total` is not positive if the server does not say.
  void operator()(const std::string& file, std::int64_t done, std::int64_t total);

 private:
  std::string file_;
  std::int64_t shown_ = 0;
};

}  // namespace millrace::experiments
