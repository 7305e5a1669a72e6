#include "partition/solve/advice.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "runtime/util/numbers.h"

namespace millrace {
namespace {

/// Batch norm refuses a single sample, and more chunks than this no longer shrink the idle time.
constexpr int kFewestRows = 2;
constexpr int kMostMicrobatches = 256;

/// The stage of a candidate's leanest cut that is fullest for its limit.
struct Squeeze {
  const Candidate* candidate = nullptr;
  int stage = 0;
  double bytes = 0;
  double limit = 0;

  [[nodiscard]] double load() const { return bytes / std::max(limit, 1.0); }
};

std::optional<Squeeze> squeeze_of(const Profile& profile, const Candidate& candidate) {
  const std::vector<int> balance = leanest_cut(profile, candidate);
  if (balance.empty()) {
    return std::nullopt;
  }
  const CostEstimate estimate = CostModel(profile, candidate).estimate(balance);
  std::vector<Squeeze> stages;
  stages.reserve(candidate.topology.stages);
  for (int stage = 0; stage < candidate.topology.stages; ++stage) {
    stages.push_back(
        {&candidate, stage, estimate.stages[stage].bytes, candidate.devices[stage].memory_limit});
  }
  return std::ranges::max(stages, {}, &Squeeze::load);
}

bool can_fit(const Profile& profile, const Candidate& candidate) {
  if (candidate.balance.empty() && candidate.topology.chunks_per_stage == 1) {
    // One pass, which gives up on each chunk as soon as it is too big.
    const CostModel cost_model(profile, candidate);
    return cheapest_cut(time_problem(profile, candidate, cost_model), kImpossible,
                        [](int /*chunk*/, int /*first*/) { return 0.0; })
        .has_value();
  }
  const std::optional<Squeeze> squeeze = squeeze_of(profile, candidate);
  return squeeze && squeeze->bytes <= squeeze->limit;
}

/// Each new stage has a device like the last one's.
Candidate with_stages(Candidate candidate, int stages) {
  candidate.max_in_flight = candidate.max_in_flight * stages / candidate.topology.stages;
  candidate.topology.stages = stages;
  candidate.devices.resize(stages, candidate.devices.back());
  candidate.balance.clear();
  if (candidate.schedule == &kSequential) {
    candidate.schedule = &kOneFOneB;
  }
  return candidate;
}

/// Changes that each would make it fit.
std::vector<std::string> remedies(const Profile& profile, const Candidate& candidate) {
  std::vector<std::string> found;
  const auto helps = [&](std::string remedy, const auto& change) {
    Candidate changed = candidate;
    change(changed);
    const bool fits = can_fit(profile, changed);
    if (fits) {
      found.push_back(std::move(remedy));
    }
    return fits;
  };

  if (!candidate.balance.empty()) {
    helps("a cut of the planner's own", [](Candidate& s) { s.balance.clear(); });
  }
  helps("recomputation", [](Candidate& s) { s.recompute = true; });
  for (int count = candidate.microbatches;
       count <= std::min(std::max(candidate.batch_size / kFewestRows, 1), kMostMicrobatches);
       count *= 2) {
    const auto change = [&](Candidate& s) {
      s.microbatches = count;
      s.schedule = s.topology.chunks_per_stage > 1 ? s.schedule : &kOneFOneB;
    };
    const bool switches =
        candidate.schedule != &kOneFOneB && candidate.topology.chunks_per_stage == 1;
    if (helps(fmt::format("{}{} micro-batch{}", switches ? "the schedule '1f1b' with " : "", count,
                          count == 1 ? "" : "es"),
              change)) {
      break;
    }
  }
  constexpr int kMostStages = 64;
  const int most =
      std::min(profile.layer_count() / candidate.topology.chunks_per_stage, kMostStages);
  for (int stages = candidate.topology.stages + 1; stages <= most; stages += 1 + stages / 4) {
    if (helps(fmt::format("{}{} stages with that much memory each",
                          candidate.schedule == &kSequential
                              ? "the schedule '1f1b' with 1 micro-batch on "
                              : "",
                          stages),
              [&](Candidate& s) { s = with_stages(s, stages); })) {
      break;
    }
  }
  for (int size = candidate.batch_size / 2; size >= candidate.microbatches; size /= 2) {
    if (helps(fmt::format("a batch of {}", size), [&](Candidate& s) { s.batch_size = size; })) {
      break;
    }
  }
  return found;
}

}  // namespace

void refuse_candidates(const Profile& profile, std::span<const Candidate> candidates) {
  std::optional<Squeeze> least;
  for (const Candidate& candidate : candidates) {
    const std::optional<Squeeze> squeeze = squeeze_of(profile, candidate);
    if (squeeze && (!least || squeeze->load() < least->load())) {
      least = squeeze;
    }
  }
  if (!least || least->bytes <= least->limit) {
    throw InvalidArgument(fmt::format(
        "the model cannot be cut into {} such chunks under the schedule '{}', because layers that "
        "share state must stay together; use fewer stages, or 'online' or '1f1b' if it has tied "
        "weights",
        candidates.front().topology.chunks(), candidates.front().schedule->name));
  }
  std::vector<std::string> ways = remedies(profile, *least->candidate);
  ways.push_back(fmt::format("a memory limit of {}", describe_bytes(1.01 * least->bytes)));
  throw DoesNotFit(fmt::format(
      "the model does not fit in memory: {}stage {} needs {}, which is {} over its limit of {}. "
      "Any one of these would help: {}",
      least->candidate->balance.empty() ? "even with the leanest cut, " : "", least->stage,
      describe_bytes(least->bytes), describe_bytes(least->bytes - least->limit),
      describe_bytes(least->limit), fmt::join(ways, "; ")));
}

int advise_microbatches(const Profile& profile, const Candidate& candidate,
                        const std::vector<int>& balance) {
  constexpr double kWorthIt = 0.95;
  double to_beat = kWorthIt * CostModel(profile, candidate).estimate(balance).step_seconds;
  int advised = 0;
  Candidate other = candidate;
  const int most = std::clamp(candidate.batch_size / kFewestRows, 1, kMostMicrobatches);
  for (other.microbatches = 1; other.microbatches <= most; other.microbatches *= 2) {
    const CostEstimate estimate = CostModel(profile, other).estimate(balance);
    if (other.microbatches >= candidate.topology.replicas && estimate.fits &&
        estimate.step_seconds < to_beat) {
      to_beat = estimate.step_seconds;
      advised = other.microbatches;
    }
  }
  return advised;
}

}  // namespace millrace
