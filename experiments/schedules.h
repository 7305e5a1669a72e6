#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "runtime/schedule/schedule.h"

namespace millrace::experiments {

inline std::vector<std::string_view> schedule_names() {
  std::vector<std::string_view> names;
  for (const Schedule* schedule : all_schedules()) {
    names.push_back(schedule->name);
  }
  names.emplace_back("auto");
  return names;
}

inline bool is_schedule(std::string_view name) {
  return std::ranges::count(schedule_names(), name) > 0;
}

/// Whether it gives what gradient accumulation on the uncut model gives.
inline bool is_exact(std::string_view schedule) {
  return schedule == "auto" || find_schedule(schedule).exact;
}

/// Whether it takes micro-batches and clipping.
inline bool accumulates(std::string_view schedule) {
  return schedule == "auto" || find_schedule(schedule).accumulates;
}

inline bool takes_replicas(std::string_view schedule) {
  return accumulates(schedule) && schedule != "sequential";
}

}  // namespace millrace::experiments
