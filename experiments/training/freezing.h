#pragma once

#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace millrace::experiments {

/// Stops the training of each parameter whose dotted name, or that of a module that it is in,
/// matches one of the globs. A norm without any other parameter keeps its statistics. Throws
/// InvalidArgument if a glob matches nothing, or nothing is left to train.
void freeze(torch::nn::Module& net, const std::vector<std::string>& globs);

}  // namespace millrace::experiments
