#include <millrace/plan.h>

#include <fmt/format.h>

#include <algorithm>

#include "runtime/schedule/schedule.h"
#include "runtime/util/json_fields.h"

namespace millrace {
namespace {

/// Version 2 adds "peer_copies".
constexpr JsonFormat kPlanFormat{"plan", 2};

void require_agreement(const Plan& plan, const JsonFields& fields) {
  if (plan.balance.empty() || plan.balance.size() % plan.chunks != 0) {
    fields.refuse("balance", fmt::format("list {} chunk(s) for each stage", plan.chunks));
  }
  if (!plan.devices.empty() &&
      std::ssize(plan.devices) != std::int64_t{plan.stages()} * plan.replicas) {
    fields.refuse("devices",
                  fmt::format("be empty, or name one for each of the {} stages{}", plan.stages(),
                              plan.replicas > 1 ? " of each replica" : ""));
  }
  if (!plan.seconds.empty() && plan.seconds.size() != plan.balance.size()) {
    fields.refuse("seconds", "be empty, or as long as \"balance\"");
  }
  if (!plan.parameters.empty() && plan.parameters.size() != plan.layers.size()) {
    fields.refuse("parameters", "be empty, or as long as \"layers\"");
  }
  const auto is_named = [&](const Schedule* each) {
    return each->exact && each->name == plan.schedule;
  };
  if (!plan.schedule.empty() && std::ranges::none_of(all_schedules(), is_named)) {
    fields.refuse("schedule", "be empty, or name an exact schedule");
  }
}

}  // namespace

std::string to_json(const Plan& plan) {
  // The oldest version that holds the plan, so that hosts with an earlier release can read it.
  Json json = JsonFormat{kPlanFormat.name, plan.peer_copies ? 2 : 1}.header();
  if (plan.peer_copies) {
    json["peer_copies"] = true;
  }
  json["balance"] = plan.balance;
  json["devices"] = plan.devices;
  json["chunks"] = plan.chunks;
  json["replicas"] = plan.replicas;
  json["channels_last"] = plan.channels_last;
  json["schedule"] = plan.schedule;
  json["recompute"] = plan.recompute;
  json["advised_microbatches"] = plan.advised_microbatches;
  json["step_seconds"] = plan.step_seconds;
  json["seconds"] = plan.seconds;
  json["layers"] = plan.layers;
  json["parameters"] = plan.parameters;
  return dump_json(json);
}

Plan plan_from_json(std::string_view text) {
  const Json json = kPlanFormat.parse(text);
  JsonFields fields(json, kPlanFormat);
  Plan plan;
  fields.read("balance", rules::kCount, plan.balance);
  fields.read_if_given("devices", rules::kText, plan.devices);
  fields.read_if_given("chunks", rules::kCount, plan.chunks);
  fields.read_if_given("replicas", rules::kCount, plan.replicas);
  fields.read_if_given("channels_last", rules::kFlag, plan.channels_last);
  fields.read_if_given("peer_copies", rules::kFlag, plan.peer_copies);
  fields.read_if_given("schedule", rules::kText, plan.schedule);
  fields.read_if_given("recompute", rules::kFlag, plan.recompute);
  fields.read_if_given("advised_microbatches", rules::kIndex, plan.advised_microbatches);
  fields.read_if_given("step_seconds", rules::kSeconds, plan.step_seconds);
  fields.read_if_given("seconds", rules::kSeconds, plan.seconds);
  fields.read_if_given("layers", rules::kText, plan.layers);
  fields.read_if_given("parameters", rules::kSize, plan.parameters);
  fields.refuse_unread_fields();
  require_agreement(plan, fields);
  return plan;
}

}  // namespace millrace
