#pragma once

#include <millrace/safetensors.h>

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/model/layers.h"

namespace millrace {

/// One safetensors file, or a folder of them in Hugging Face's layout. It reads only their headers.
class WeightFiles {
 public:
  WeightFiles() = default;
  /// Throws InvalidArgument.
  explicit WeightFiles(const std::filesystem::path& path);

  /// The tensors are placeholders.
  [[nodiscard]] const TensorFile& described() const { return described_; }
  /// For one of those placeholders. Any other tensor stands for itself.
  [[nodiscard]] TensorSource source_of(const at::Tensor& tensor) const;

 private:
  TensorFile described_;
  std::map<const void*, TensorSource> sources_;
};

/// How the tensors of a file fit a model.
struct WeightMatch {
  /// Those with the name and shape of one of the model's, by the model's name.
  TensorMap usable{};
  /// A phrase for each tensor that is missing, unknown or of another shape.
  std::vector<std::string> mismatches{};
};

/// The file's tensors without the prefixes that wrappers such as DDP, torch.compile or Lightning
/// gave them. Those outside the wrapped model are left out. Throws InvalidArgument if the file has
/// several copies of the model.
TensorMap unwrapped(const TensorMap& file, const TensorMap& model);

WeightMatch match_weights(const TensorMap& file, const TensorMap& model);

/// "a, b, c, and 4 more".
std::string first_few(std::span<const std::string> phrases);

}  // namespace millrace
