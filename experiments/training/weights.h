#pragma once

#include <millrace/safetensors.h>

#include <cstdint>
#include <optional>
#include <string>

#include "experiments/cli/config.h"
#include "experiments/data/dataset.h"
#include "experiments/training/network.h"
#include "runtime/model/weights.h"

namespace millrace::experiments {

// What a weights' file says about the model and the input that it expects.

Metadata weights_metadata(const Config& config, const Dataset& data,
                          const Preprocessing& preprocessing);

/// Whether a millrace program wrote the weights. Their metadata then names all the preprocessing.
bool is_from_a_run(const Metadata& stored);

/// Throws InvalidArgument.
DataExpectations stored_expectations(const Metadata& stored);

/// Adds the loss's flags that the training had, unless others are given. Throws InvalidArgument.
Config with_stored_loss(Config config, const Metadata& stored);

/// Describes the first difference between the class names of the weights and of the data, if any.
std::optional<std::string> class_mismatch(const Metadata& stored, const Dataset& data);

/// Finds what data the model takes, from the metadata and shapes of `init`, which may be empty, and
/// from a model file's first weight. Throws InvalidArgument.
DataExpectations expectations_of(const Config& config, const TensorFile& init);

/// Picks the tensors to load from the `--init` file, and tells the user what it leaves out. Throws
/// InvalidArgument.
std::map<std::string, TensorSource> select_weights(const Config& config, Use use,
                                                   const WeightFiles& init, const Network& model);

}  // namespace millrace::experiments
