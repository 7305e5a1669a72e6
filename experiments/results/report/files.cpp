#include "experiments/results/report/files.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <map>
#include <sstream>

namespace millrace::experiments::report {
namespace {

std::string content_of(const std::filesystem::path& file) {
  std::ostringstream content;
  if (std::error_code ignored; std::filesystem::is_regular_file(file, ignored)) {
    content << std::ifstream(file, std::ios::binary).rdbuf();
  }
  return content.str();
}

std::string with_valid_utf8(const std::string& bytes) {
  const std::string quoted =
      Document(bytes).dump(-1, ' ', /*ensure_ascii=*/false, Document::error_handler_t::replace);
  return Document::parse(quoted).get<std::string>();
}

std::vector<std::string> cells_of(const std::string& line) {
  std::vector<std::string> cells(1);
  for (const char byte : line) {
    if (byte == ',') {
      cells.emplace_back();
    } else if (byte != '\r') {
      cells.back() += byte;
    }
  }
  return cells;
}

}  // namespace

Document read_json(const std::filesystem::path& file) {
  return Document::parse(with_valid_utf8(content_of(file)), nullptr, /*allow_exceptions=*/false);
}

const Document& member(const Document& object, const char* key) {
  static const Document kNull;
  return object.contains(key) ? object[key] : kNull;
}

const Document::array_t& items(const Document& list) {
  static const Document::array_t kNone;
  return list.is_array() ? list.get_ref<const Document::array_t&>() : kNone;
}

std::string text_of(const Document& value) {
  return value.is_string() ? value.get<std::string>() : "";
}

double number_of(const Document& value) {
  return value.is_number() ? value.get<double>() : kUnknown;
}

std::vector<Evaluation> read_metrics(const std::filesystem::path& file) {
  std::istringstream lines(content_of(file));
  std::string line;
  std::getline(lines, line);
  const std::vector<std::string> header = cells_of(line);

  std::vector<Evaluation> evaluations;
  // A last line without its newline was cut short, perhaps within a number.
  while (std::getline(lines, line) && !lines.eof()) {
    const std::vector<std::string> cells = cells_of(line);
    const auto cell = [&](const char* name) {
      const std::size_t column = std::ranges::find(header, name) - header.begin();
      double value = kUnknown;
      if (column < header.size() && cells.size() == header.size()) {
        std::from_chars(cells[column].data(), cells[column].data() + cells[column].size(), value);
      }
      return value;
    };
    evaluations.push_back({.samples = cell("samples_seen"),
                           .seconds = cell("seconds"),
                           .train_loss = cell("train_loss"),
                           .train_accuracy = cell("train_accuracy"),
                           .test_loss = cell("test_loss"),
                           .test_accuracy = cell("test_accuracy")});
  }
  return evaluations;
}

std::vector<Track> read_tracks(const std::filesystem::path& file) {
  const Document trace = read_json(file);
  std::map<double, Track> by_thread;
  for (const Document& event : items(member(trace, "traceEvents"))) {
    const double thread = number_of(member(event, "tid"));
    const double start = number_of(member(event, "ts")) / 1e6;
    const double end = start + number_of(member(event, "dur")) / 1e6;
    const std::string name = text_of(member(event, "name"));
    const Document& details = member(event, "args");
    if (thread >= 0 && name == "thread_name") {
      by_thread[thread].name = text_of(member(details, "name"));
    } else if (thread >= 0 && end >= start) {
      by_thread[thread].spans.push_back({name, start, end, number_of(member(details, "batch")),
                                         number_of(member(details, "microbatch"))});
    }
  }
  std::vector<Track> tracks;
  for (auto& [thread, track] : by_thread) {
    if (!track.spans.empty()) {
      std::ranges::sort(track.spans, {}, &Span::start);
      tracks.push_back(std::move(track));
    }
  }
  return tracks;
}

}  // namespace millrace::experiments::report
