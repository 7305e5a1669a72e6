#pragma once

#include <millrace/model.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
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

/// Reads only the headers of a safetensors file, or of a folder with `model.safetensors` or Hugging
/// Face's index of several. Gives a source for each of the `wanted` names, and ignores the files'
/// other tensors. Throws InvalidArgument if one is missing or of another shape.
std::map<std::string, TensorSource> weight_sources(const std::filesystem::path& path,
                                                   const std::map<std::string, at::Tensor>& wanted);

/// A checksum of each tensor's name and first bytes in such files, for
/// `Layer::sources_fingerprint`.
std::uint32_t weights_fingerprint(const std::filesystem::path& path);

/// Reads the buffers from such files, and makes the parameters placeholders with those sources.
Model with_weights_from(std::vector<Layer> layers, const std::filesystem::path& path);

}  // namespace millrace
