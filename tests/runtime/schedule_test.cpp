#include "runtime/schedule/schedule.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "runtime/schedule/checker.h"
#include "runtime/schedule/simulator.h"

namespace millrace {
namespace {

using testing::HasSubstr;
using testing::Optional;

constexpr Call kTrain{Call::Kind::train};
constexpr Call kInfer{Call::Kind::infer};
constexpr Call kDrain{Call::Kind::drain};

TEST(Checker, PassesAsynchronousSchedulesWhereverADrainOrAnEvaluationFalls) {
  for (const Schedule* schedule : {&kOnline, &kPipeDream, &kPartime}) {
    for (int stages = 1; stages <= 5; ++stages) {
      for (const int delay : {1, 2, 3}) {
        const Topology topology{.stages = stages, .delay_per_stage = delay};
        const int length = delay * stages + 2;
        for (int position = 0; position <= length; ++position) {
          for (const Call interruption : {kInfer, kDrain}) {
            std::vector<Call> calls(length, kTrain);
            calls.insert(calls.begin() + position, interruption);
            ASSERT_EQ(check(*schedule, topology, calls), std::nullopt)
                << schedule->name << ", " << stages << " stages, at " << position;
          }
        }
      }
    }
  }
}

TEST(Checker, PassesExactSchedulesOfAnyShape) {
  for (const Schedule* schedule : {&kGPipe, &kOneFOneB, &kInterleaved, &kZeroBubble}) {
    for (int stages = 1; stages <= 6; ++stages) {
      for (int chunks = 1; chunks <= (schedule == &kInterleaved ? 3 : 1); ++chunks) {
        for (int microbatches = 1; microbatches <= 13; ++microbatches) {
          const std::vector<Call> calls{{Call::Kind::train, microbatches},
                                        {Call::Kind::infer, microbatches}};
          ASSERT_EQ(check(*schedule, {stages, chunks}, calls), std::nullopt)
              << schedule->name << ": " << stages << " x " << chunks << ", " << microbatches;
          ASSERT_EQ(check(*schedule, {.stages = stages, .chunks_per_stage = chunks, .replicas = 3},
                          calls),
                    std::nullopt)
              << schedule->name << ": " << stages << " x " << chunks << ", " << microbatches;
        }
      }
    }
  }
}

TEST(Checker, PassesTheVShapedSchedules) {
  for (const Schedule* schedule : {&kZbv, &kVHalf}) {
    for (int stages = 1; stages <= 9; ++stages) {
      for (const int microbatches : {1, 2, 3, 5, 8, 13, 50}) {
        const std::vector<Call> calls{{Call::Kind::train, microbatches}, {Call::Kind::infer, 2}};
        ASSERT_EQ(
            check(*schedule, {.stages = stages, .chunks_per_stage = 2, .v_shaped = true}, calls),
            std::nullopt)
            << schedule->name << ": " << stages << ", " << microbatches;
      }
    }
  }
}

TEST(Simulator, ZbvHasNoBubbleAtTheMemoryOf1F1BAndVHalfHoldsAboutHalf) {
  constexpr int kStages = 8;
  constexpr int kMicrobatches = 32;
  const Topology topology{.stages = kStages, .chunks_per_stage = 2, .v_shaped = true};
  const auto one_slot = [](const Action& action) { return action.op == Op::update ? 0.0 : 1.0; };
  const Timeline timeline =
      simulate(topology, rounds_of(kZbv, topology, 1, kMicrobatches), {.action = one_slot});
  // Only the stages' staggered start is left.
  EXPECT_EQ(timeline.duration, (6 * kMicrobatches) + kStages - 1);
  // A chunk of a V has half of a stage's layers.
  const int of_1f1b = 2 * kOneFOneB.activations({kStages}, 0, kMicrobatches);
  for (int stage = 0; stage < kStages; ++stage) {
    EXPECT_LE(kZbv.activations(topology, stage, kMicrobatches), of_1f1b);
    EXPECT_LE(kVHalf.activations(topology, stage, kMicrobatches), 0.65 * of_1f1b);
  }
}

TEST(Checker, PassesEveryScheduleOnRandomTiesAndCalls) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (const Schedule* schedule : all_schedules()) {
    for (int trial = 0; trial < 40; ++trial) {
      Topology topology{.stages = 1 + below(6),
                        .chunks_per_stage =
                            schedule == &kInterleaved ? 1 + below(3) : (schedule->v_shaped ? 2 : 1),
                        .clips = schedule->accumulates && below(2) == 0,
                        .delay_per_stage = below(3),
                        .replicas = schedule->accumulates ? 1 + below(4) : 1,
                        .v_shaped = schedule->v_shaped};
      for (int borrower = 1; schedule->accumulates && borrower < topology.chunks(); ++borrower) {
        if (below(3) == 0) {
          topology.ties.push_back({below(borrower), borrower});
        }
      }
      std::vector<Call> calls(below(12));
      for (Call& call : calls) {
        call = {below(4) > 0 ? Call::Kind::train : static_cast<Call::Kind>(below(3)),
                schedule->accumulates ? 1 + below(9) : 1};
      }
      ASSERT_EQ(check(*schedule, topology, calls), std::nullopt) << schedule->name << " " << trial;
    }
  }
}

TEST(Checker, PassesLateLabelsInAnyOrder) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 100; ++trial) {
    Topology topology{.stages = 1 + trial % 5, .clips = trial % 2 == 0, .max_unlabelled = 3};
    if (topology.stages > 2) {
      topology.ties.push_back({0, topology.stages - 1});
    }
    History history;
    std::vector<Call> calls;
    while (calls.size() < 20) {
      Call call{random() % 4 == 0 ? Call::Kind::train : Call::Kind::unlabelled};
      if (const auto& waiting = history.unlabelled(); !waiting.empty() && random() % 3 == 0) {
        call = {.kind = Call::Kind::label, .labelled = waiting[random() % waiting.size()]};
      }
      history.add(topology, calls.emplace_back(call), 1);
    }
    ASSERT_EQ(check(kOnline, topology, calls), std::nullopt) << trial;
  }
}

/// The checker's verdict on 1F1B with two stages, after `damage`.
template <void (*damage)(Round&)>
std::optional<std::string> verdict() {
  Schedule broken = kOneFOneB;
  broken.train = [](const Topology& topology, const History& history) {
    Round round = kOneFOneB.train(topology, history);
    damage(round);
    return round;
  };
  return check(broken, {.stages = 2}, std::vector<Call>{{Call::Kind::train, 4}});
}

void send_before_receiving(Round& round) {
  for (Program& program : round) {
    const auto crossing = std::ranges::find_if(program, [](const Action& action) {
      return action.op == Op::exchange && !action.in.empty() && !action.out.empty();
    });
    ASSERT_NE(crossing, program.end());
    const Action send{.op = Op::exchange, .out = std::exchange(crossing->out, {})};
    program.insert(crossing, send);
  }
}
void send_too_early(Round& round) { std::swap(round[0][0], round[0][1]); }
void use_too_early(Round& round) { std::swap(round[1][0], round[1][1]); }
void forget_the_update(Round& round) { round[1].pop_back(); }
void update_too_early(Round& round) { std::swap(round[0].back(), round[0].end()[-2]); }

TEST(Checker, FindsReplicasThatWaitForEachOther) {
  Schedule broken = kOneFOneB;
  broken.train = [](const Topology& topology, const History& history) {
    Round round = kOneFOneB.train(topology, history);
    if (history.microbatches() == 1) {
      std::erase_if(round[1], [](const Action& action) { return action.op == Op::reduce; });
    }
    return round;
  };
  EXPECT_THAT(
      check(broken, {.stages = 2, .replicas = 2}, std::vector<Call>{{Call::Kind::train, 3}}),
      Optional(HasSubstr("deadlock")));
}

TEST(Checker, NamesWhatIsWrong) {
  EXPECT_THAT(verdict<send_before_receiving>(), Optional(HasSubstr("deadlock")));
  EXPECT_THAT(verdict<send_too_early>(), Optional(HasSubstr("has not been made")));
  EXPECT_THAT(verdict<use_too_early>(), Optional(HasSubstr("has not arrived")));
  EXPECT_THAT(verdict<forget_the_update>(), Optional(HasSubstr("is missing")));
  EXPECT_THAT(verdict<update_too_early>(), Optional(HasSubstr("does not follow")));
}

TEST(Checker, HoldsAScheduleToWhatItStates) {
  const std::vector<Call> calls(8, kTrain);
  const Topology topology{.stages = 3, .delay_per_stage = 2};
  Schedule claim = kOnline;
  claim.activations = kPipeDream.activations;
  EXPECT_THAT(check(claim, topology, calls), Optional(HasSubstr("more activations")));
  claim = kOnline;
  claim.delay = kPipeDream.delay;
  EXPECT_THAT(check(claim, topology, calls), Optional(HasSubstr("delayed more")));
  claim = kPartime;
  claim.drain = kGPipe.drain;
  EXPECT_THAT(check(claim, topology, calls), Optional(HasSubstr("left behind")));
}

// A stage's times for a micro-batch: forward, and the input and weight halves of backward.
constexpr double kForward = 3;
constexpr double kInputHalf = 4;
constexpr double kWeightHalf = 2;
constexpr double kBoth = kForward + kInputHalf + kWeightHalf;

Costs even_costs(const Topology& topology) {
  return {.action = [chunks = topology.chunks_per_stage](const Action& action) {
    const std::map<Op, double> cost{{Op::forward, kForward},
                                    {Op::backward, kInputHalf + kWeightHalf},
                                    {Op::backward_input, kInputHalf},
                                    {Op::backward_weights, kWeightHalf},
                                    {Op::update, 0}};
    return cost.at(action.op) / chunks;
  }};
}

double idle_time(const Schedule& schedule, const Topology& topology, int microbatches) {
  return simulate(topology, rounds_of(schedule, topology, 1, microbatches), even_costs(topology))
      .idle(0);
}

// The bubble formulas of Narayanan et al. (arXiv 2104.04473) and Qi et al. (arXiv 2401.10241).
TEST(Simulator, ReproducesThePublishedIdleTimes) {
  for (const int stages : {1, 2, 4, 8}) {
    for (const int microbatches : {stages, 2 * stages, 4 * stages}) {
      SCOPED_TRACE(testing::Message() << stages << " stages, " << microbatches << " micro-batches");
      const double others = stages - 1;
      EXPECT_DOUBLE_EQ(idle_time(kGPipe, {stages}, microbatches), others * kBoth);
      EXPECT_DOUBLE_EQ(idle_time(kOneFOneB, {stages}, microbatches), others * kBoth);
      EXPECT_DOUBLE_EQ(idle_time(kZeroBubble, {stages}, microbatches),
                       others * (kForward + kInputHalf - kWeightHalf));
      for (const int chunks : {2, 4}) {
        EXPECT_DOUBLE_EQ(idle_time(kInterleaved, {stages, chunks}, microbatches),
                         others * kBoth / chunks);
      }
    }
  }
}

/// The time that 20 more batches add to a long stream, per batch.
double step_time(const Schedule& schedule, const Topology& topology, int microbatches,
                 double transfer) {
  Costs costs = even_costs(topology);
  costs.transfer = [=](const MessageId&) { return transfer; };
  const auto duration = [&](int batches) {
    return simulate(topology, rounds_of(schedule, topology, batches, microbatches), costs).duration;
  };
  return (duration(60) - duration(40)) / 20;
}

TEST(Simulator, ShowsThatOnlyOnlinesSlackHidesTransfers) {
  EXPECT_DOUBLE_EQ(step_time(kPipeDream, {4}, 1, 0), kBoth);
  EXPECT_GT(step_time(kPipeDream, {4}, 1, kBoth / 2), 1.4 * kBoth);
  EXPECT_DOUBLE_EQ(step_time(kOnline, {.stages = 4, .delay_per_stage = 2}, 1, kBoth / 2), kBoth);
  // By default a long pipeline has that from two micro-batches a stage on.
  EXPECT_DOUBLE_EQ(step_time(kOnline, {5}, 9, 0), 9 * kBoth);
  EXPECT_GT(step_time(kOnline, {5}, 9, kBoth / 2), 1.4 * 9 * kBoth);
  EXPECT_DOUBLE_EQ(step_time(kOnline, {5}, 10, kBoth / 2), 10 * kBoth);
}

TEST(Simulator, RefusesADeadlock) {
  const Topology topology{.stages = 2};
  const Round round{{backward_action(topology, {0})}, {}};
  EXPECT_THROW(simulate(topology, round, even_costs(topology)), std::logic_error);
}

}  // namespace
}  // namespace millrace
