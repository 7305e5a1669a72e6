#include "experiments/cli/console.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <tuple>
#include <utility>

namespace millrace::experiments {
namespace {

void write_now(std::FILE* stream, std::string_view text) {
  std::ignore = std::fwrite(text.data(), 1, text.size(), stream);
  std::ignore = std::fflush(stream);
}

void replace_transient(std::string_view line) {
  static bool is_showing = false;
  if (is_showing || !line.empty()) {
    write_now(stderr, "\r" + std::string(line) + "\x1b[K");
  }
  is_showing = !line.empty();
}

void print_lines(std::FILE* stream, std::string_view text) {
  replace_transient("");
  write_now(stream, std::string(text) + "\n");
}

constexpr double kSecondsBetweenBars = 0.1;
constexpr double kSecondsBetweenLines = 10;

std::string figures(const Progress& progress) {
  std::string text = fmt::format("{:3}%  step {}/{}", 100 * progress.steps / progress.total_steps,
                                 progress.steps, progress.total_steps);
  if (progress.loss) {
    text += fmt::format("  loss {:.3f}", *progress.loss);
  }
  if (progress.steps > 0 && progress.seconds > 0) {
    const double per_step = progress.seconds / static_cast<double>(progress.steps);
    text += fmt::format(
        "  {:.0f} samples/s  {} left", static_cast<double>(progress.samples) / progress.seconds,
        format_duration(per_step * static_cast<double>(progress.total_steps - progress.steps)));
  }
  return text;
}

}  // namespace

void print_result(std::string_view text) { print_lines(stdout, text); }

void print_notice(std::string_view text) { print_lines(stderr, text); }

void print_warning(std::string_view text) { print_notice("warning: " + std::string(text)); }

std::optional<std::size_t> terminal_columns() {
  const char* kind = std::getenv("TERM");
  winsize size{};
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 ||
      (kind != nullptr && std::string_view(kind) == "dumb")) {
    return std::nullopt;
  }
  constexpr std::size_t kIfUnknown = 80;
  return size.ws_col > 0 ? size.ws_col : kIfUnknown;
}

void print_transient(std::string_view line) { replace_transient(line); }

std::string format_duration(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  if (whole < 3600) {
    return fmt::format("{}:{:02}", whole / 60, whole % 60);
  }
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string progress_line(const std::string& label, const Progress& progress) {
  return fmt::format("{} {}", label, figures(progress));
}

std::string progress_bar(const std::string& label, const Progress& progress, std::size_t columns) {
  constexpr std::size_t kNarrowest = 5;
  constexpr std::size_t kWidest = 30;
  // Text in the last column would wrap, and the line could no longer be redrawn.
  const std::size_t room = columns - 1;
  const std::string line = progress_line(label, progress);
  const std::size_t taken = line.size() + std::size(" []") - 1;
  if (taken + kNarrowest > room) {
    return line.substr(0, room);
  }
  const std::size_t width = std::min(kWidest, room - taken);
  const std::string done(width * progress.steps / progress.total_steps, '=');
  return fmt::format("{} [{:<{}}] {}", label, done, width, figures(progress));
}

ProgressDisplay::ProgressDisplay(std::string label)
    : label_(std::move(label)), on_terminal_(terminal_columns().has_value()) {}

void ProgressDisplay::update(const Progress& progress) {
  const double interval = on_terminal_ ? kSecondsBetweenBars : kSecondsBetweenLines;
  if (progress.seconds - shown_at_ < interval) {
    return;
  }
  shown_at_ = progress.seconds;
  if (const std::optional<std::size_t> columns = terminal_columns()) {
    print_transient(progress_bar(label_, progress, *columns));
  } else {
    print_notice(progress_line(label_, progress));
  }
}

void PlanningDisplay::operator()(const std::string& progress) {
  const bool on_terminal = terminal_columns().has_value();
  const auto now = std::chrono::steady_clock::now();
  if (!shown_at_) {
    shown_at_ = now;
  }
  if (now - *shown_at_ >= std::chrono::duration<double>(on_terminal ? kSecondsBetweenBars : 2)) {
    shown_at_ = now;
    (on_terminal ? print_transient : print_notice)("planning: " + progress);
  }
}

void DownloadDisplay::operator()(const std::string& file, std::int64_t done, std::int64_t total) {
  constexpr std::int64_t kMegabyte = 1'000'000;
  const bool on_terminal = terminal_columns().has_value();
  const std::int64_t mark = done / (on_terminal ? kMegabyte : std::max(total / 10, kMegabyte));
  if (file == file_ && mark == shown_) {
    return;
  }
  file_ = file;
  shown_ = mark;
  const std::string of_total =
      total > 0 ? fmt::format(" of {:.1f}", static_cast<double>(total) / kMegabyte) : "";
  (on_terminal ? print_transient : print_notice)(fmt::format(
      "downloading {}: {:.1f}{} MB", file, static_cast<double>(done) / kMegabyte, of_total));
}

}  // namespace millrace::experiments
