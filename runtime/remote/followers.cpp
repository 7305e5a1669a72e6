#include "runtime/remote/followers.h"

#include <algorithm>

#include "runtime/model/placement.h"
#include "runtime/remote/mail.h"

namespace millrace {
namespace {

bool has_same_numbers(const at::Tensor& tensor, const at::Tensor& on_host) {
  return tensor.scalar_type() == on_host.scalar_type() &&
         tensor.variable_data().cpu().equal(on_host);
}

}  // namespace

Followers::Followers(const Blueprint& blueprint, Liaison& liaison, Collector& collector)
    : blueprint_(blueprint), liaison_(liaison), names_(blueprint.setup.processes()) {
  const Setup& setup = blueprint.setup;
  for (int replica = 0; replica < setup.replicas; ++replica) {
    for (int chunk = 0; chunk < setup.chunks(); ++chunk) {
      if (const int rank = setup.ranks[setup.worker_of(replica, chunk)]; rank > 0) {
        for_each_tensor(blueprint.layers_of(chunk),
                        [&](const NamedTensor& named) { names_[rank].insert(named.name); });
      }
    }
  }
  liaison.offer_letters_to([this, &collector](int rank, Letter& letter) {
    const Json& kind = letter.text.at("kind");
    if (kind == "result") {
      collector.add(letter.text.at("job"), letter.text.at("replica"), std::move(letter.tensors));
    } else if (kind == "following") {
      const std::lock_guard lock(mutex_);
      following_.insert(rank);
    }
    return kind != "answer";
  });
}

Followers::~Followers() { liaison_.end(); }

std::vector<Letter> Followers::ask(c10::function_ref<Letter(int rank)> letter_for) {
  for (int rank = 1; rank < std::ssize(names_); ++rank) {
    liaison_.send(rank, letter_for(rank));
  }
  std::vector<Letter> answers;
  for (int rank = 1; rank < std::ssize(names_); ++rank) {
    answers.push_back(liaison_.receive(rank).value());
  }
  return answers;
}

bool Followers::is_needed(const std::string& name) const {
  return std::ranges::any_of(names_, [&](const auto& names) { return names.contains(name); });
}

void Followers::take_net() {
  TensorMap changed;
  const auto compare = [&](const NamedTensor& named, bool may_differ_anyway) {
    const auto& [name, tensor] = named;
    if (is_needed(name) && (may_differ_anyway || !known_.contains(name) ||
                            !has_same_numbers(tensor, known_.at(name)))) {
      known_[name] = changed[name] =
          placed(tensor, at::kCPU, /*channels_last=*/false, /*copy=*/true);
    }
  };
  std::vector<bool> trainable;
  for (const Layer& layer : blueprint_.layers) {
    for (const NamedTensor& parameter : layer.parameters) {
      compare(parameter, false);
      trainable.push_back(parameter.tensor.requires_grad());
    }
    for (const NamedTensor& buffer : layer.buffers) {
      compare(buffer, blueprint_.setup.replicas > 1);
    }
  }
  const std::vector<bool> modes = Modes(blueprint_.layers).flags();
  ask([&](int rank) {
    TensorMap own = changed;
    std::erase_if(own, [&](const auto& named) { return !names_[rank].contains(named.first); });
    Letter letter = letter_of_kind("take");
    letter.text["weights"] = enclose(own, letter);
    letter.text["trainable"] = trainable;
    letter.text["modes"] = modes;
    return letter;
  });
}

void Followers::start(const Job& job, const std::vector<Admitted>& microbatches) {
  const Setup& setup = blueprint_.setup;
  Letter common = letter_of_kind("job");
  common.text["job"] = job_json(job);
  common.text["inputs"] = common.text["targets"] = Json::array();
  std::vector<Letter> letters(names_.size(), common);
  for (int replica = 0; replica < setup.replicas; ++replica) {
    const Portion& portion = job.agenda->portions[replica];
    Letter& first = letters[setup.ranks[setup.worker_of(replica, 0)]];
    Letter& last = letters[setup.ranks[setup.worker_of(replica, setup.stages() - 1)]];
    for (int i = portion.first; i < portion.first + portion.count; ++i) {
      first.text["inputs"].push_back({i, replica, enclose(microbatches[i].input, first)});
      last.text["targets"].push_back({i, replica, enclose(microbatches[i].target, last)});
    }
  }
  for (int rank = 1; rank < std::ssize(letters); ++rank) {
    liaison_.send(rank, std::move(letters[rank]));
  }
}

void Followers::settle(bool give_net_back, const Stats& counters, Trace* trace) {
  const std::vector<Letter> answers = ask([&](int /*rank*/) {
    Letter letter = letter_of_kind(give_net_back ? "give back" : "settle");
    letter.text["counters"] = stats_json(counters);
    return letter;
  });
  const Setup& setup = blueprint_.setup;
  for (int rank = 1; rank < std::ssize(names_); ++rank) {
    const Json& answer = answers[rank - 1].text;
    if (trace != nullptr) {
      trace->merge(rank, answer.at("trace").get<std::string>());
    }
    const Stats stats = stats_from(answer.at("stats"));
    const std::lock_guard lock(mutex_);
    for (int stage = 0; stage < setup.stages(); ++stage) {
      if (setup.ranks[stage] == rank) {
        times_[stage] = stats.stages.at(stage);
      }
    }
  }
}

TensorMap Followers::gather(std::string_view kind) {
  TensorMap all;
  for (const Letter& answer : ask([&](int /*rank*/) { return letter_of_kind(kind); })) {
    all.merge(enclosed_tensors(answer.text.at("tensors"), answer));
  }
  return all;
}

TensorMap Followers::copy_weights() { return gather("weights"); }

void Followers::remember(const TensorMap& weights) {
  for (const auto& [name, tensor] : weights) {
    if (is_needed(name)) {
      known_[name] = tensor;
    }
  }
}

void Followers::export_optimizer(TensorMap& into) { into.merge(gather("export optimizer")); }

void Followers::import_optimizer(const TensorMap& saved) {
  ask([&](int rank) {
    TensorMap own;
    for (const std::string& name : names_[rank]) {
      for (auto each = saved.lower_bound(name + ".");
           each != saved.end() && each->first.starts_with(name + "."); ++each) {
        own.insert(*each);
      }
    }
    Letter letter = letter_of_kind("import optimizer");
    letter.text["tensors"] = enclose(own, letter);
    return letter;
  });
}

void Followers::conclude(std::string_view call, const Json& outcome,
                         const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  for (int rank = 1; rank < liaison_.world().size(); ++rank) {
    if (!following_.contains(rank)) {
      Letter letter = letter_of_kind("conclusion");
      letter.text["call"] = call;
      letter.text["outcome"] = outcome;
      letter.text["failure"] = failure ? failure_json(failure) : Json();
      liaison_.send(rank, std::move(letter));
    }
  }
}

void Followers::add_times(std::vector<StageStats>& stages) const {
  const std::lock_guard lock(mutex_);
  for (const auto& [stage, times] : times_) {
    stages[stage] = times;
  }
}

}  // namespace millrace
