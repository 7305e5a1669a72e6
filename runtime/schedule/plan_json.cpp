#include <millrace/plan.h>

#include <fmt/format.h>

#include <algorithm>

#include "runtime/schedule/schedule.h"
#include "runtime/util/json_fields.h"

namespace millrace {
namespace {

/// Version 2 adds "peer_copies".
constexpr JsonFormat kPlanFormat{"plan", 2};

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

void each_field(Plan& plan, auto field) {
  field("peer_copies", plan.peer_copies, rules::kFlag.optional());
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
  Json json = write_fields(plan, JsonFormat{kPlanFormat.name, plan.peer_copies ? 2 : 1}.header());
  if (!plan.peer_copies) {
    json.erase("peer_copies");
  }
  return dump_json(json);
}

Plan plan_from_json(std::string_view text) {
  Plan plan = read_fields<Plan>(kPlanFormat.parse(text), kPlanFormat);
  require_consistent(plan);
  return plan;
}

}  // namespace millrace
