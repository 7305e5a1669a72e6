#include "experiments/training/other_ranks.h"

#include <millrace/balance.h>

#include <fmt/format.h>

#include "experiments/cli/console.h"
#include "experiments/training/batch_loader.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/comm/agreement.h"

namespace millrace::experiments {
namespace {

/// Rank 0 is about to make a pipeline with this plan, or without one to plan.
struct Join {
  NetworkSpec network{};
  PlainOptions options{};
  double lr = 0;
  std::optional<Plan> plan{};

  friend auto fields_of(Join& self) {
    auto& [name, shape, dtype, loss, frozen, seed, has_init] = self.network;
    auto& [kind, label_smoothing, has_ignored_labels] = loss;
    return std::tie(name, shape.channels, shape.height, shape.width, shape.classes, shape.depth,
                    shape.pool_every, dtype, kind, label_smoothing, has_ignored_labels, frozen,
                    seed, has_init, self.options, self.lr, self.plan);
  }
};

void announce(const Config& config, const Network& model, const Options& options,
              const std::optional<Plan>& plan) {
  if (config.ranks != nullptr) {
    config.ranks->broadcast(
        Join{model.spec, PlainOptions::of(options), learning_rate(options.optimizer), plan});
  }
}

/// Rank 0 asks whether the rank has the same training samples. The answer is empty, or why not.
struct OpenData {
  DataSpec data{};

  friend auto fields_of(OpenData& self) {
    auto& [resolution, channels, mean, stddev, seed, steps, checksum] = self.data;
    return std::tie(resolution, channels, mean, stddev, seed, steps, checksum);
  }
};

Network network_for(const Join& command, const Config& config) {
  NetworkSpec spec = command.network;
  if (!is_built_in(spec.name)) {
    spec.name = config.model;  // A file is code, which only this process's user may name.
  }
  Network network = make_network(spec);
  // Any weights will do for planning.
  for (Layer& layer : network.layers) {
    for (auto& [name, source] : layer.sources) {
      source = spec.has_init && command.plan ? [] { return at::Tensor(); } : source;
    }
  }
  return network;
}

void join(const Join& command, Config config, const std::shared_ptr<BatchLoader>& loader) {
  const Network model = network_for(command, config);
  config.lr = command.lr;
  Options options = pipeline_options(config, 0);
  options.loss = model.loss();
  options.metric = model.metric();
  options = command.options.applied_to(options);
  options.load_rows = BatchLoader::as_function(loader);
  try {
    if (command.plan) {
      Pipeline(model.model(), *command.plan, options).follow();
    } else {
      balance(model.model(), {}, options);
    }
  } catch (const RankLost&) {
    throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): rank 0 has it too, and may go on.
  }
}

}  // namespace

void announce_planning(const Config& config, const Network& model, const Options& options) {
  announce(config, model, options, std::nullopt);
}

Plan balance_on_all_ranks(const Config& config, const Network& model, const Batch& sample,
                          const Options& options) {
  announce_planning(config, model, options);
  return balance(model.model(), sample, options);
}

Pipeline pipeline_on_all_ranks(const Config& config, const Network& model, const Plan& plan,
                               const Options& options) {
  announce(config, model, options, plan);
  return {model.model(), plan, options};
}

bool share_loading(const Config& config, const DataSpec& data) {
  config.ranks->broadcast(OpenData{data});
  const std::vector<std::string> obstacles = config.ranks->gather(std::string());
  const auto first = std::ranges::find_if_not(obstacles, &std::string::empty);
  if (first != obstacles.end()) {
    print_notice(fmt::format("Rank 0 sends every batch, since rank {} cannot load its own: {}",
                             first - obstacles.begin(), *first));
  }
  return first == obstacles.end();
}

Exit serve_rank_0(const Config& config) {
  configure_libtorch(config);
  std::optional<Dataset> data;
  std::shared_ptr<BatchLoader> loader;
  while (true) {
    const auto message = config.ranks->receive_any<Join, OpenData, Exit>(0);
    if (const Exit* exit = std::get_if<Exit>(&message)) {
      return *exit;
    }
    if (const Join* command = std::get_if<Join>(&message)) {
      join(*command, config, std::exchange(loader, nullptr));
      continue;
    }
    std::string obstacle;
    try {
      loader = BatchLoader::open(config, std::get<OpenData>(message).data, data);
    } catch (const Error& error) {
      obstacle = error.what();
    }
    config.ranks->gather(obstacle);
  }
}

}  // namespace millrace::experiments
