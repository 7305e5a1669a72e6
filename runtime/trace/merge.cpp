// One trace from those of several processes.

#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>

#include "runtime/trace/trace.h"

namespace millrace {

std::string Trace::take_news() {
  const std::lock_guard lock(mutex_);
  nlohmann::json news{{"origin", wall_origin_.time_since_epoch() / std::chrono::nanoseconds(1)},
                      {"tracks", tracks_},
                      {"dropped", dropped_ - std::exchange(told_dropped_, dropped_)}};
  for (; told_entries_ < entries_.size(); ++told_entries_) {
    const TraceEntry& entry = entries_[told_entries_];
    news["entries"].push_back({entry.op, entry.name, entry.work.chunk, entry.work.batch,
                               entry.work.microbatch, entry.bytes, entry.arrow, entry.track,
                               entry.start, entry.end, entry.replica});
  }
  return news.dump();
}

void Trace::merge(int rank, std::string_view news) {
  const nlohmann::json told = nlohmann::json::parse(news);
  const std::chrono::nanoseconds origin(told.at("origin").get<std::int64_t>());
  const double shift =
      std::chrono::duration<double>(origin - wall_origin_.time_since_epoch()).count();

  const std::lock_guard lock(mutex_);
  dropped_ += told.at("dropped").get<std::int64_t>();
  for (int track = 0; track < std::ssize(told.at("tracks")); ++track) {
    if (merged_tracks_.try_emplace({rank, track}, tracks_.size()).second) {
      tracks_.push_back(told.at("tracks").at(track));
    }
  }
  if (!told.contains("entries")) {
    return;
  }
  for (const nlohmann::json& entry : told.at("entries")) {
    entries_.push_back({.op = entry.at(0),
                        .name = merged_names_.insert(entry.at(1).get<std::string>()).first->c_str(),
                        .work = {entry.at(2), entry.at(3), entry.at(4)},
                        .bytes = entry.at(5),
                        .arrow = entry.at(6),
                        .track = merged_tracks_.at({rank, entry.at(7).get<int>()}),
                        .start = entry.at(8).get<double>() + shift,
                        .end = entry.at(9).get<double>() + shift,
                        .replica = entry.at(10)});
  }
  std::ranges::sort(entries_, {}, &TraceEntry::end);
  if (entries_.size() > capacity_) {
    dropped_ += static_cast<std::int64_t>(entries_.size() - capacity_);
    entries_.resize(capacity_);
  }
}

}  // namespace millrace
