#include "partition/solve/cost_model.h"

#include <algorithm>
#include <map>
#include <optional>

#include "runtime/schedule/plans.h"
#include "runtime/schedule/simulator.h"

namespace millrace {
namespace {

/// The bytes of the weights that each chunk borrows from another.
std::map<Tie, double> ties_across(const Profile& profile, const std::vector<int>& balance) {
  const std::vector<int> chunk_of = chunk_of_layers(balance);
  std::map<Tie, double> ties;
  for (const auto& [first, last, bytes] : profile.tied_weights) {
    if (chunk_of[first] != chunk_of[last]) {
      ties[{chunk_of[first], chunk_of[last]}] += static_cast<double>(bytes);
    }
  }
  return ties;
}

/// The longest that a stage or a link is busy for one batch. The simulator lets transfers overlap.
double busiest_stage_or_link(const Candidate& candidate, const std::vector<ChunkCost>& chunks) {
  std::vector<double> of_stage(candidate.topology.stages);
  std::vector<double> of_link(candidate.topology.stages);
  for (int chunk = 0; chunk < std::ssize(chunks); ++chunk) {
    const int stage = candidate.topology.stage_of(chunk);
    of_stage[stage] += chunks[chunk].seconds().total();
    of_link[stage] += candidate.microbatches_each() * chunks[chunk].activation_transfer();
  }
  return std::max(std::ranges::max(of_stage), std::ranges::max(of_link));
}

double busiest_device(const Candidate& candidate, const std::vector<ChunkCost>& chunks) {
  std::map<int, double> of_device;
  double most = 0;
  for (int chunk = 0; chunk < std::ssize(chunks); ++chunk) {
    const StageDevice& stage_device = candidate.device_of(chunk);
    most = std::max(most, of_device[stage_device.device] +=
                          chunks[chunk].seconds().total() / stage_device.lanes);
  }
  return most;
}

}  // namespace

double CostEstimate::efficiency() const {
  double busy = 0;
  for (const Stage& stage : stages) {
    busy += stage.seconds;
  }
  return step_seconds > 0 ? busy / static_cast<double>(stages.size()) / step_seconds : 1;
}

CostModel::CostModel(const Profile& profile, const Candidate& candidate)
    : profile_(profile), candidate_(candidate), run_(candidate, candidate.topology) {}

std::size_t CostModel::effort() const { return run_.round.size() * run_.round.back().size(); }

CostEstimate CostModel::estimate(const std::vector<int>& balance) const {
  CostEstimate result{.stages = std::vector<CostEstimate::Stage>(candidate_.topology.stages)};
  std::vector<ChunkCost> chunks;
  for (int chunk = 0, first = 0; chunk < std::ssize(balance); first += balance[chunk++]) {
    ChunkCost& next = chunks.emplace_back(empty_chunk(chunk, first));
    for (int layer = 0; layer < balance[chunk]; ++layer) {
      next.add_layer();
    }
    result.chunks.push_back(next.seconds());
    CostEstimate::Stage& stage = result.stages[candidate_.topology.stage_of(chunk)];
    stage.seconds += next.seconds().total();
    stage.bytes += next.bytes();
    result.fits = result.fits && stage.bytes <= candidate_.device_of(chunk).memory_limit;
  }
  result.unshared_step_seconds = std::max(busiest_stage_or_link(candidate_, chunks),
                                          profile_.trains ? simulate_step(balance, chunks) : 0);
  result.step_seconds = std::max(result.unshared_step_seconds, busiest_device(candidate_, chunks));
  for (int stage = 0; stage < candidate_.topology.stages; ++stage) {
    double& seconds = result.stages[stage].seconds;
    seconds = std::min(seconds * candidate_.crowding(stage), result.step_seconds);
  }
  return result;
}

double CostModel::simulate_step(const std::vector<int>& balance,
                                const std::vector<ChunkCost>& chunks) const {
  const std::map<Tie, double> ties = ties_across(profile_, balance);
  Topology topology = candidate_.topology;
  for (const auto& [tie, bytes] : ties) {
    topology.ties.push_back(tie);
  }
  std::optional<SampleRun> with_ties;
  const SampleRun& run = ties.empty() ? run_ : with_ties.emplace(candidate_, topology);

  const auto transfer = [&](const MessageId& id) {
    const LinkProfile& link = candidate_.device_of(std::min(id.from, id.to)).link;
    switch (id.kind) {
      case MessageKind::activation:
        return chunks[id.to].activation_transfer();
      case MessageKind::gradient:
        return chunks[id.from].gradient_transfer();
      case MessageKind::tied_gradients:
      case MessageKind::tied_weights:
        return link.seconds_for(ties.at(topology.ties[id.tie]));
      default:
        return link.latency;
    }
  };
  const auto duration = [&](const Action& action) {
    if (action.op != Op::reduce) {
      return chunks[action.work.chunk].seconds(action.op);
    }
    double seconds = 0;
    for (const int chunk : topology.chunks_of(action.work.chunk)) {
      seconds += chunks[chunk].seconds(Op::reduce);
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
