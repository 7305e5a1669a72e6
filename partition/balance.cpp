#include <millrace/balance.h>

#include "partition/council.h"
#include "partition/planner.h"

namespace millrace {

Plan balance(const torch::nn::Sequential& net, const Batch& sample, const Options& options) {
  const std::vector<Layer> layers = flatten(net);
  const Subject subject{layers, sample, system_backend()};
  return plan_in_council(subject, options,
                         [&] { return plan_model(subject, options, Purpose::plan).plan; });
}

std::vector<std::string> layer_names(const torch::nn::Sequential& net) {
  return names_of(flatten(net));
}

}  // namespace millrace
