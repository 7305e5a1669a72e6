#include "experiments/output/metrics.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <system_error>

#include "experiments/output/run_folder.h"
#include "experiments/report/events.h"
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

}  // namespace

std::optional<Metrics> first_to_reach(std::span<const Metrics> tests,
                                      std::optional<double> accuracy) {
  const auto found = std::ranges::find_if(
      tests, [&](const Metrics& each) { return accuracy && each.test.accuracy >= accuracy; });
  return found == tests.end() ? std::nullopt : std::optional(*found);
}

MetricsLog::MetricsLog(const std::filesystem::path& folder, std::span<const Metrics> tests,
                       std::span<const TrainRow> train_rows)
    : table_(folder / kMetricsFile),
      train_table_(folder / kTrainFile),
      events_(folder / event_file_name()) {
  std::string table = fmt::format("{}\n", kMetricsHeader);
  std::string train_table = fmt::format("{}\n", kTrainHeader);
  // TensorBoard takes a step that goes back for a restart, and drops what came after it.
  std::multimap<std::int64_t, std::string> records;
  for (const TrainRow& row : train_rows) {
    train_table += row_of(row);
    records.emplace(row.step, event_records(row));
  }
  for (const Metrics& metrics : tests) {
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

}  // namespace millrace::experiments
