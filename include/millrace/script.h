#pragma once

#include <torch/nn/modules/container/sequential.h>

#include <filesystem>
#include <string>
#include <vector>

namespace millrace {

struct ScriptModel {
  /// Parameters and buffers have the names of the Python model's `state_dict()`.
  torch::nn::Sequential net;
  /// What was changed so that it can train, to be shown to the user.
  std::vector<std::string> warnings;
};

/// Loads onto the CPU an `nn.Sequential` that was scripted or traced in Python, as by
/// `torch.jit.script(model).save(path)`. Such a file is code: load only what you trust.
/// Throws InvalidArgument, with the cause and the fix, if the file is anything else.
ScriptModel load_script(const std::filesystem::path& path);

}  // namespace millrace
