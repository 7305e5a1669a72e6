#include "partition/contest.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "partition/measure/rehearsal.h"

namespace millrace {
namespace {

constexpr std::size_t kFinalists = 3;
/// Of the best one's step time. Further behind, a cut could win only by noise.
constexpr double kFinalistsSpread = 1.1;
constexpr int kTurnsEach = 2;
constexpr int kMostTurns = 8;

constexpr double kSecondsATurn = 0.25;
constexpr double kFewestSteps = 4;
constexpr double kMostSteps = 64;
/// No turn starts that is expected to end later.
constexpr double kSecondsInAll = 10;

bool is_same_plan(const Proposal& a, const Proposal& b) {
  return a.scenario == b.scenario && a.balance == b.balance;
}

double busy_seconds(const std::vector<PieceSeconds>& pieces) {
  double seconds = 1e-12;
  for (const PieceSeconds& piece : pieces) {
    seconds += piece.total();
  }
  return seconds;
}

class Contest {
 public:
  Contest(const Subject& subject, const std::vector<Variant>& variants, const Survey& survey,
          std::vector<Proposal> proposals)
      : subject_(subject),
        variants_(variants),
        survey_(survey),
        profile_(survey.profile),
        proposals_(std::move(proposals)) {}

  /// False once there is nothing left to try, or no time.
  bool take_turn() {
    const std::vector<Proposal> candidates = finalists();
    if (candidates.empty() || std::ssize(runs_) + std::ssize(failed_) >= kMostTurns) {
      return false;
    }
    const Proposal next =
        std::ranges::min(candidates, {}, [&](const Proposal& p) { return steps_of(p).size(); });
    const Scenario& scenario = survey_.scenarios[next.scenario];
    const double step = std::max(next.forecast.step_seconds, 1e-9);
    const auto steps = static_cast<int>(std::clamp(kSecondsATurn / step, kFewestSteps, kMostSteps));
    const double expected = step * (steps + warm_up_steps(*scenario.schedule, scenario.topology,
                                                          scenario.microbatches_each()));
    const double before = elapsed();
    if (std::ssize(steps_of(next)) >= kTurnsEach || before + start_up_ + expected > kSecondsInAll) {
      return false;
    }
    const bool goes_on = rehearse(next, steps);
    start_up_ = std::max(elapsed() - before - expected, 0.0);
    return goes_on;
  }

  [[nodiscard]] Verdict verdict() const {
    if (runs_.empty() && !failed_.empty()) {
      throw InvalidArgument("the model fails in the pipeline: " + first_failure_);
    }
    if (runs_.empty()) {
      return {profile_, proposals_.front()};
    }
    std::vector<Proposal> tried;
    std::vector<double> losses;
    for (const auto& [proposal, timing] : runs_) {
      Proposal& now = tried.emplace_back(proposal);
      now.forecast = Forecaster(profile_, survey_.scenarios[now.scenario]).forecast(now.balance);
      losses.push_back(timing.step_seconds / std::max(now.forecast.step_seconds, 1e-9));
    }
    // A cut's own runs are few and noisy. Its forecast draws on all runs, but knows no jitter.
    Proposal winner = std::ranges::min(tried, {}, [&](const Proposal& proposal) {
      return median(steps_of(proposal)) * proposal.forecast.score();
    });
    std::vector<double> own_losses;
    for (std::size_t run = 0; run < tried.size(); ++run) {
      if (tried[run].scenario == winner.scenario) {
        own_losses.push_back(losses[run]);
      }
    }
    const double loss = median(own_losses);
    winner.forecast.step_seconds *= loss;
    // Otherwise the profile is corrected already, and the stages lose that time by waiting.
    for (Forecast::Stage& stage : winner.forecast.stages) {
      stage.seconds *= survey_.scenarios[winner.scenario].is_crowded() ? loss : std::min(loss, 1.0);
    }
    return {profile_, winner, static_cast<int>(runs_.size())};
  }

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] double elapsed() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

  /// The step time of each of its runs, had the machine been as fast then as in the profile.
  [[nodiscard]] std::vector<double> steps_of(const Proposal& proposal) const {
    std::vector<double> seconds;
    for (const TimedProposal& run : runs_) {
      if (is_same_plan(run.proposal, proposal)) {
        seconds.push_back(run.timing.step_seconds * busy_seconds(proposal.forecast.pieces) /
                          busy_seconds(run.timing.pieces));
      }
    }
    return seconds;
  }

  [[nodiscard]] std::vector<Proposal> finalists() const {
    std::vector<Proposal> best;
    for (const Proposal& proposal : proposals_) {
      const bool is_close = best.empty() || proposal.forecast.step_seconds <=
                                                kFinalistsSpread * best[0].forecast.step_seconds;
      if (is_close && best.size() < kFinalists &&
          !failed_.contains({proposal.scenario, proposal.balance})) {
        best.push_back(proposal);
      }
    }
    return best;
  }

  bool rehearse(const Proposal& proposal, int steps) {
    const Variant& variant = variants_[proposal.scenario];
    const Plan plan{.balance = proposal.balance,
                    .devices = variant.setup.device_names(),
                    .chunks = variant.setup.chunks_per_stage,
                    .channels_last = profile_.channels_last,
                    .replicas = variant.setup.replicas,
                    .peer_copies = survey_.peer_copies};
    if (variant.options.on_planning) {
      variant.options.on_planning(fmt::format("trial run {}", runs_.size() + 1));
    }
    try {
      Rehearsal rehearsal(subject_.layers, subject_.sample, plan, variant.options,
                          subject_.backend);
      runs_.push_back({proposal, rehearsal.time(steps)});
    } catch (const NonFiniteLoss&) {
      return false;  // That is the sample's doing, and says nothing against any cut.
    } catch (const StageError& error) {
      first_failure_ = failed_.empty() ? error.what() : first_failure_;
      failed_.insert({proposal.scenario, proposal.balance});
      return true;
    }
    profile_ = calibrate(survey_.profile, survey_.scenarios, runs_);
    proposals_ = best_proposals(profile_, survey_.scenarios);
    return true;
  }

  const Subject& subject_;
  const std::vector<Variant>& variants_;
  const Survey& survey_;
  const Clock::time_point start_ = Clock::now();
  /// What the last turn took beside its steps. On GPUs that can be most of it: each turn has new
  /// threads, which capture graphs and repeat cuDNN's autotuning.
  double start_up_ = 0;
  Profile profile_;
  /// By `profile_`.
  std::vector<Proposal> proposals_;
  std::vector<TimedProposal> runs_;
  std::set<std::pair<int, std::vector<int>>> failed_;
  std::string first_failure_;
};

}  // namespace

Verdict hold_contest(const Subject& subject, const std::vector<Variant>& variants,
                     const Survey& survey, const std::vector<Proposal>& proposals) {
  Contest contest(subject, variants, survey, proposals);
  while (contest.take_turn()) {
  }
  return contest.verdict();
}

}  // namespace millrace
