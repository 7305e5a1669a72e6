#include "runtime/remote/liaison.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/ranks/agreement.h"

namespace millrace {
namespace {

Json terms_of(const Blueprint& blueprint) {
  Json terms = options_json(blueprint.options);
  const Plan& plan = blueprint.plan;
  terms["the plan's balance"] = plan.balance;
  terms["the plan's chunks"] = plan.chunks;
  terms["the plan's replicas"] = plan.replicas;
  terms["the plan's channels_last"] = plan.channels_last;
  terms["the first stage's device"] = plan.devices.front();
  terms["the number of layers"] = plan.layers.size();
  auto& tensors = terms.get_ref<Json::object_t&>();
  // A buffer may change its shape.
  for (const Layer& layer : blueprint.layers) {
    for (const auto& [name, tensor] : layer.parameters) {
      tensors.push_back(
          {fmt::format("'{}'", name), fmt::format("{} [{}]", c10::toString(tensor.scalar_type()),
                                                  fmt::join(tensor.sizes(), ", "))});
    }
    for (const auto& [name, tensor] : layer.buffers) {
      tensors.push_back({fmt::format("'{}'", name), c10::toString(tensor.scalar_type())});
    }
  }
  terms["the number of ties between stages"] = blueprint.loans.size();
  return terms;
}

}  // namespace

std::unique_ptr<Liaison> Liaison::open(const Options& options) {
  World* const world = world_of(options);
  return world == nullptr ? nullptr : std::make_unique<Liaison>(*world);
}

Liaison::Liaison(World& world) : world_(world), topic_(world.new_topic()) {
  world.listen(topic_, {[this](int rank, Letter letter) { take(rank, std::move(letter)); },
                        [this](const std::exception_ptr& failure) { fail(failure); }});
}

Liaison::~Liaison() {
  end();
  world_.stop_listening(topic_);
}

void Liaison::pass_failures_to(OnFailure on_failure) {
  const std::lock_guard hooks(hooks_mutex_);
  on_failure_ = std::move(on_failure);
  std::unique_lock lock(mutex_);
  if (const std::exception_ptr earlier = failure_) {
    lock.unlock();
    on_failure_(earlier);
  }
}

void Liaison::offer_letters_to(OnLetter on_letter) {
  const std::lock_guard hooks(hooks_mutex_);
  on_letter_ = std::move(on_letter);
}

std::optional<Letter> Liaison::receive(int rank) {
  std::unique_lock lock(mutex_);
  std::deque<Letter>& mail = mail_[rank];
  changed_.wait(lock, [&] { return failure_ || has_ended_ || !mail.empty(); });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  if (mail.empty()) {
    return std::nullopt;
  }
  Letter letter = std::move(mail.front());
  mail.pop_front();
  return letter;
}

void Liaison::report(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (failure_ || has_ended_) {
    return;
  }
  failure_ = failure;
  changed_.notify_all();
  const Letter letter{{{"kind", "failure"}, {"failure", failure_json(failure)}}};
  world_.leads() ? world_.broadcast(letter, topic_) : send(0, letter);
}

bool Liaison::has_ended() const {
  const std::lock_guard lock(mutex_);
  return has_ended_;
}

void Liaison::end() {
  {
    const std::lock_guard hooks(hooks_mutex_);
    on_failure_ = {};
    on_letter_ = {};
  }
  if (!world_.leads()) {
    report(std::make_exception_ptr(
        Error(world_.name_of(world_.rank()) + " has left the pipeline before rank 0")));
  }
  const std::lock_guard lock(mutex_);
  if (!std::exchange(has_ended_, true) && world_.leads()) {
    world_.broadcast({{{"kind", "end"}}}, topic_);
  }
}

void Liaison::take(int rank, Letter letter) try {
  const std::string kind = letter.text.at("kind");
  if (kind == "failure") {
    fail(failure_from(letter.text.at("failure")));
    return;
  }
  if (kind == "end") {
    {
      const std::lock_guard lock(mutex_);
      has_ended_ = true;
      changed_.notify_all();
    }
    // It stops the workers, and is no failure here.
    fail(std::make_exception_ptr(Error("rank 0 has destroyed its pipeline")));
    return;
  }
  if (const std::lock_guard hooks(hooks_mutex_); on_letter_ && on_letter_(rank, letter)) {
    return;
  }
  const std::lock_guard lock(mutex_);
  mail_[rank].push_back(std::move(letter));
  changed_.notify_all();
} catch (...) {
  fail(std::current_exception());
}

void Liaison::fail(const std::exception_ptr& failure) {
  report(failure);
  const std::lock_guard hooks(hooks_mutex_);
  if (on_failure_) {
    on_failure_(failure);
  }
}

Blueprint agreed_blueprint(Liaison* liaison, std::vector<Layer> layers, const Plan& plan,
                           const Options& options, const Backend& backend) {
  if (liaison == nullptr) {
    return {std::move(layers), plan, options, backend};
  }
  std::optional<Blueprint> blueprint;
  require_agreement(liaison->world(), [&] {
    return terms_of(blueprint.emplace(std::move(layers), plan, options, backend));
  });
  return std::move(*blueprint);
}

}  // namespace millrace
