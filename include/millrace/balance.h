#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>
#include <millrace/value.h>

#include <string>
#include <vector>

namespace torch::nn {
class Sequential;
}

namespace millrace {

/// Measures each layer of `net` on `sample`, on the devices that will run it, finds the fastest
/// cuts that fit in memory, runs the best few for a moment, and returns the winner. If the options
/// leave nothing to choose and set no memory limit, it only makes a trial run. Leaves no trace in
/// `net` or in any random generator.
///
/// Across processes, all call it and all get rank 0's plan. Only rank 0 needs a sample.
///
/// Throws InvalidArgument if the options do not fit the model, or the model fails on the sample.
/// One kind of that is DoesNotFit.
Plan balance(const torch::nn::Sequential& net, const Batch& sample, const Options& options);

/// The layers that a balance counts: `net`'s children, with each `Sequence` flattened.
std::vector<std::string> layer_names(const torch::nn::Sequential& net);

}  // namespace millrace
