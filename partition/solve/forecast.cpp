#include "partition/solve/forecast.h"

#include <algorithm>
#include <map>
#include <optional>

#include "runtime/plan/cut.h"
#include "runtime/schedule/simulator.h"

namespace millrace {
namespace {

/// The bytes of the weights that each chunk borrows from another.
std::map<Tie, double> ties_across(const Profile& profile, const std::vector<int>& balance) {
  const std::vector<int> chunk_of = piece_of_layers(balance);
  std::map<Tie, double> ties;
  for (const auto& [first, last, bytes] : profile.tied_weights) {
    if (chunk_of[first] != chunk_of[last]) {
      ties[{chunk_of[first], chunk_of[last]}] += static_cast<double>(bytes);
    }
  }
  return ties;
}

/// The longest that a stage or a link is busy for one batch. The simulator lets transfers overlap.
double busiest_stage_or_link(const Scenario& scenario, const std::vector<Piece>& pieces) {
  std::vector<double> of_stage(scenario.topology.stages);
  std::vector<double> of_link(scenario.topology.stages);
  for (int chunk = 0; chunk < std::ssize(pieces); ++chunk) {
    const int stage = scenario.topology.stage_of(chunk);
    of_stage[stage] += pieces[chunk].seconds().total();
    of_link[stage] += scenario.microbatches_each() * pieces[chunk].activation_transfer();
  }
  return std::max(std::ranges::max(of_stage), std::ranges::max(of_link));
}

double busiest_device(const Scenario& scenario, const std::vector<Piece>& pieces) {
  std::map<int, double> of_device;
  double most = 0;
  for (int chunk = 0; chunk < std::ssize(pieces); ++chunk) {
    const Seat& seat = scenario.seat_of(chunk);
    most = std::max(most, of_device[seat.device] += pieces[chunk].seconds().total() / seat.lanes);
  }
  return most;
}

}  // namespace

double Forecast::efficiency() const {
  double busy = 0;
  for (const Stage& stage : stages) {
    busy += stage.seconds;
  }
  return step_seconds > 0 ? busy / static_cast<double>(stages.size()) / step_seconds : 1;
}

Forecaster::Forecaster(const Profile& profile, const Scenario& scenario)
    : profile_(profile), scenario_(scenario), run_(scenario, scenario.topology) {}

std::size_t Forecaster::effort() const { return run_.round.size() * run_.round.back().size(); }

Forecast Forecaster::forecast(const std::vector<int>& balance) const {
  Forecast result{.stages = std::vector<Forecast::Stage>(scenario_.topology.stages)};
  std::vector<Piece> pieces;
  for (int chunk = 0, first = 0; chunk < std::ssize(balance); first += balance[chunk++]) {
    Piece& next = pieces.emplace_back(piece(chunk, first));
    for (int layer = 0; layer < balance[chunk]; ++layer) {
      next.add_layer();
    }
    result.pieces.push_back(next.seconds());
    Forecast::Stage& stage = result.stages[scenario_.topology.stage_of(chunk)];
    stage.seconds += next.seconds().total();
    stage.bytes += next.bytes();
    result.fits = result.fits && stage.bytes <= scenario_.seat_of(chunk).memory_limit;
  }
  result.unshared_step_seconds = std::max(busiest_stage_or_link(scenario_, pieces),
                                          profile_.trains ? simulate_step(balance, pieces) : 0);
  result.step_seconds = std::max(result.unshared_step_seconds, busiest_device(scenario_, pieces));
  for (int stage = 0; stage < scenario_.topology.stages; ++stage) {
    double& seconds = result.stages[stage].seconds;
    seconds = std::min(seconds * scenario_.crowding(stage), result.step_seconds);
  }
  return result;
}

double Forecaster::simulate_step(const std::vector<int>& balance,
                                 const std::vector<Piece>& pieces) const {
  const std::map<Tie, double> ties = ties_across(profile_, balance);
  Topology topology = scenario_.topology;
  for (const auto& [tie, bytes] : ties) {
    topology.ties.push_back(tie);
  }
  std::optional<SampleRun> with_ties;
  const SampleRun& run = ties.empty() ? run_ : with_ties.emplace(scenario_, topology);

  const auto transfer = [&](const MessageId& id) {
    const LinkProfile& link = scenario_.seat_of(std::min(id.from, id.to)).link;
    switch (id.cargo) {
      case Cargo::activation:
        return pieces[id.to].activation_transfer();
      case Cargo::gradient:
        return pieces[id.from].gradient_transfer();
      case Cargo::tied_gradients:
      case Cargo::tied_weights:
        return link.seconds_for(ties.at(topology.ties[id.tie]));
      default:
        return link.latency;
    }
  };
  const auto duration = [&](const Action& action) {
    double seconds = pieces[action.work.chunk].seconds(action.op);
    for (int chunk = action.work.chunk + topology.stages;
         action.op == Op::reduce && chunk < topology.chunks(); chunk += topology.stages) {
      seconds += pieces[chunk].seconds(Op::reduce);
    }
    return seconds;
  };
  const Timeline timeline = simulate(
      topology, run.round, {.action = duration, .transfer = transfer, .leaves_at_exchange = true});

  // The last chunk meets each batch once the whole pipeline has had its say in the pace.
  std::vector<double> updated(run.batches);
  for (std::size_t i = 0; i < run.round.back().size(); ++i) {
    if (const Action& action = run.round.back()[i]; action.op == Op::update) {
      updated[action.work.batch] = timeline.spans.back()[i].end;
    }
  }
  return (updated.back() - updated[run.first_steady - 1]) / (run.batches - run.first_steady);
}

}  // namespace millrace
