// From made-up profiles to plans.

#include "partition/solve/search.h"

#include <millrace/error.h>

#include <gmock/gmock.h>

#include <random>

#include "partition/solve/advice.h"
#include "partition/solve/calibration.h"
#include "tests/partition/brute_force.h"

namespace millrace::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// For a batch of 8, each layer takes 1 s forward and 2 s backward, and saves 800 bytes.
Profile uniform(int layers) {
  const LayerCost cost{.forward = 1,
                       .backward = 2,
                       .backward_input = 1,
                       .backward_weights = 1,
                       .activation_bytes = 800};
  return {.batch_size = 8,
          .rows = 8,
          .layers = std::vector<LayerSizes>(layers, {.gradient_bytes = 1}),
          .devices = {{.layers = std::vector(layers, cost)}}};
}

Candidate on(int stages, const Schedule& schedule, int microbatches = 1, double memory = 1e18) {
  Candidate candidate{.schedule = &schedule,
                      .topology = {.stages = stages, .delay_per_stage = 2},
                      .batch_size = 8,
                      .microbatches = microbatches};
  for (int stage = 0; stage < stages; ++stage) {
    candidate.devices.push_back({.device = stage, .memory_limit = memory});
  }
  return candidate;
}

CostEstimate estimate_of(const Profile& profile, const Candidate& candidate,
                         const std::vector<int>& balance) {
  return CostModel(profile, candidate).estimate(balance);
}

std::vector<int> chosen(const Profile& profile, const Candidate& candidate) {
  return best_cuts(profile, candidate).at(0).balance;
}

TEST(CostEstimate, GivesEachSchedulesTextbookStep) {
  const auto step = [](const Candidate& candidate) {
    return estimate_of(uniform(4), candidate, {1, 1, 1, 1}).step_seconds;
  };
  for (const Schedule* schedule : {&kOnline, &kPipeDream, &kPartime}) {
    EXPECT_DOUBLE_EQ(step(on(4, *schedule)), 3) << schedule->name;
  }
  // (micro-batches + stages - 1) times one micro-batch's passes.
  EXPECT_DOUBLE_EQ(step(on(4, kGPipe, 8)), 11 * 3.0 / 8);
  EXPECT_DOUBLE_EQ(step(on(4, kOneFOneB, 8)), 11 * 3.0 / 8);
  EXPECT_DOUBLE_EQ(step(on(4, kZeroBubble, 8)), 3 + 3 * 1.0 / 8);

  Candidate on_two_cores = on(4, kOnline);
  for (StageDevice& stage_device : on_two_cores.devices) {
    stage_device = {.lanes = 2};
  }
  EXPECT_DOUBLE_EQ(step(on_two_cores), 6);
}

TEST(CostEstimate, LetsOnlyTheLongerDelayHideATransfer) {
  const auto step = [](const Schedule& schedule) {
    Candidate candidate = on(2, schedule);
    candidate.devices[0].link.latency = 1;
    return estimate_of(uniform(2), candidate, {1, 1}).step_seconds;
  };
  EXPECT_DOUBLE_EQ(step(kOnline), 3);
  EXPECT_DOUBLE_EQ(step(kPipeDream), (3 + 1 + 3 + 1) / 2.0);
}

TEST(CostEstimate, CountsTheActivationsAndVersionsThatAScheduleHolds) {
  Profile profile = uniform(4);
  profile.layers[0] = {.parameter_bytes = 10, .gradient_bytes = 10, .optimizer_bytes = 20};
  const auto first_stage = [&](const Candidate& s) {
    return estimate_of(profile, s, {1, 1, 1, 1}).stages[0].bytes;
  };
  constexpr double kState = 10 + 10 + 20;
  EXPECT_EQ(first_stage(on(4, kPartime)), kState + 800);
  EXPECT_EQ(first_stage(on(4, kPipeDream)), kState + 4 * (800 + 10));
  EXPECT_EQ(first_stage(on(4, kOnline)), kState + 7 * (800 + 10));
  // These also hold the sum of the gradients.
  Candidate split = on(4, kOnline, 8);
  EXPECT_EQ(first_stage(split), kState + 10 + 2 * 10 + 7 * 100);
  split.takes_trial_steps = true;
  EXPECT_EQ(first_stage(split), kState + 10 + 3 * 10 + 7 * 100);
  EXPECT_EQ(first_stage(on(4, kGPipe, 8)), kState + 10 + 8 * 100);
  EXPECT_EQ(first_stage(on(4, kOneFOneB, 8)), kState + 10 + 4 * 100);
  Candidate recomputing = on(4, kGPipe, 8);
  recomputing.recompute = true;
  EXPECT_EQ(first_stage(recomputing), kState + 10 + 100);
}

TEST(Search, EqualsBruteForceWithTransfersMemoryAndUnequalDevices) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  int refused = 0;
  for (int dry_run = 0; dry_run < 300; ++dry_run) {
    Profile profile = uniform(4 + below(5));
    profile.devices.push_back(profile.devices[0]);
    for (int layer = 0; layer < profile.layer_count(); ++layer) {
      profile.layers[layer] = {"", 0, below(900), below(900), 0, below(900), below(900)};
      for (DeviceProfile& device : profile.devices) {
        device.layers[layer] = {.forward = 1.0 * below(9),
                                .backward = 1.0 * below(9),
                                .activation_bytes = below(900),
                                .workspace_bytes = below(900)};
      }
    }
    Candidate candidate =
        dry_run % 2 == 0 ? on(2 + below(3), kOnline) : on(2 + below(3), kOneFOneB, 4);
    for (StageDevice& stage_device : candidate.devices) {
      stage_device = {
          below(2), stage_device.device, 1, 3000.0 + below(20000), {.bandwidth = 10.0 + below(90)}};
    }

    const CostModel cost_model(profile, candidate);
    double least = kImpossible;
    for (const auto& balance :
         all_cuts(std::vector<bool>(profile.layers.size()), candidate.topology.stages)) {
      const CostEstimate estimate = cost_model.estimate(balance);
      double worst = 0;
      for (int stage = 0, first = 0; stage < std::ssize(balance); first += balance[stage++]) {
        const double link = first == 0 ? 0
                                       : profile.layers[first - 1].cut_bytes /
                                             candidate.devices[stage - 1].link.bandwidth;
        worst = std::max({worst, link, estimate.chunks[stage].total()});
      }
      least = estimate.fits ? std::min(least, worst) : least;
    }
    const std::optional<Cut> cut = best_cut(time_problem(profile, candidate, cost_model));
    const std::vector<CandidateCut> cuts = best_cuts(profile, candidate);
    ASSERT_EQ(cut.has_value(), least != kImpossible) << dry_run;
    ASSERT_EQ(cuts.empty(), !cut) << dry_run;
    refused += cut ? 0 : 1;
    if (cut) {
      ASSERT_DOUBLE_EQ(cut->bottleneck, least) << dry_run;
      ASSERT_LE(cuts[0].estimate.step_seconds, cost_model.estimate(cut->balance).step_seconds);
      ASSERT_TRUE(cuts[0].estimate.fits);
    }
  }
  EXPECT_THAT(refused, testing::AllOf(testing::Gt(10), testing::Lt(200)));
}

TEST(Search, GivesAFasterDeviceMoreLayers) {
  Profile profile = uniform(8);
  profile.devices.push_back({.layers = std::vector<LayerCost>(8, {.forward = 1})});
  Candidate candidate = on(2, kOnline);
  candidate.devices[1].kind = 1;
  EXPECT_THAT(chosen(profile, candidate), ElementsAre(2, 6));
}

TEST(Search, CutsEvenlyOnOneSharedDevice) {
  Profile profile = uniform(40);
  for (int layer = 0; layer < 40; ++layer) {
    profile.devices[0].layers[layer].forward += 1e-3 / (layer + 3);
  }
  Candidate candidate = on(4, kOnline);
  for (StageDevice& stage_device : candidate.devices) {
    stage_device.device = 0;
  }
  EXPECT_THAT(chosen(profile, candidate), testing::Each(10));
}

TEST(Search, GivesUpEvennessForASmallerTransfer) {
  Profile profile = uniform(40);
  for (LayerSizes& layer : profile.layers) {
    layer.cut_bytes = layer.cut_gradient_bytes = 40;
  }
  profile.layers[9].cut_bytes = profile.layers[9].cut_gradient_bytes = 0;
  EXPECT_THAT(chosen(profile, on(2, kOnline)), ElementsAre(20, 20));
  EXPECT_THAT(chosen(profile, on(2, kOneFOneB, 2)), ElementsAre(10, 30));
}

TEST(Search, MovesTheCutToFitInMemory) {
  // The first stage holds three batches.
  EXPECT_THAT(chosen(uniform(8), on(2, kOnline, 1, 3 * 2 * 800 + 100)), ElementsAre(2, 6));
}

TEST(Search, SaysByHowMuchNothingFitsAndWhatWouldHelp) {
  const std::vector candidates{on(2, kGPipe, 4, 2000)};
  ASSERT_TRUE(best_cuts(uniform(8), candidates).empty());
  EXPECT_THAT([&] { refuse_candidates(uniform(8), candidates); },
              testing::ThrowsMessage<DoesNotFit>(testing::AllOf(
                  HasSubstr("needs 3.13 KiB, which is 1.18 KiB over its limit of 1.95 KiB"),
                  HasSubstr("recomputation; the schedule '1f1b' with 4 micro-batches; 4 stages"),
                  HasSubstr("a batch of 4"))));
}

TEST(Search, PicksAnotherScheduleOrRecomputationOnlyIfThatPays) {
  const auto pick = [](const Profile& profile, double memory) {
    std::vector candidates{on(2, kOneFOneB, 4, memory), on(2, kGPipe, 4, memory),
                           on(2, kZeroBubble, 4, memory), on(2, kOneFOneB, 4, memory)};
    candidates.back().recompute = true;
    return best_cuts(profile, candidates).at(0).candidate;
  };
  Profile profile = uniform(8);
  EXPECT_EQ(pick(profile, 1e9), 2);
  EXPECT_EQ(pick(profile, 900), 3);
  for (LayerCost& cost : profile.devices[0].layers) {
    cost.backward_input = cost.backward_weights = 2;
  }
  EXPECT_EQ(pick(profile, 1e9), 0);
}

TEST(Search, TakesNoMoreStagesThanHelp) {
  Profile profile = uniform(4);
  profile.devices[0].layers[0].forward = 7;
  const std::vector candidates{on(1, kOnline), on(2, kOnline), on(3, kOnline), on(4, kOnline)};
  EXPECT_THAT(best_cuts(profile, candidates).at(0).balance, ElementsAre(1, 3));
}

Candidate replicated(Candidate candidate, int replicas, double bandwidth) {
  candidate.topology.replicas = replicas;
  for (StageDevice& stage_device : candidate.devices) {
    stage_device.replica_link.bandwidth = bandwidth;
  }
  return candidate;
}

TEST(CostEstimate, SharesOutTheMicrobatchesAndAddsAnAllReduce) {
  const auto step = [](int replicas) {
    return estimate_of(uniform(4), replicated(on(1, kOneFOneB, 8), replicas, 2), {4}).step_seconds;
  };
  // A micro-batch takes 1.5 s, and a ring sends the 4 bytes 2 (R - 1) / R times.
  EXPECT_DOUBLE_EQ(step(4), 2 * 1.5 + 3);
  EXPECT_DOUBLE_EQ(step(3), 3 * 1.5 + 8.0 / 3);
}

TEST(Search, TakesReplicasUnlessTheirLinkOrTheMemoryFavoursStages) {
  Profile profile = uniform(4);
  std::ranges::for_each(profile.layers, [](LayerSizes& layer) { layer.parameter_bytes = 1000; });
  const auto stages = [&](double bandwidth, double memory) {
    const std::vector candidates{replicated(on(1, kOneFOneB, 4, memory), 2, bandwidth),
                                 on(2, kOneFOneB, 4, memory)};
    return best_cuts(profile, candidates).at(0).balance.size();
  };
  EXPECT_EQ(stages(100, 1e9), 1);
  EXPECT_EQ(stages(1, 1e9), 2);
  EXPECT_EQ(stages(100, 4000), 2);
}

TEST(Search, AdvisesOnMicrobatchesByTheirFixedCost) {
  Profile profile = uniform(4);
  EXPECT_EQ(advise_microbatches(profile, on(4, kOneFOneB, 2), {1, 1, 1, 1}), 4);
  EXPECT_EQ(advise_microbatches(profile, on(4, kOneFOneB, 4), {1, 1, 1, 1}), 0);
  profile.devices[0].fixed_share = 1;
  EXPECT_EQ(advise_microbatches(profile, on(4, kOneFOneB, 4), {1, 1, 1, 1}), 1);
}

TEST(Search, CorrectsTheCutByWhatWholeStagesTook) {
  const std::vector candidates{on(2, kOnline)};
  const CandidateCut even = best_cuts(uniform(12), candidates).at(0);
  const Timing usual{.chunks = {{18, 36, 0}, {6, 12, 0}}};
  const Timing disturbed{.chunks = {{18, 36, 0}, {600, 1200, 0}}};
  std::vector<TimedCut> runs(8, {even, usual});
  runs[1].timing = disturbed;
  EXPECT_THAT(chosen(calibrate(uniform(12), candidates, runs), candidates[0]), ElementsAre(4, 8));

  // One run on a core that happens to be a third slower moves no cut.
  const std::vector<TimedCut> once{{even, {.chunks = {{9, 18, 0}, {6, 12, 0}}}}};
  EXPECT_THAT(chosen(calibrate(uniform(12), candidates, once), candidates[0]), ElementsAre(6, 6));
}

TEST(Search, KnowsTheSimpleCuts) {
  Profile profile = uniform(5);
  profile.layers[4].parameters = 100;
  profile.layers[0].parameters = profile.layers[3].parameters = 1;
  profile.devices[0].layers[0].forward = 9;
  const std::vector<NamedCut> cuts = simple_cuts(profile, on(2, kOnline));
  EXPECT_THAT(cuts.at(0).balance, ElementsAre(3, 2));
  EXPECT_THAT(cuts.at(1).balance, ElementsAre(4, 1));
  EXPECT_THAT(cuts.at(2).balance, ElementsAre(1, 4));
  profile.tied_weights = {{2, 4, 1}};
  EXPECT_THAT(simple_cuts(profile, on(2, kOnline)).at(0).balance, ElementsAre(3, 2));
  EXPECT_THAT(simple_cuts(profile, on(2, kPipeDream)).at(0).balance, ElementsAre(2, 3));
}

// Every later release has to open this text.
constexpr const char* kProfileOfFormat1 = R"({"format": "millrace-profile", "format_version": 1,
  "model": "m", "batch_size": 8, "rows": 2, "trains": true, "channels_last": false, "input_bytes": 64,
  "links": [{"from": "cpu", "to": "cuda:0", "latency": 1e-5, "bandwidth": 1e9, "copies": true}],
  "shared_buffers": [], "tied_weights": [{"first": 0, "last": 0, "bytes": 4}],
  "layers": [{"name": "a", "parameters": 1, "parameter_bytes": 2, "gradient_bytes": 3,
    "optimizer_bytes": 4, "cut_bytes": 5, "cut_gradient_bytes": 6}],
  "devices": [{"name": "card", "device": "cuda:0", "threads": 1, "memory_bytes": 99, "overhead": 0.5,
    "fixed_share": 0.25, "layers": [{"forward": 1, "backward": 2, "backward_input": 3,
    "backward_weights": 4, "update": 5, "copy": 6, "activation_bytes": 7, "unsaved_cut_bytes": 8,
    "workspace_bytes": 9, "dropped_bytes": 10}]}]})";

TEST(ProfileFile, OpensFormat1AndSurvivesARoundTrip) {
  const Profile profile{"m",
                        8,
                        2,
                        true,
                        false,
                        64,
                        {{"a", 1, 2, 3, 4, 5, 6}},
                        {},
                        {{0, 0, 4}},
                        {{"card", "cuda:0", 1, 99, 0.5, 0.25, {{1, 2, 3, 4, 5, 6, 7, 8, 9, 10}}}},
                        {{"cpu", "cuda:0", 1e-5, 1e9, true}}};
  EXPECT_EQ(profile_from_json(kProfileOfFormat1), profile);
  EXPECT_EQ(profile_from_json(to_json(profile)), profile);
}

TEST(ProfileFile, OpensFormat2) {
  const Profile profile = profile_from_json(R"({"format": "millrace-profile", "format_version": 2,
    "model": "", "batch_size": 1, "rows": 1, "trains": true, "channels_last": false, "input_bytes": 4,
    "links": [{"from": "cpu", "to": "cpu", "latency": 0, "bandwidth": 1, "copies": false}],
    "shared_buffers": [], "tied_weights": [],
    "layers": [{"name": "a", "parameters": 1, "parameter_bytes": 4, "gradient_bytes": 4,
      "optimizer_bytes": 8, "cut_bytes": 4, "cut_gradient_bytes": 4}],
    "devices": [{"name": "cpu", "device": "cpu", "threads": 1, "memory_bytes": 99, "overhead": 0,
      "fixed_share": 0, "layers": [{"forward": 1, "backward": 2, "backward_input": 1,
      "backward_weights": 1, "update": 1, "copy": 1, "activation_bytes": 4, "unsaved_cut_bytes": 4,
      "workspace_bytes": 4, "dropped_bytes": 0, "compiled": true, "deferred_bytes": 8}]}]})");
  EXPECT_TRUE(profile.devices.at(0).layers.at(0).compiled);
  EXPECT_EQ(profile.devices.at(0).layers.at(0).deferred_bytes, 8);
  EXPECT_EQ(profile_from_json(to_json(profile)), profile);
}

TEST(ProfileFile, NamesTheDamagedField) {
  const std::vector<std::array<std::string, 3>> damages{
      {"millrace-profile", "millrace-plan", "\"format\""},
      {"\"rows\": 2", "\"rows\": 9", "\"rows\""},
      {"\"rows\": 2,", "", "\"rows\" must be given"},
      {"1e9", "0", "\"links[0].bandwidth\""},
      {"\"last\": 0", "\"last\": 1", "\"tied_weights[0].last\""},
      {"\"cut_bytes\": 5", "\"cut_bytes\": 1e30", "\"layers[0].cut_bytes\""},
      {"\"forward\": 1", "\"forward\": -1", "\"devices[0].layers[0].forward\""},
      {"\"update\": 5", "\"update\": null", "\"devices[0].layers[0].update\""},
      {"\"copy\": 6", R"("copy": 6, "cpy": 6)", "unknown field \"devices[0].layers[0].cpy\""},
      {"\"shared_buffers\": []", "\"shared_buffers\": [3]", "\"shared_buffers\""},
      {"[]", std::string(100000, '['), "nested"},
      {"}]}]}", "", "not valid"}};
  for (const auto& [good, bad, named] : damages) {
    std::string text = kProfileOfFormat1;
    text.replace(text.find(good), good.size(), bad);
    EXPECT_THAT([&] { profile_from_json(text); },
                testing::ThrowsMessage<InvalidArgument>(HasSubstr(named)));
  }
}

}  // namespace
}  // namespace millrace::test
