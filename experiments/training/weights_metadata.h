#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "experiments/config.h"
#include "experiments/data/corpus.h"

// What a weights' file says about the model and the input that it expects.

namespace millrace::experiments {

Metadata weights_metadata(const Config& config, const Corpus& data,
                          const Preprocessing& preprocessing);

/// If so, whatever preprocessing it does not name was not done.
bool is_from_a_run(const Metadata& stored);

/// Throws InvalidArgument.
WeightsExpect stored_expectations(const Metadata& stored);

/// Adds the loss's flags that the training had, unless others are given. Throws InvalidArgument.
Config with_stored_loss(Config config, const Metadata& stored);

/// A phrase, if both name their classes and the names differ.
std::optional<std::string> class_mismatch(const Metadata& stored, const Corpus& data);

}  // namespace millrace::experiments
