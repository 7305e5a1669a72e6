#include "runtime/comm/agreement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/stage/optimizer_settings.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

template <class AnyOptions, class Visit>
void visit_plain_options(AnyOptions& options, Visit visit) {
  visit("stages", options.stages);
  visit("schedule", options.schedule);
  visit("devices", options.devices);
  visit("balance", options.balance);
  visit("microbatches", options.microbatches);
  visit("chunks", options.chunks);
  visit("threads", options.threads);
  visit("seed", options.seed);
  visit("clip_norm", options.clip_norm);
  visit("recompute", options.recompute);
  visit("autocast_bfloat16", options.autocast_bfloat16);
  visit("on_nonfinite", options.on_nonfinite);
  visit("keep_results", options.keep_results);
  visit("max_in_flight", options.max_in_flight);
  visit("online.delay_per_stage", options.online.delay_per_stage);
  visit("online.damping", options.online.damping);
  visit("online.reach", options.online.reach);
  visit("online.ramp", options.online.ramp);
  visit("link", options.link);
  visit("layout", options.layout);
  visit("auto_stages", options.auto_stages);
  visit("memory_limit", options.memory_limit);
  visit("trace", options.trace);
  visit("cuda_graphs", options.cuda_graphs);
  visit("own_kernels", options.own_kernels);
  visit("trace_limit", options.trace_limit);
  visit("replicas", options.replicas);
  visit("auto_replicas", options.auto_replicas);
  visit("keep_outputs", options.keep_outputs);
  visit("max_unlabelled", options.max_unlabelled);
}

template <class Rule>
void add_settings(const Rule& rule, Json& json) {
  json["optimizer.lr"] = rule.lr;
  json["optimizer.weight_decay"] = rule.weight_decay;
  if constexpr (requires { rule.beta1; }) {
    json["optimizer.betas"] = {rule.beta1, rule.beta2};
  }
  if constexpr (requires { rule.eps; }) {
    json["optimizer.eps"] = rule.eps;
  }
  if constexpr (requires { rule.rho; }) {
    json["optimizer.rho"] = rule.rho;
  }
  if constexpr (requires { rule.momentum; }) {
    json["optimizer.momentum"] = rule.momentum;
    json["optimizer.nesterov"] = rule.nesterov;
  }
}

std::string in_words(const Json& value) {
  if (value.is_null()) {
    return "not given";
  }
  return value.is_string() ? value.get<std::string>()
                           : value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void require_same(const Json& ours, const Json& theirs, const std::string& their_name) {
  constexpr std::size_t kMostNamed = 5;
  // Unordered, since a model may have thousands of tensors.
  std::map<std::string, std::pair<Json, Json>> values;
  for (const auto& [key, value] : ours.items()) {
    values[key].first = value;
  }
  for (const auto& [key, value] : theirs.items()) {
    values[key].second = value;
  }
  std::vector<std::string> differences;
  for (const Json* keys : {&ours, &theirs}) {
    for (const auto& [key, unused] : keys->items()) {
      const auto both = values.extract(key);
      if (both && both.mapped().first != both.mapped().second && differences.size() < kMostNamed) {
        differences.push_back(fmt::format("{} is {} there, but {} on rank 0", key,
                                          in_words(both.mapped().second),
                                          in_words(both.mapped().first)));
      }
    }
  }
  if (!differences.empty()) {
    throw InvalidArgument(fmt::format("{} differs: {}. All ranks need the same", their_name,
                                      fmt::join(differences, "; ")));
  }
}

}  // namespace

void require_agreement(World& world, c10::function_ref<Json()> describe) {
  Json own;
  try {
    own["terms"] = describe();
  } catch (...) {
    own["failure"] = failure_json(std::current_exception());
  }

  Json verdict;
  if (world.leads()) {
    std::vector<Json> all{own};
    try {
      for (int rank = 1; rank < world.size(); ++rank) {
        all.push_back(world.receive(rank).text);
      }
      for (int rank = 0; rank < world.size(); ++rank) {
        if (all[rank].contains("failure")) {
          Json& failure = all[rank]["failure"];
          if (rank > 0) {
            failure["message"] = fmt::format("in {}: {}", world.name_of(rank),
                                             failure["message"].get<std::string>());
          }
          std::rethrow_exception(failure_from(failure));
        }
        if (!all[rank].contains("terms")) {
          throw Error(world.name_of(rank) + " is in another call than rank 0");
        }
        require_same(own["terms"], all[rank]["terms"], world.name_of(rank));
      }
    } catch (...) {
      verdict = failure_json(std::current_exception());
    }
    world.broadcast({verdict});
  } else {
    world.send(0, {own});
    verdict = world.receive(0).text;
  }
  if (!verdict.is_null()) {
    std::rethrow_exception(failure_from(verdict));
  }
}

Json options_json(const Options& options) {
  Json json;
  visit_plain_options(options, [&](const char* name, const auto& field) { json[name] = field; });
  json["loss"] = static_cast<bool>(options.loss);
  json["metric"] = static_cast<bool>(options.metric);
  json["parameter_options"] = static_cast<bool>(options.parameter_options);
  json["optimizer"] = name_of(options.optimizer);
  std::visit([&](const auto& rule) { add_settings(rule, json); }, options.optimizer);
  return json;
}

Options with_options_of(const Json& json, Options own) {
  visit_plain_options(own, [&](const char* name, auto& field) { json.at(name).get_to(field); });
  if (!json.at("metric").get<bool>()) {
    own.metric = {};
  }
  return own;
}

}  // namespace millrace
