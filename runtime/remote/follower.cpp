#include "runtime/remote/follower.h"

#include <fmt/format.h>

#include "runtime/remote/mail.h"

namespace millrace {

Follower::Follower(std::vector<Layer> layers, const Plan& plan, const Options& options,
                   Backend& backend)
    : liaison_(Liaison::open(options)),
      blueprint_(agreed_blueprint(liaison_.get(), std::move(layers), plan, options, backend)),
      ledger_(blueprint_.setup.max_in_flight),
      crew_(blueprint_, backend, ledger_, liaison_.get(),
            [this](const Job& job, int replica, Tensors part) {
              liaison_->send(0, {{{"kind", "result"}, {"job", job.serial}, {"replica", replica}},
                                 std::move(part)});
            }) {
  follow_until("Pipeline");
}

Follower::~Follower() {
  // Rank 0 may yet pop results that need this process.
  try {
    if (const std::optional<Json> conclusion = obey_until_conclusion()) {
      fail("~Pipeline", conclusion->at("call"));
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): rank 0 throws it.
  }
}

Json Follower::follow_until(std::string_view call) {
  const std::lock_guard turn(turn_);
  const std::optional<Json> conclusion = obey_until_conclusion();
  if (!conclusion || conclusion->at("call") != call) {
    fail(std::string(call), conclusion ? conclusion->at("call") : "~Pipeline");
  }
  if (const Json& failure = conclusion->at("failure"); !failure.is_null()) {
    std::rethrow_exception(failure_from(failure));
  }
  return conclusion->at("outcome");
}

void Follower::follow_to_the_end() {
  const std::lock_guard turn(turn_);
  liaison_->send(0, letter_of_kind("following"));
  while (obey_until_conclusion()) {
  }
}

void Follower::fail(const std::string& own_call, const std::string& leaders_call) {
  const World& world = liaison_->world();
  const auto failure = std::make_exception_ptr(Error(fmt::format(
      "{} is in {}(), but rank 0 in {}(); all ranks make the same calls, or the others follow()",
      world.name_of(world.rank()), own_call, leaders_call)));
  crew_.fail(failure);
  std::rethrow_exception(failure);
}

std::optional<Json> Follower::obey_until_conclusion() {
  while (std::optional<Letter> order = liaison_->receive(0)) {
    if (order->text.at("kind") == "conclusion") {
      return std::move(order->text);
    }
    try {
      // What rank 0 has abandoned need not start.
      if (!liaison_->has_ended()) {
        obey(*order);
      }
    } catch (...) {
      crew_.fail(std::current_exception());
    }
  }
  return std::nullopt;
}

void Follower::obey(const Letter& order) {
  const std::string kind = order.text.at("kind");
  if (kind == "job") {
    start(order);
    return;
  }
  Letter answer = letter_of_kind("answer");
  if (kind == "take") {
    take_net(order);
  } else if (kind == "settle" || kind == "give back") {
    answer = settle(order);
  } else if (kind == "weights") {
    answer.text["tensors"] = enclose(crew_.copy_weights(/*of_all_layers=*/false), answer);
  } else if (kind == "export optimizer") {
    TensorMap state;
    crew_.export_optimizer(state);
    answer.text["tensors"] = enclose(state, answer);
  } else {
    crew_.import_optimizer(enclosed_tensors(order.text.at("tensors"), order));
  }
  liaison_->send(0, std::move(answer));
}

void Follower::take_net(const Letter& order) {
  crew_.overwrite_weights(enclosed_tensors(order.text.at("weights"), order));
  std::size_t next = 0;
  for (const Layer& layer : blueprint_.layers) {
    for (const auto& [name, parameter] : layer.parameters) {
      parameter.set_requires_grad(order.text.at("trainable").at(next++));
    }
  }
  Modes(blueprint_.layers).impose(order.text.at("modes"));
  crew_.take_net();
}

void Follower::start(const Letter& order) {
  const std::shared_ptr<Job> job = job_from(order.text.at("job"));
  job->agenda = crew_.agenda_for(job->call);
  const auto admit = [&](const Json& entry, int chunk, bool channels_last) {
    const Message message = enclosed_message(entry.at(2), order);
    const bool stays_on_host = blueprint_.setup.devices.front().is_cpu();
    return stays_on_host ? message
                         : crew_.admit(unpack(message.packed()), entry.at(1), chunk, channels_last);
  };
  std::vector<Admitted> microbatches(job->shares.size());
  for (const Json& entry : order.text.at("inputs")) {
    microbatches.at(entry.at(0)).input = admit(entry, 0, blueprint_.plan.channels_last);
  }
  for (const Json& entry : order.text.at("targets")) {
    microbatches.at(entry.at(0)).target = admit(entry, blueprint_.setup.chunks() - 1, false);
  }
  crew_.start(job, std::move(microbatches));
}

Letter Follower::settle(const Letter& order) {
  crew_.settle();
  if (order.text.at("kind") == "give back") {
    crew_.give_net_back();
  }
  ledger_.restore(stats_from(order.text.at("counters")));
  Letter answer = letter_of_kind("answer");
  answer.text["stats"] = stats_json(stats());
  if (Trace* const trace = crew_.trace()) {
    answer.text["trace"] = trace->take_news();
  }
  return answer;
}

void Follower::throw_if_failed() const {
  // The end of rank 0's pipeline stops the crew as a failure would.
  try {
    ledger_.throw_if_failed();
  } catch (...) {
    if (!liaison_->has_ended()) {
      throw;
    }
  }
}

Stats Follower::stats() {
  Stats stats = ledger_.stats();
  stats.stages.resize(blueprint_.setup.stages());
  crew_.add_times(stats.stages);
  return stats;
}

const Trace& Follower::trace() { return require_trace(crew_.trace()); }

}  // namespace millrace
