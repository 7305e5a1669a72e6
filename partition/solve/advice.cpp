#include "partition/solve/advice.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

namespace millrace {
namespace {

/// Batch norm refuses a single sample, and more pieces than this no longer shrink the idle time.
constexpr int kFewestRows = 2;
constexpr int kMostMicrobatches = 256;

/// The stage of a scenario's leanest cut that is fullest for its limit.
struct Squeeze {
  const Scenario* scenario = nullptr;
  int stage = 0;
  double bytes = 0;
  double limit = 0;

  [[nodiscard]] double load() const { return bytes / std::max(limit, 1.0); }
};

std::optional<Squeeze> squeeze_of(const Profile& profile, const Scenario& scenario) {
  const std::vector<int> balance = leanest_cut(profile, scenario);
  if (balance.empty()) {
    return std::nullopt;
  }
  const Forecast forecast = Forecaster(profile, scenario).forecast(balance);
  std::vector<Squeeze> stages;
  stages.reserve(scenario.topology.stages);
  for (int stage = 0; stage < scenario.topology.stages; ++stage) {
    stages.push_back(
        {&scenario, stage, forecast.stages[stage].bytes, scenario.seats[stage].memory_limit});
  }
  return std::ranges::max(stages, {}, &Squeeze::load);
}

bool can_fit(const Profile& profile, const Scenario& scenario) {
  if (scenario.balance.empty() && scenario.topology.chunks_per_stage == 1) {
    // One pass, which gives up on each piece as soon as it is too big.
    const Forecaster forecaster(profile, scenario);
    return cheapest_cut(time_problem(profile, scenario, forecaster), kImpossible,
                        [](int /*piece*/, int /*first*/) { return 0.0; })
        .has_value();
  }
  const std::optional<Squeeze> squeeze = squeeze_of(profile, scenario);
  return squeeze && squeeze->bytes <= squeeze->limit;
}

/// Each new stage has a device like the last one's.
Scenario with_stages(Scenario scenario, int stages) {
  scenario.max_in_flight = scenario.max_in_flight * stages / scenario.topology.stages;
  scenario.topology.stages = stages;
  scenario.seats.resize(stages, scenario.seats.back());
  scenario.balance.clear();
  if (scenario.schedule == &kSequential) {
    scenario.schedule = &kOneFOneB;
  }
  return scenario;
}

/// Changes that each would make it fit.
std::vector<std::string> remedies(const Profile& profile, const Scenario& scenario) {
  std::vector<std::string> found;
  const auto helps = [&](std::string remedy, const auto& change) {
    Scenario changed = scenario;
    change(changed);
    const bool fits = can_fit(profile, changed);
    if (fits) {
      found.push_back(std::move(remedy));
    }
    return fits;
  };

  if (!scenario.balance.empty()) {
    helps("a cut of the planner's own", [](Scenario& s) { s.balance.clear(); });
  }
  helps("recomputation", [](Scenario& s) { s.recompute = true; });
  for (int count = scenario.microbatches;
       count <= std::min(std::max(scenario.batch_size / kFewestRows, 1), kMostMicrobatches);
       count *= 2) {
    const auto change = [&](Scenario& s) {
      s.microbatches = count;
      s.schedule = s.topology.chunks_per_stage > 1 ? s.schedule : &kOneFOneB;
    };
    const bool switches =
        scenario.schedule != &kOneFOneB && scenario.topology.chunks_per_stage == 1;
    if (helps(fmt::format("{}{} micro-batch{}", switches ? "the schedule '1f1b' with " : "", count,
                          count == 1 ? "" : "es"),
              change)) {
      break;
    }
  }
  constexpr int kMostStages = 64;
  const int most =
      std::min(profile.layer_count() / scenario.topology.chunks_per_stage, kMostStages);
  for (int stages = scenario.topology.stages + 1; stages <= most; stages += 1 + stages / 4) {
    if (helps(fmt::format("{}{} stages with that much memory each",
                          scenario.schedule == &kSequential
                              ? "the schedule '1f1b' with 1 micro-batch on "
                              : "",
                          stages),
              [&](Scenario& s) { s = with_stages(s, stages); })) {
      break;
    }
  }
  for (int size = scenario.batch_size / 2; size >= scenario.microbatches; size /= 2) {
    if (helps(fmt::format("a batch of {}", size), [&](Scenario& s) { s.batch_size = size; })) {
      break;
    }
  }
  return found;
}

}  // namespace

void refuse_scenarios(const Profile& profile, std::span<const Scenario> scenarios) {
  std::optional<Squeeze> least;
  for (const Scenario& scenario : scenarios) {
    const std::optional<Squeeze> squeeze = squeeze_of(profile, scenario);
    if (squeeze && (!least || squeeze->load() < least->load())) {
      least = squeeze;
    }
  }
  if (!least || least->bytes <= least->limit) {
    throw InvalidArgument(fmt::format(
        "the model cannot be cut into {} such pieces under the schedule '{}', because layers that "
        "share state must stay together; use fewer stages, or 'online' or '1f1b' if it has tied "
        "weights",
        scenarios.front().topology.chunks(), scenarios.front().schedule->name));
  }
  std::vector<std::string> ways = remedies(profile, *least->scenario);
  ways.push_back(fmt::format("a memory limit of {}", describe_bytes(1.01 * least->bytes)));
  throw DoesNotFit(fmt::format(
      "the model does not fit in memory: {}stage {} needs {}, which is {} over its limit of {}. "
      "Any one of these would help: {}",
      least->scenario->balance.empty() ? "even with the leanest cut, " : "", least->stage,
      describe_bytes(least->bytes), describe_bytes(least->bytes - least->limit),
      describe_bytes(least->limit), fmt::join(ways, "; ")));
}

int advise_microbatches(const Profile& profile, const Scenario& scenario,
                        const std::vector<int>& balance) {
  constexpr double kWorthIt = 0.95;
  double to_beat = kWorthIt * Forecaster(profile, scenario).forecast(balance).step_seconds;
  int advised = 0;
  Scenario other = scenario;
  const int most = std::clamp(scenario.batch_size / kFewestRows, 1, kMostMicrobatches);
  for (other.microbatches = 1; other.microbatches <= most; other.microbatches *= 2) {
    const Forecast forecast = Forecaster(profile, other).forecast(balance);
    if (other.microbatches >= scenario.topology.replicas && forecast.fits &&
        forecast.step_seconds < to_beat) {
      to_beat = forecast.step_seconds;
      advised = other.microbatches;
    }
  }
  return advised;
}

std::string describe_bytes(double bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  std::size_t unit = 0;
  while (bytes >= 1024 && unit + 1 < kUnits.size()) {
    bytes /= 1024;
    ++unit;
  }
  const int decimals = unit == 0 || bytes >= 100 ? 0 : 2 - static_cast<int>(std::log10(bytes));
  return fmt::format("{:.{}f} {}", bytes, decimals, kUnits[unit]);
}

}  // namespace millrace
