#include "runtime/comm/agreement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/util/errors.h"

namespace millrace {
namespace {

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

/// One rank's side of an agreement.
struct Description {
  Json terms{};
  std::exception_ptr failure{};

  friend auto fields_of(Description& self) { return std::tie(self.terms, self.failure); }
};

void require_all_same(const World& world, const std::vector<Description>& all) {
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    if (const std::exception_ptr& failure = all[rank].failure) {
      const std::string place = fmt::format("in {}: ", world.name_of(rank));
      std::rethrow_exception(rank == 0 ? failure : serialization::with_prefix(place, failure));
    }
    require_same(all.front().terms, all[rank].terms, world.name_of(rank));
  }
}

}  // namespace

void require_agreement(ControlChannel& channel, c10::function_ref<Json()> describe) {
  Description own;
  try {
    own.terms = describe();
  } catch (...) {
    own.failure = std::current_exception();
  }
  std::exception_ptr refusal;
  try {
    require_all_same(channel.world(), channel.gather(own));
  } catch (...) {
    refusal = std::current_exception();
  }
  if (const std::exception_ptr failure = channel.share(refusal)) {
    std::rethrow_exception(failure);
  }
}

void each_field(Options& options, auto field) {
  field("stages", options.stages);
  field("schedule", options.schedule);
  field("devices", options.devices);
  field("balance", options.balance);
  field("microbatches", options.microbatches);
  field("chunks", options.chunks);
  field("threads", options.threads);
  field("seed", options.seed);
  field("clip_norm", options.clip_norm);
  field("recompute", options.recompute);
  field("autocast_bfloat16", options.autocast_bfloat16);
  field("on_nonfinite", options.on_nonfinite);
  field("keep_results", options.keep_results);
  field("max_in_flight", options.max_in_flight);
  field("online.delay_per_stage", options.online.delay_per_stage);
  field("online.damping", options.online.damping);
  field("online.reach", options.online.reach);
  field("online.ramp", options.online.ramp);
  field("link", options.link);
  field("layout", options.layout);
  field("auto_stages", options.auto_stages);
  field("memory_limit", options.memory_limit);
  field("trace", options.trace);
  field("cuda_graphs", options.cuda_graphs);
  field("own_kernels", options.own_kernels);
  field("compile", options.compile);
  field("trace_limit", options.trace_limit);
  field("replicas", options.replicas);
  field("auto_replicas", options.auto_replicas);
  field("keep_outputs", options.keep_outputs);
  field("max_unlabelled", options.max_unlabelled);
}

PlainOptions PlainOptions::of(const Options& options) {
  Json json = write_fields(options);
  json["loss"] = static_cast<bool>(options.loss);
  json["metric"] = static_cast<bool>(options.metric);
  json["parameter_options"] = static_cast<bool>(options.parameter_options);
  json["optimizer"] = name_of(options.optimizer);
  std::visit([&](const auto& rule) { add_settings(rule, json); }, options.optimizer);
  return {.fields = std::move(json)};
}

Options PlainOptions::applied_to(Options own) const {
  each_field(own, [&](const char* name, auto& field) { fields.at(name).get_to(field); });
  own.loss = fields.at("loss").get<bool>() ? own.loss : Loss();
  own.metric = fields.at("metric").get<bool>() ? own.metric : Metric();
  return own;
}

}  // namespace millrace
