#pragma once

#include <millrace/safetensors.h>

#include <string>

#include "experiments/data/corpus.h"
#include "experiments/training/model.h"

namespace millrace::experiments {

/// By the metadata and shapes of `init`, which may be empty, and by a TorchScript model's first
/// weight. Throws InvalidArgument.
WeightsExpect expectations_of(const Config& config, const TensorFile& init);

/// The tensors to load from the `--init` file. It tells the user what it leaves out. Throws
/// InvalidArgument.
NamedTensors select_weights(const Config& config, Use use, const NamedTensors& file,
                            const Model& model);

}  // namespace millrace::experiments
