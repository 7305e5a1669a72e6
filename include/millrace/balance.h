#pragma once

#include <millrace/model.h>
#include <millrace/options.h>
#include <millrace/plan.h>

namespace millrace {

/// Decides where to cut the model. It times each layer on `sample`, on the devices that will run
/// it; finds the fastest cuts that fit in memory; runs the best few for a moment; and returns the
/// winner. If the options leave nothing to choose and set no memory limit, it only checks that the
/// model runs. It changes neither the model nor any random generator.
///
/// Across processes, all ranks call it, and all get rank 0's plan. Only rank 0 needs a sample.
///
/// Throws InvalidArgument if the options do not fit the model, or the model fails on the sample.
/// One kind of that is DoesNotFit.
Plan balance(const Model& model, const Batch& sample, const Options& options);

}  // namespace millrace
