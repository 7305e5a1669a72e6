#include "partition/autotune.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "partition/measure/timed_run.h"
#include "partition/solve/calibration.h"
#include "runtime/util/numbers.h"

namespace millrace {
namespace {

constexpr std::size_t kFinalists = 3;
/// A finalist's step time is at most this factor above the best one's. Further behind, a cut could
/// win only by noise.
constexpr double kFinalistsSpread = 1.1;
constexpr int kTurnsEach = 2;
constexpr int kMostTurns = 8;

constexpr double kSecondsATurn = 0.25;
constexpr double kFewestSteps = 4;
constexpr double kMostSteps = 64;
/// No turn starts that is expected to end later.
constexpr double kSecondsInAll = 10;

bool is_same_plan(const CandidateCut& a, const CandidateCut& b) {
  return a.candidate == b.candidate && a.balance == b.balance;
}

double busy_seconds(const std::vector<ChunkSeconds>& chunks) {
  double seconds = 1e-12;
  for (const ChunkSeconds& chunk : chunks) {
    seconds += chunk.total();
  }
  return seconds;
}

class Autotuner {
 public:
  Autotuner(const PlannerContext& context, const std::vector<ResolvedOptions>& choices,
            const ClusterProfile& cluster_profile, std::vector<CandidateCut> cuts)
      : context_(context),
        choices_(choices),
        cluster_profile_(cluster_profile),
        profile_(cluster_profile.profile),
        cuts_(std::move(cuts)) {}

  /// False once there is nothing left to try, or no time.
  bool take_turn() {
    const std::vector<CandidateCut> candidates = finalists();
    if (candidates.empty() || std::ssize(runs_) + std::ssize(failed_) >= kMostTurns) {
      return false;
    }
    const CandidateCut next =
        std::ranges::min(candidates, {}, [&](const CandidateCut& p) { return steps_of(p).size(); });
    const Candidate& candidate = cluster_profile_.candidates[next.candidate];
    const double step = std::max(next.estimate.step_seconds, 1e-9);
    const auto steps = static_cast<int>(std::clamp(kSecondsATurn / step, kFewestSteps, kMostSteps));
    const double expected = step * (steps + warm_up_steps(*candidate.schedule, candidate.topology,
                                                          candidate.microbatches_each()));
    const double before = elapsed();
    if (std::ssize(steps_of(next)) >= kTurnsEach || before + start_up_ + expected > kSecondsInAll) {
      return false;
    }
    const bool goes_on = time_cut(next, steps);
    start_up_ = std::max(elapsed() - before - expected, 0.0);
    return goes_on;
  }

  [[nodiscard]] AutotuneResult result() const {
    if (runs_.empty() && !failed_.empty()) {
      refuse_model("the model fails in the pipeline", first_failure_);
    }
    if (runs_.empty()) {
      return {profile_, cuts_.front()};
    }
    std::vector<CandidateCut> tried;
    std::vector<double> losses;
    for (const auto& [cut, timing] : runs_) {
      CandidateCut& now = tried.emplace_back(cut);
      now.estimate =
          CostModel(profile_, cluster_profile_.candidates[now.candidate]).estimate(now.balance);
      losses.push_back(timing.step_seconds / std::max(now.estimate.step_seconds, 1e-9));
    }
    // A cut's own runs are few and noisy. Its estimate draws on all runs, but knows no jitter.
    CandidateCut winner = std::ranges::min(tried, {}, [&](const CandidateCut& cut) {
      return median(steps_of(cut)) * cut.estimate.score();
    });
    std::vector<double> own_losses;
    for (std::size_t run = 0; run < tried.size(); ++run) {
      if (tried[run].candidate == winner.candidate) {
        own_losses.push_back(losses[run]);
      }
    }
    const double loss = median(own_losses);
    winner.estimate.step_seconds *= loss;
    // Otherwise the profile is corrected already, and the stages lose that time by waiting.
    for (CostEstimate::Stage& stage : winner.estimate.stages) {
      stage.seconds *=
          cluster_profile_.candidates[winner.candidate].is_crowded() ? loss : std::min(loss, 1.0);
    }
    return {profile_, winner, static_cast<int>(runs_.size())};
  }

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] double elapsed() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

  /// The step time of each of its runs, had the machine been as fast then as in the profile.
  [[nodiscard]] std::vector<double> steps_of(const CandidateCut& cut) const {
    std::vector<double> seconds;
    for (const TimedCut& run : runs_) {
      if (is_same_plan(run.cut, cut)) {
        seconds.push_back(run.timing.step_seconds * busy_seconds(cut.estimate.chunks) /
                          busy_seconds(run.timing.chunks));
      }
    }
    return seconds;
  }

  [[nodiscard]] std::vector<CandidateCut> finalists() const {
    std::vector<CandidateCut> best;
    for (const CandidateCut& cut : cuts_) {
      const bool is_close = best.empty() || cut.estimate.step_seconds <=
                                                kFinalistsSpread * best[0].estimate.step_seconds;
      if (is_close && best.size() < kFinalists && !failed_.contains({cut.candidate, cut.balance})) {
        best.push_back(cut);
      }
    }
    return best;
  }

  bool time_cut(const CandidateCut& cut, int steps) {
    const ResolvedOptions& choice = choices_[cut.candidate];
    const Plan plan{.balance = cut.balance,
                    .devices = choice.placement.device_names(),
                    .chunks = choice.placement.chunks_per_stage,
                    .channels_last = profile_.channels_last,
                    .replicas = choice.placement.replicas,
                    .peer_copies = cluster_profile_.peer_copies};
    if (choice.options.on_planning) {
      choice.options.on_planning(fmt::format("timed run {}", runs_.size() + 1));
    }
    try {
      TimedRun timed_run(context_, plan, choice.options);
      runs_.push_back({cut, timed_run.time(steps)});
    } catch (const NonFiniteLoss&) {
      return false;  // That is the sample's doing, and says nothing against any cut.
    } catch (const StageError&) {
      first_failure_ = failed_.empty() ? std::current_exception() : first_failure_;
      failed_.insert({cut.candidate, cut.balance});
      return true;
    }
    profile_ = calibrate(cluster_profile_.profile, cluster_profile_.candidates, runs_);
    cuts_ = best_cuts(profile_, cluster_profile_.candidates);
    return true;
  }

  const PlannerContext& context_;
  const std::vector<ResolvedOptions>& choices_;
  const ClusterProfile& cluster_profile_;
  const Clock::time_point start_ = Clock::now();
  /// What the last turn took beside its steps. On GPUs that can be most of it: each turn has new
  /// threads, which capture graphs and repeat cuDNN's autotuning.
  double start_up_ = 0;
  Profile profile_;
  /// By `profile_`.
  std::vector<CandidateCut> cuts_;
  std::vector<TimedCut> runs_;
  std::set<std::pair<int, std::vector<int>>> failed_;
  std::exception_ptr first_failure_;
};

}  // namespace

AutotuneResult autotune(const PlannerContext& context, const std::vector<ResolvedOptions>& choices,
                        const ClusterProfile& cluster_profile,
                        const std::vector<CandidateCut>& cuts) {
  Autotuner autotuner(context, choices, cluster_profile, cuts);
  while (autotuner.take_turn()) {
  }
  return autotuner.result();
}

}  // namespace millrace
