#include "experiments/training/errands.h"

#include <millrace/balance.h>

#include <algorithm>

#include "experiments/training/pipeline_options.h"
#include "partition/measure/context.h"
#include "runtime/comm/agreement.h"
#include "runtime/stage/optimizer_settings.h"

namespace millrace::experiments {
namespace {

template <class AnySpec, class Visit>
void visit_spec(AnySpec& spec, Visit visit) {
  visit("name", spec.name);
  visit("channels", spec.shape.channels);
  visit("height", spec.shape.height);
  visit("width", spec.shape.width);
  visit("classes", spec.shape.classes);
  visit("depth", spec.shape.depth);
  visit("pool_every", spec.shape.pool_every);
  visit("dtype", spec.dtype);
  visit("loss", spec.loss.kind);
  visit("label_smoothing", spec.loss.label_smoothing);
  visit("has_ignored_labels", spec.loss.has_ignored_labels);
  visit("frozen", spec.frozen);
}

/// With a plan it is a pipeline, and otherwise planning.
void announce(const Network& model, const Options& options, const Plan* plan) {
  World* const world = world_of(options);
  if (world == nullptr) {
    return;
  }
  Json errand{{"options", options_json(options)}, {"lr", learning_rate(options.optimizer)}};
  visit_spec(model.spec, [&](const char* key, const auto& field) { errand["model"][key] = field; });
  if (plan != nullptr) {
    errand["plan"] = to_json(*plan);
  }
  world->broadcast({errand});
}

/// Its weights do not matter: each pipeline gets those of rank 0.
Network model_for(const Json& errand, const Config& config) {
  NetworkSpec spec;
  visit_spec(spec, [&](const char* key, auto& field) { errand.at("model").at(key).get_to(field); });
  if (!is_built_in(spec.name)) {
    spec.name = config.model;  // A file is code, which only this process's user may name.
  }
  return make_network(spec, config.seed);
}

void run_errand(const Json& errand, const Network& model, Config config) {
  config.lr = errand.at("lr");
  Options options = with_options_of(errand.at("options"), pipeline_options(config, 0));
  options.loss = errand.at("options").at("loss").get<bool>() ? model.loss() : Loss();
  options.metric = options.metric ? model.metric() : Metric();
  try {
    if (errand.contains("plan")) {
      Pipeline(*model.net, plan_from_json(errand.at("plan").get<std::string>()), options).follow();
    } else {
      balance(*model.net, {}, options);
    }
  } catch (const RankLost&) {
    throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): rank 0 has it too, and may go on.
  }
}

}  // namespace

Plan balance_on_all_ranks(const Network& model, const Batch& sample, const Options& options) {
  announce(model, options, nullptr);
  return balance(*model.net, sample, options);
}

void plan_on_all_ranks(const Network& model, const PlannerContext& context, const Options& options,
                       c10::function_ref<Plan()> decide) {
  announce(model, options, nullptr);
  plan_across_ranks(context, options, decide);
}

Pipeline pipeline_on_all_ranks(const Network& model, const Plan& plan, const Options& options) {
  announce(model, options, &plan);
  return {*model.net, plan, options};
}

void dismiss_other_ranks(const Config& config, const Ending& ending) {
  if (World* const world = world_of(rank_options(config))) {
    world->broadcast({{{"status", ending.status}, {"error", ending.error}}});
  }
}

Ending run_errands(const Config& config) {
  World& world = *world_of(rank_options(config));
  configure_libtorch(config);
  std::optional<Network> model;
  while (true) {
    const Json errand = world.receive(0).text;
    if (errand.contains("status")) {
      return {errand.at("status"), errand.at("error")};
    }
    if (!model) {
      model = model_for(errand, config);
    }
    run_errand(errand, *model, config);
  }
}

}  // namespace millrace::experiments
