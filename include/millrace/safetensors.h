#pragma once

#include <millrace/model.h>

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace millrace {

/// The content of a safetensors file.
struct TensorFile {
  std::map<std::string, at::Tensor> tensors{};
  std::map<std::string, std::string> metadata{};
};

/// Gives contiguous CPU tensors. Checks the whole header against the size of the file before it
/// allocates any. Throws InvalidArgument, naming the file and what is wrong with it.
TensorFile read_safetensors(const std::filesystem::path& path);

/// Takes tensors with any strides, on any device, and writes atomically. Equal content gives equal
/// bytes. Throws InvalidArgument for a tensor that the format cannot hold, or Error.
void write_safetensors(const std::filesystem::path& path, const TensorFile& content);

/// Copies `weights` into the parameters and buffers of those `state_dict()` names. A wrapper's
/// prefix, such as "module.", may stand before them. Throws InvalidArgument, and changes nothing,
/// if a tensor is missing, unknown or of another shape. With `partial` it loads those that fit, and
/// returns a phrase for each of the others.
std::vector<std::string> load_weights(const Model& model,
                                      const std::map<std::string, at::Tensor>& weights,
                                      bool partial = false);

}  // namespace millrace
