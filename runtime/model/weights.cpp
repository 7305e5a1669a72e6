#include "runtime/model/weights.h"

#include <millrace/error.h>
#include <millrace/safetensors.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "runtime/model/deferred.h"
#include "runtime/util/crc32c.h"
#include "runtime/util/json_fields.h"
#include "runtime/util/safetensors.h"

namespace millrace {
namespace {

/// PyTorch accepts files from before batch norm had a counter, and `safetensors.torch.save_model`
/// stores a tied tensor under only one of its names.
bool may_be_missing(const std::string& name, const TensorMap& file, const TensorMap& model) {
  return name.ends_with("num_batches_tracked") ||
         std::ranges::any_of(model, [&](const auto& other) {
           return other.second.is_same(model.at(name)) && file.contains(other.first);
         });
}

/// These wrap parts of a model too, and so stand anywhere in a name.
std::string without_inner_wrappers(std::string name) {
  for (const std::string_view wrapper :
       {"_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."}) {
    for (std::size_t at = 0; (at = name.find(wrapper, at)) != std::string::npos;) {
      name.erase(at, wrapper.size());
    }
  }
  return name;
}

/// The one under which the file has most of the model's names.
std::string prefix_of_model(const TensorMap& file, const TensorMap& model) {
  std::map<std::string, std::size_t> counts{{"", 0}};
  for (const auto& [name, tensor] : file) {
    for (std::size_t start = 0; start < name.size(); ++start) {
      if ((start == 0 || name[start - 1] == '.') && model.contains(name.substr(start))) {
        ++counts[name.substr(0, start)];
      }
    }
  }
  const auto best =
      std::ranges::max_element(counts, {}, [](const auto& each) { return each.second; });
  // A few names under a prefix are a block of another model.
  if (best->first.empty() || 2 * best->second <= model.size()) {
    return "";
  }
  for (const auto& [other, count] : counts) {
    if (count == best->second && other != best->first) {
      throw InvalidArgument(
          fmt::format("the weights hold the model twice, under '{}' and '{}'; save one of them",
                      best->first, other));
    }
  }
  return best->first;
}

/// One file, or those that a folder in Hugging Face's layout names.
std::set<std::filesystem::path> weight_files(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!is_directory(path, ignored)) {
    return {path};
  }
  const std::filesystem::path index = path / "model.safetensors.index.json";
  if (exists(path / "model.safetensors", ignored) || !exists(index, ignored)) {
    return {path / "model.safetensors"};
  }
  std::set<std::filesystem::path> files;
  try {
    const auto json = nlohmann::json::parse(io::read_file(index));
    for (const auto& file : json.at("weight_map")) {
      files.insert(path / std::filesystem::path(file.get<std::string>()).filename());
    }
  } catch (const Json::exception& error) {
    throw InvalidArgument(fmt::format("{} is damaged: {}", index.string(), error.what()));
  }
  return files;
}

/// A task's model keeps its base under a prefix, such as "transformer.", that the base's files
/// lack.
TensorMap with_base_prefix(TensorMap file, const TensorMap& model) {
  for (const auto& [name, tensor] : model) {
    const auto found = file.find(name.substr(name.find('.') + 1));
    if (found != file.end() && !model.contains(found->first)) {
      file.emplace(name, found->second);
    }
  }
  return file;
}

}  // namespace

WeightFiles::WeightFiles(const std::filesystem::path& path) {
  for (const std::filesystem::path& file : weight_files(path)) {
    const auto reader = std::make_shared<SafetensorsReader>(file);
    described_.metadata.insert(reader->metadata().begin(), reader->metadata().end());
    for (const auto& [name, tensor] : reader->describe()) {
      if (described_.tensors.emplace(name, tensor).second) {
        sources_[tensor.unsafeGetTensorImpl()] = [reader, key = name] { return reader->read(key); };
      }
    }
  }
}

TensorSource WeightFiles::source_of(const at::Tensor& tensor) const {
  const auto found = sources_.find(tensor.unsafeGetTensorImpl());
  return found != sources_.end() ? found->second : [tensor] { return tensor.detach().clone(); };
}

std::uint32_t weights_fingerprint(const std::filesystem::path& path) {
  constexpr std::uint64_t kSampleBytes = 4096;
  std::uint32_t fingerprint = 0;
  for (const std::filesystem::path& file : weight_files(path)) {
    SafetensorsReader reader(file);
    for (const auto& [name, entry] : reader.entries()) {
      fingerprint =
          crc32c(name + std::to_string(reader.checksum_of(name, kSampleBytes)), fingerprint);
    }
  }
  return fingerprint;
}

std::map<std::string, TensorSource> weight_sources(const std::filesystem::path& path,
                                                   const TensorMap& wanted) {
  const WeightFiles files(path);
  TensorMap file = with_base_prefix(unwrapped(files.described().tensors, wanted), wanted);
  // Such as the head of another task.
  std::erase_if(file, [&](const auto& each) { return !wanted.contains(each.first); });
  const auto [usable, mismatches] = match_weights(file, wanted);
  if (!mismatches.empty()) {
    throw InvalidArgument(
        fmt::format("{} does not fit the model: {}", path.string(), first_few(mismatches)));
  }
  std::map<const void*, TensorSource> by_tensor;
  for (const auto& [name, tensor] : usable) {
    by_tensor[wanted.at(name).unsafeGetTensorImpl()] = files.source_of(tensor);
  }
  std::map<std::string, TensorSource> sources;
  for (const auto& [name, tensor] : wanted) {
    if (by_tensor.contains(tensor.unsafeGetTensorImpl())) {
      sources[name] = by_tensor.at(tensor.unsafeGetTensorImpl());
    }
  }
  return sources;
}

Model with_weights_from(std::vector<Layer> layers, const std::filesystem::path& path) {
  TensorMap state;
  for_each_tensor(layers, [&](const NamedTensor& own) { state[own.name] = own.tensor; });
  const std::map<std::string, TensorSource> sources = weight_sources(path, state);
  const std::uint32_t fingerprint = weights_fingerprint(path);
  for (Layer& layer : layers) {
    layer.sources_fingerprint = fingerprint;
    for (const auto& [name, parameter] : layer.parameters) {
      make_placeholder(parameter);
      layer.sources[name] = sources.at(name);
    }
    for (const auto& [name, buffer] : layer.buffers) {
      if (sources.contains(name)) {
        overwrite(buffer, sources.at(name)());
      }
    }
  }
  return Model(std::move(layers));
}

TensorMap unwrapped(const TensorMap& file, const TensorMap& model) {
  TensorMap plain;
  for (const auto& [name, tensor] : file) {
    plain.emplace(model.contains(name) ? name : without_inner_wrappers(name), tensor);
  }
  const std::string prefix = prefix_of_model(plain, model);
  TensorMap inside;
  for (const auto& [name, tensor] : plain) {
    if (name.starts_with(prefix)) {
      inside.emplace(name.substr(prefix.size()), tensor);
    }
  }
  return inside;
}

WeightMatch match_weights(const TensorMap& file, const TensorMap& model) {
  WeightMatch match;
  for (const auto& [name, wanted] : model) {
    const auto found = file.find(name);
    if (found == file.end()) {
      if (!may_be_missing(name, file, model)) {
        match.mismatches.push_back(fmt::format("'{}' is missing", name));
      }
    } else if (found->second.sizes() == wanted.sizes()) {
      match.usable.insert(*found);
    } else {
      match.mismatches.push_back(fmt::format("'{}' is {} in the file but {} in the model", name,
                                             found->second.sizes().vec(), wanted.sizes().vec()));
    }
  }
  for (const auto& [name, tensor] : file) {
    if (!model.contains(name)) {
      match.mismatches.push_back(fmt::format("'{}' is not in the model", name));
    }
  }
  return match;
}

std::string first_few(std::span<const std::string> phrases) {
  const std::size_t shown = std::min<std::size_t>(phrases.size(), 3);
  return fmt::format(
      "{}{}", fmt::join(phrases.first(shown), ", "),
      shown < phrases.size() ? fmt::format(", and {} more", phrases.size() - shown) : "");
}

std::vector<std::string> load_weights(const Model& model, const TensorMap& weights, bool partial) {
  TensorMap state;
  for_each_tensor(model.layers(), [&](const NamedTensor& own) { state[own.name] = own.tensor; });
  const auto [usable, mismatches] = match_weights(unwrapped(weights, state), state);
  if (!mismatches.empty() && (!partial || usable.empty())) {
    throw InvalidArgument("the weights do not fit the model: " + first_few(mismatches));
  }
  for (const auto& [name, tensor] : usable) {
    const at::Tensor& own = state.at(name);
    if (is_placeholder(own)) {
      overwrite(own, tensor);
    } else {
      own.detach().copy_(tensor);
    }
  }
  return mismatches;
}

}  // namespace millrace
