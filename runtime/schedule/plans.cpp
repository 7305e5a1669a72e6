#include "runtime/schedule/plans.h"

#include <millrace/error.h>
#include <millrace/plan.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>

#include "runtime/schedule/schedule.h"
#include "runtime/util/json_fields.h"

namespace millrace {
namespace {

/// Version 2 adds "peer_copies".
constexpr JsonFormat kPlanFormat{"plan", 3};

void require_consistent(const Plan& plan) {
  if (plan.balance.empty() || plan.balance.size() % plan.chunks != 0) {
    kPlanFormat.refuse("balance", fmt::format("list {} chunk(s) for each stage", plan.chunks));
  }
  if (!plan.devices.empty() &&
      std::ssize(plan.devices) != std::int64_t{plan.stages()} * plan.replicas) {
    kPlanFormat.refuse(
        "devices", fmt::format("be empty, or name one for each of the {} stages{}", plan.stages(),
                               plan.replicas > 1 ? " of each replica" : ""));
  }
  if (!plan.seconds.empty() && plan.seconds.size() != plan.balance.size()) {
    kPlanFormat.refuse("seconds", "be empty, or as long as \"balance\"");
  }
  if (!plan.parameters.empty() && plan.parameters.size() != plan.layers.size()) {
    kPlanFormat.refuse("parameters", "be empty, or as long as \"layers\"");
  }
  const auto is_named = [&](const Schedule* each) {
    return each->exact && each->name == plan.schedule;
  };
  if (!plan.schedule.empty() && std::ranges::none_of(all_schedules(), is_named)) {
    kPlanFormat.refuse("schedule", "be empty, or name an exact schedule");
  }
}

}  // namespace

std::vector<int> complete_balance(std::vector<int> balance, int layers) {
  const auto refuse = [&](const std::string& why) {
    return InvalidArgument(fmt::format("the balance {} {}", fmt::join(balance, ","), why));
  };
  if (std::ranges::count(balance, -1) > 1) {
    throw refuse("has more than one -1; only one stage can take the rest");
  }
  std::int64_t given = 0;
  for (const int count : balance) {
    if (count < 1 && count != -1) {
      throw refuse(fmt::format("has a stage of {} layers; give each at least 1", count));
    }
    given += std::max(count, 0);
  }
  const auto rest = std::ranges::find(balance, -1);
  if (rest == balance.end() && given != layers) {
    throw refuse(fmt::format(
        "adds up to {}, but the model has {} layers; correct it, or write -1 for the rest", given,
        layers));
  }
  if (rest != balance.end()) {
    if (given >= layers) {
      throw refuse(
          fmt::format("leaves none of the model's {} layers for -1; lower another entry", layers));
    }
    *rest = layers - static_cast<int>(given);
  }
  return balance;
}

std::vector<int> chunk_of_layers(const std::vector<int>& balance) {
  std::vector<int> chunks;
  for (int chunk = 0; chunk < std::ssize(balance); ++chunk) {
    chunks.insert(chunks.end(), balance[chunk], chunk);
  }
  return chunks;
}

bool keeps_together(const std::vector<int>& balance, const std::vector<bool>& joined) {
  for (int chunk = 1, first = balance.front(); chunk < std::ssize(balance);
       first += balance[chunk++]) {
    if (joined[first]) {
      return false;
    }
  }
  return true;
}

std::vector<int> equal_balance(int layers, int chunks) {
  std::vector<int> balance(chunks, layers / chunks);
  std::fill_n(balance.begin(), layers % chunks, layers / chunks + 1);
  return balance;
}

void require_same_model(const Plan& plan, const std::vector<std::string>& layers,
                        const std::vector<std::int64_t>& parameters) {
  const auto refuse = [](const std::string& difference) {
    throw InvalidArgument(
        fmt::format("the plan is for another model: {}; make a new plan", difference));
  };
  for (const std::size_t planned : {plan.layers.size(), plan.parameters.size()}) {
    if (planned != 0 && planned != layers.size()) {
      refuse(fmt::format("it has {} \"layers\" and this model has {}", planned, layers.size()));
    }
  }
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (!plan.layers.empty() && plan.layers[i] != layers[i]) {
      refuse(fmt::format("it has the layer '{}' where this model has '{}'", plan.layers[i],
                         layers[i]));
    }
    if (!plan.parameters.empty() && plan.parameters[i] != parameters[i]) {
      refuse(fmt::format("its layer '{}' has {} \"parameters\" and this model's has {}", layers[i],
                         plan.parameters[i], parameters[i]));
    }
  }
}

void each_field(Plan& plan, auto field) {
  field("peer_copies", plan.peer_copies, rules::kFlag.optional());
  field("v_shaped", plan.v_shaped, rules::kFlag.optional());
  field("balance", plan.balance, rules::kCount);
  field("devices", plan.devices, rules::kText.optional());
  field("chunks", plan.chunks, rules::kCount.optional());
  field("replicas", plan.replicas, rules::kCount.optional());
  field("channels_last", plan.channels_last, rules::kFlag.optional());
  field("schedule", plan.schedule, rules::kText.optional());
  field("recompute", plan.recompute, rules::kFlag.optional());
  field("advised_microbatches", plan.advised_microbatches, rules::kIndex.optional());
  field("step_seconds", plan.step_seconds, rules::kSeconds.optional());
  field("seconds", plan.seconds, rules::kSeconds.optional());
  field("layers", plan.layers, rules::kText.optional());
  field("parameters", plan.parameters, rules::kSize.optional());
}

std::string to_json(const Plan& plan) {
  // The oldest version that holds the plan, so that hosts with an earlier release can read it.
  const int version = std::max(plan.v_shaped ? 3 : 1, plan.peer_copies ? 2 : 1);
  Json json = write_fields(plan, JsonFormat{kPlanFormat.name, version}.header());
  if (!plan.v_shaped) {
    json.erase("v_shaped");
  }
  if (!plan.peer_copies) {
    json.erase("peer_copies");
  }
  return dump_json(json);
}

Plan plan_from_json(std::string_view text) {
  Plan plan = read_fields<Plan>(kPlanFormat.parse(text), kPlanFormat);
  if (plan.v_shaped && plan.chunks != 2) {
    kPlanFormat.refuse("chunks", "be 2 in a V-shaped plan");
  }
  require_consistent(plan);
  return plan;
}

}  // namespace millrace
