#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace millrace::experiments {

// All text for the user is printed here, from one thread at a time. Write errors, such as a closed
// pipe, are ignored, because the run's files matter more.

/// Prints to standard output.
void print_result(std::string_view text);
/// Prints to standard error.
void print_notice(std::string_view text);
void print_warning(std::string_view text);

/// The width of standard error, if it is a terminal that can redraw a line.
std::optional<std::size_t> terminal_columns();
/// Shows a line on that terminal until the next output replaces it.
void print_transient(std::string_view line);

struct Progress {
  std::int64_t steps = 0;
  std::int64_t total_steps = 1;
  std::int64_t samples = 0;
  double seconds = 0;
  std::optional<double> loss{};
};

/// Gives a text such as "0:07", "12:30" or "1:02:03".
std::string format_duration(double seconds);
/// The progress as one line of a log.
std::string progress_line(const std::string& label, const Progress& progress);
/// The progress for a terminal: narrower than `columns`, with a bar if there is room for one.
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

/// Shows the planner's progress in the same way.
class PlanningDisplay {
 public:
  void operator()(const std::string& progress);

 private:
  std::optional<std::chrono::steady_clock::time_point> shown_at_;
};

/// Shows a download's progress: each megabyte on a terminal, and each tenth of a file in a log.
class DownloadDisplay {
 public:
  /// `total` is not positive if the server does not say.
  void operator()(const std::string& file, std::int64_t done, std::int64_t total);

 private:
  std::string file_;
  std::int64_t shown_ = 0;
};

}  // namespace millrace::experiments
