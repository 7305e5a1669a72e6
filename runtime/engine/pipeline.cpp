#include <millrace/pipeline.h>

#include "runtime/engine/control_server.h"
#include "runtime/engine/engine.h"

namespace millrace {
namespace {

using commands::ReturnValue;

/// Rank 0 does the work, while the other ranks carry out its commands. All of them return or throw
/// what it does.
template <class Work>
ReturnValue on_all_ranks(Engine* engine, ControlServer* server, const char* method, Work work) {
  if (server != nullptr) {
    return server->serve(method);
  }
  commands::Return returned{.method = method};
  try {
    work(returned.value);
  } catch (...) {
    returned.failure = std::current_exception();
  }
  if (ControlClient* const client = engine->client()) {
    client->send_return(returned);
  }
  if (returned.failure) {
    std::rethrow_exception(returned.failure);
  }
  return std::move(returned.value);
}

}  // namespace

Pipeline::Pipeline(const Model& model, const Plan& plan, const Options& options) {
  const Cluster cluster(system_backend(), world_of(options));
  if (cluster.world != nullptr && !cluster.world->leads()) {
    server_ = std::make_unique<ControlServer>(model.layers(), plan, options, cluster);
  } else {
    engine_ = std::make_unique<Engine>(model.layers(), plan, options, cluster);
  }
}

Pipeline::~Pipeline() = default;
Pipeline::Pipeline(Pipeline&& other) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&& other) noexcept = default;

std::int64_t Pipeline::push(const Value& input, const Value& target) {
  const auto work = [&](ReturnValue& value) { value.index = engine_->push(input, target); };
  return on_all_ranks(engine_.get(), server_.get(), "push", work).index.value_or(0);
}

std::optional<std::int64_t> Pipeline::try_push(const Value& input, const Value& target) {
  const auto work = [&](ReturnValue& value) { value.index = engine_->try_push(input, target); };
  return on_all_ranks(engine_.get(), server_.get(), "try_push", work).index;
}

std::int64_t Pipeline::push_rows(std::int64_t batch, BatchSize size) {
  const auto work = [&](ReturnValue& value) { value.index = engine_->push_rows(batch, size); };
  return on_all_ranks(engine_.get(), server_.get(), "push_rows", work).index.value_or(0);
}

bool Pipeline::label(std::int64_t index, const Value& target) {
  const auto work = [&](ReturnValue& value) {
    value.index = engine_->label(index, target) ? std::optional(index) : std::nullopt;
  };
  return on_all_ranks(engine_.get(), server_.get(), "label", work).index.has_value();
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
  on_all_ranks(engine_.get(), server_.get(), "drain", [&](ReturnValue&) { engine_->drain(); });
}

std::vector<Result> Pipeline::evaluate(const std::vector<Batch>& batches) {
  std::vector<Result> results;
  const auto work = [&](ReturnValue& value) {
    results = engine_->evaluate(batches);
    std::ranges::transform(results, std::back_inserter(value.losses), &Result::loss);
  };
  const auto losses = on_all_ranks(engine_.get(), server_.get(), "evaluate", work).losses;
  // The other ranks get only the losses.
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
  on_all_ranks(engine_.get(), server_.get(), "weights",
               [&](ReturnValue&) { weights = engine_->weights(); });
  return weights;
}

void Pipeline::save(const std::filesystem::path& folder, const std::string& notes,
                    const std::map<std::string, std::string>& metadata) {
  on_all_ranks(engine_.get(), server_.get(), "save",
               [&](ReturnValue&) { engine_->save(folder, notes, metadata); });
}

void Pipeline::save_weights(const std::filesystem::path& path,
                            const std::map<std::string, std::string>& metadata) {
  on_all_ranks(engine_.get(), server_.get(), "save_weights",
               [&](ReturnValue&) { engine_->save_weights(path, metadata); });
}

Checkpoint Pipeline::load(const std::filesystem::path& folder) {
  const auto work = [&](ReturnValue& value) { value.checkpoint = engine_->load(folder); };
  return on_all_ranks(engine_.get(), server_.get(), "load", work).checkpoint.value_or(Checkpoint());
}

void Pipeline::set_lr(double lr) {
  on_all_ranks(engine_.get(), server_.get(), "set_lr", [&](ReturnValue&) { engine_->set_lr(lr); });
}

void Pipeline::set_groups(const std::vector<Optimizer>& groups) {
  on_all_ranks(engine_.get(), server_.get(), "set_groups",
               [&](ReturnValue&) { engine_->set_groups(groups); });
}

void Pipeline::follow() {
  if (!server_) {
    throw InvalidArgument("only another rank than 0 can follow; see millrace::rank()");
  }
  server_->serve_to_the_end();
}

Stats Pipeline::stats() const { return server_ ? server_->stats() : engine_->stats(); }

std::string Pipeline::trace() const {
  return (server_ ? server_->trace() : engine_->trace()).to_json();
}

const Plan& Pipeline::plan() const { return server_ ? server_->plan() : engine_->plan(); }

}  // namespace millrace
