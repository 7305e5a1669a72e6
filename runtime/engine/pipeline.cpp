#include <millrace/pipeline.h>

#include "runtime/engine/control_client.h"
#include "runtime/engine/control_server.h"
#include "runtime/engine/engine.h"

namespace millrace {
namespace {

/// Rank 0 does the work, and the other ranks do as it tells them meanwhile. All get what it gives
/// or throws.
Json together(Engine* engine, ControlServer* server, std::string_view call,
              c10::function_ref<Json()> work) {
  if (server != nullptr) {
    return server->follow_until(call);
  }
  ControlClient* const client = engine->client();
  if (client == nullptr) {
    return work();
  }
  try {
    Json outcome = work();
    client->conclude(call, outcome);
    return outcome;
  } catch (...) {
    client->conclude(call, {}, std::current_exception());
    throw;
  }
}

}  // namespace

Pipeline::Pipeline(const torch::nn::Sequential& net, const Plan& plan, const Options& options) {
  if (const World* world = world_of(options); world != nullptr && !world->leads()) {
    server_ = std::make_unique<ControlServer>(flatten(net), plan, options, system_backend());
  } else {
    engine_ = std::make_unique<Engine>(flatten(net), plan, options, system_backend());
  }
}

Pipeline::~Pipeline() = default;
Pipeline::Pipeline(Pipeline&& other) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&& other) noexcept = default;

std::int64_t Pipeline::push(const Value& input, const Value& target) {
  return together(engine_.get(), server_.get(), "push",
                  [&] { return Json(engine_->push(input, target)); });
}

std::optional<std::int64_t> Pipeline::try_push(const Value& input, const Value& target) {
  const Json index = together(engine_.get(), server_.get(), "try_push", [&] {
    const std::optional<std::int64_t> accepted = engine_->try_push(input, target);
    return accepted ? Json(*accepted) : Json();
  });
  return index.is_null() ? std::nullopt : std::optional(index.get<std::int64_t>());
}

bool Pipeline::label(std::int64_t index, const Value& target) {
  return together(engine_.get(), server_.get(), "label",
                  [&] { return Json(engine_->label(index, target)); });
}

std::optional<Result> Pipeline::pop(std::chrono::nanoseconds timeout) {
  if (server_) {
    server_->throw_if_failed();
    return std::nullopt;
  }
  return engine_->pop(timeout);
}

std::optional<Result> Pipeline::try_pop() { return pop({}); }

void Pipeline::drain() {
  together(engine_.get(), server_.get(), "drain", [&] {
    engine_->drain();
    return Json();
  });
}

std::vector<Result> Pipeline::evaluate(const std::vector<Batch>& batches) {
  std::vector<Result> results;
  const Json losses = together(engine_.get(), server_.get(), "evaluate", [&] {
    results = engine_->evaluate(batches);
    Json all = Json::array();
    for (const Result& result : results) {
      all.push_back(result.loss);
    }
    return all;
  });
  while (results.size() < losses.size()) {
    results.push_back({.index = std::ssize(results), .loss = losses[results.size()]});
  }
  return results;
}

Result Pipeline::evaluate(const Value& input, const Value& target) {
  return std::move(evaluate({Batch{input, target}}).at(0));
}

std::map<std::string, at::Tensor> Pipeline::weights() {
  TensorMap weights;
  together(engine_.get(), server_.get(), "weights", [&] {
    weights = engine_->weights();
    return Json();
  });
  return weights;
}

void Pipeline::save(const std::filesystem::path& folder, const std::string& notes,
                    const std::map<std::string, std::string>& metadata) {
  together(engine_.get(), server_.get(), "save", [&] {
    engine_->save(folder, notes, metadata);
    return Json();
  });
}

Checkpoint Pipeline::load(const std::filesystem::path& folder) {
  const Json json = together(engine_.get(), server_.get(), "load", [&] {
    const auto [steps, plan, online, notes, microbatches] = engine_->load(folder);
    return Json::array({steps, to_json(plan), online.delay_per_stage, online.damping, online.reach,
                        online.ramp, notes, microbatches});
  });
  return {json[0],
          plan_from_json(json[1].get<std::string>()),
          {json[2], json[3], json[4], json[5]},
          json[6],
          json[7]};
}

void Pipeline::set_lr(double lr) {
  together(engine_.get(), server_.get(), "set_lr", [&] {
    engine_->set_lr(lr);
    return Json();
  });
}

void Pipeline::follow() {
  if (!server_) {
    throw InvalidArgument("only another rank than 0 can follow; see millrace::rank()");
  }
  server_->follow_to_the_end();
}

Stats Pipeline::stats() const { return server_ ? server_->stats() : engine_->stats(); }

std::string Pipeline::trace() const {
  return (server_ ? server_->trace() : engine_->trace()).to_json();
}

const Plan& Pipeline::plan() const { return server_ ? server_->plan() : engine_->plan(); }

}  // namespace millrace
