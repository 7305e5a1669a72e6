#include "experiments/results/metrics.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <map>
#include <optional>
#include <string_view>
#include <system_error>

#include "experiments/results/run_folder.h"
#include "runtime/util/crc32c.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

std::string cells(const std::optional<Score>& score) {
  return score ? fmt::format("{},{}", score->loss,
                             score->accuracy ? fmt::to_string(*score->accuracy) : "")
               : ",";
}

std::string row_of(const Metrics& metrics) {
  return fmt::format("{},{},{},{},{},{},{}\n", metrics.step, metrics.samples_seen, metrics.epoch,
                     metrics.seconds, metrics.lr, cells(metrics.train), cells(metrics.test));
}

std::string row_of(const TrainRow& row) {
  return fmt::format("{},{},{},{},{}\n", row.step, row.samples_seen, row.seconds, row.lr,
                     cells(row.train));
}

void append_to(const std::filesystem::path& path, const std::string& bytes) {
  if (!(std::ofstream(path, std::ios::binary | std::ios::app) << bytes << std::flush)) {
    throw Error(
        fmt::format("cannot write {}: {}", path.string(), std::generic_category().message(errno)));
  }
}

// The file is a series of TFRecords, each with an `Event` of TensorBoard's event.proto.

/// A protobuf field's number, times 8, plus its wire type.
enum FieldKey : char {
  event_wall_time = 1 * 8 + 1,
  event_step = 2 * 8 + 0,
  event_file_version = 3 * 8 + 2,
  event_summary = 5 * 8 + 2,
  summary_value = 1 * 8 + 2,
  value_tag = 1 * 8 + 2,
  value_simple_value = 2 * 8 + 5,
};

template <class Unsigned>
std::string little_endian(Unsigned value) {
  std::string bytes;
  for (std::size_t byte = 0; byte < sizeof value; ++byte) {
    bytes += static_cast<char>(value >> (8 * byte));
  }
  return bytes;
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) {
    bytes += static_cast<char>(value | 0x80);
  }
  return bytes + static_cast<char>(value);
}

std::string field(FieldKey key, const std::string& bytes) { return static_cast<char>(key) + bytes; }

std::string sized_field(FieldKey key, std::string_view bytes) {
  return field(key, varint(bytes.size()).append(bytes));
}

/// CRC-32C, masked as TFRecord wants it.
std::string checksum(std::string_view bytes) {
  return little_endian(std::rotr(crc32c(bytes), 15) + 0xa282ead8U);
}

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string event_record(const std::string& fields) {
  const std::string event =
      field(event_wall_time, little_endian(std::bit_cast<std::uint64_t>(unix_time()))) + fields;
  const std::string length = little_endian<std::uint64_t>(event.size());
  return length + checksum(length) + event + checksum(event);
}

std::string scalar(std::string_view tag, std::optional<double> value) {
  if (!value) {
    return "";
  }
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(*value));
  return sized_field(summary_value,
                     sized_field(value_tag, tag) + field(value_simple_value, little_endian(bits)));
}

}  // namespace

std::optional<Score> ScoreSums::score() const {
  if (samples == 0) {
    return std::nullopt;
  }
  Score score{.loss = total_loss / static_cast<double>(samples)};
  if (labels > 0) {
    score.accuracy = static_cast<double>(correct) / static_cast<double>(labels);
  }
  return score;
}

std::optional<Metrics> first_to_reach(std::span<const Metrics> tests,
                                      std::optional<double> accuracy) {
  const auto found = std::ranges::find_if(
      tests, [&](const Metrics& each) { return accuracy && each.test.accuracy >= accuracy; });
  return found == tests.end() ? std::nullopt : std::optional(*found);
}

MetricsLog::MetricsLog(const std::filesystem::path& folder, const History& history)
    : table_(folder / kMetricsFile),
      train_table_(folder / kTrainFile),
      events_(folder / event_file_name()) {
  std::string table = fmt::format("{}\n", kMetricsHeader);
  std::string train_table = fmt::format("{}\n", kTrainHeader);
  // TensorBoard takes a step that goes back for a restart, and drops what came after it.
  std::multimap<std::int64_t, std::string> records;
  for (const TrainRow& row : history.train_rows) {
    train_table += row_of(row);
    records.emplace(row.step, event_records(row));
  }
  for (const Metrics& metrics : history.tests) {
    table += row_of(metrics);
    records.emplace(metrics.step, event_records(metrics));
  }
  std::string events = event_file_header();
  for (const auto& [step, record] : records) {
    events += record;
  }
  io::write_atomically(table_, table);
  io::write_atomically(train_table_, train_table);
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder)) {
    if (is_event_file_name(file.filename().string())) {
      std::filesystem::remove(file);
    }
  }
  append_to(events_, events);
}

void MetricsLog::append(const Metrics& metrics) {
  append_to(table_, row_of(metrics));
  append_to(events_, event_records(metrics));
}

void MetricsLog::append(const TrainRow& row) {
  append_to(train_table_, row_of(row));
  append_to(events_, event_records(row));
}

std::string event_file_name() {
  return fmt::format("events.out.tfevents.{}.millrace.{}", static_cast<std::int64_t>(unix_time()),
                     ::getpid());
}

bool is_event_file_name(const std::string& name) {
  return name.starts_with("events.out.tfevents.") && name.find(".millrace.") != std::string::npos;
}

std::string event_file_header() {
  return event_record(sized_field(event_file_version, "brain.Event:2"));
}

std::string event_records(const Metrics& metrics) {
  std::string values =
      scalar("loss/test", metrics.test.loss) + scalar("accuracy/test", metrics.test.accuracy);
  if (metrics.train) {
    values += scalar("loss/train", metrics.train->loss);
    values += scalar("accuracy/train", metrics.train->accuracy);
  }
  const auto samples = static_cast<double>(metrics.samples_seen);
  values += scalar("progress/lr", metrics.lr);
  values += scalar("progress/samples_seen", samples);
  values += scalar("progress/seconds", metrics.seconds);
  if (metrics.seconds > 0) {
    values += scalar("progress/samples_per_second", samples / metrics.seconds);
  }
  return event_record(field(event_step, varint(metrics.step)) + sized_field(event_summary, values));
}

std::string event_records(const TrainRow& row) {
  std::string values = scalar("train/lr", row.lr);
  if (row.train) {
    values += scalar("train/loss", row.train->loss) + scalar("train/accuracy", row.train->accuracy);
  }
  return event_record(field(event_step, varint(row.step)) + sized_field(event_summary, values));
}

}  // namespace millrace::experiments
