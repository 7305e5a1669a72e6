#include <millrace/balance.h>

#include "partition/measure/context.h"
#include "partition/planner.h"

namespace millrace {

Plan balance(const torch::nn::Sequential& net, const Batch& sample, const Options& options) {
  const std::vector<Layer> layers = flatten(net);
  const PlannerContext context{layers, sample, system_backend()};
  return plan_across_ranks(context, options,
                           [&] { return plan_model(context, options, Purpose::plan).plan; });
}

std::vector<std::string> layer_names(const torch::nn::Sequential& net) {
  return names_of(flatten(net));
}

}  // namespace millrace
