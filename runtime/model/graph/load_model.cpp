// The front end for exported graphs.

#include <millrace/error.h>
#include <millrace/exported.h>

#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/model/graph/format.h"
#include "runtime/model/graph/program.h"
#include "runtime/util/errors.h"
#include "runtime/util/safetensors.h"

namespace millrace {
namespace graph {
namespace {

constexpr const char* kMetadataKey = "millrace_graph";
constexpr std::size_t kMostTextBytes = 64 << 20;

GraphSpec parse(std::string_view text) {
  if (text.size() > kMostTextBytes) {
    throw InvalidArgument(fmt::format("the graph has more than {} MiB", kMostTextBytes >> 20U));
  }
  GraphSpec spec = read_fields<GraphSpec>(kFormat.parse(text), kFormat);
  if (spec.inputs.empty() || spec.layers.empty()) {
    throw InvalidArgument("the graph has no input or no layers");
  }
  return spec;
}

/// A program for each mode.
struct Programs {
  Program training;
  Program evaluation;

  [[nodiscard]] const Program& for_mode(bool trains) const {
    return trains ? training : evaluation;
  }
};

std::vector<NamedTensor> state_of(const std::vector<StateSpec>& specs, const TensorMap& tensors,
                                  StoredTensors& usable) {
  std::vector<NamedTensor> state;
  for (const auto& [name, key, trainable] : specs) {
    if (!tensors.contains(key)) {
      throw InvalidArgument(fmt::format("the tensor '{}' is missing", key));
    }
    state.push_back({name, tensors.at(key)});
    usable[key] = std::make_shared<StoredTensor>(tensors.at(key), /*is_constant=*/false);
  }
  return state;
}

/// The tensors that no layer has as a parameter or a buffer.
StoredTensors constants_in(const GraphSpec& spec, const TensorMap& tensors) {
  StoredTensors constants;
  for (const auto& [key, tensor] : tensors) {
    constants[key] = std::make_shared<StoredTensor>(tensor, /*is_constant=*/true);
  }
  for (const LayerSpec& layer : spec.layers) {
    for (const auto* list : {&layer.parameters, &layer.buffers}) {
      for (const StateSpec& state : *list) {
        constants.erase(state.tensor);
      }
    }
  }
  return constants;
}

Layer layer_of(const LayerSpec& spec, const TensorMap& tensors, const StoredTensors& constants,
               bool is_trusted) try {
  StoredTensors usable;
  for (const ProgramSpec* program : {&spec.training, &spec.evaluation}) {
    for (const std::string& key : program->tensors) {
      if (constants.contains(key)) {
        usable[key] = constants.at(key);
      }
    }
  }
  Layer layer{.name = spec.name,
              .parameters = state_of(spec.parameters, tensors, usable),
              .buffers = state_of(spec.buffers, tensors, usable),
              .modes = {std::make_shared<TrainingMode>()}};
  const auto programs = std::make_shared<const Programs>(
      Programs{{spec.training, usable, is_trusted}, {spec.evaluation, usable, is_trusted}});
  layer.is_static = programs->training.is_static() && programs->evaluation.is_static();
  layer.forward = [programs, mode = layer.modes.front()](const Value& input) {
    Tensors outputs = programs->for_mode(mode->is_training()).run(input.tensors());
    return outputs.size() == 1 ? Value(outputs.front()) : Value(std::move(outputs));
  };
  return layer;
} catch (const std::exception&) {
  throw InvalidArgument(
      fmt::format("in layer '{}': {}", spec.name, message_of(std::current_exception())));
}

void require_like_example(const Tensors& input, const std::vector<at::ScalarType>& dtypes,
                          const std::vector<InputSpec>& example) {
  if (input.size() != example.size()) {
    throw Error(fmt::format("it takes {} tensor(s)", example.size()));
  }
  for (std::size_t i = 0; i < input.size(); ++i) {
    // Autocast's choices differ between kinds of device.
    const bool is_cast = at::autocast::is_autocast_enabled(input[i].device().type()) &&
                         input[i].is_floating_point() && c10::isFloatingType(dtypes[i]);
    if ((input[i].scalar_type() != dtypes[i] && !is_cast) ||
        input[i].dim() != std::ssize(example[i].shape)) {
      throw Error(fmt::format("its input {} is {} with {} dimensions, such as {}", i,
                              example[i].dtype, example[i].shape.size(), example[i].shape));
    }
  }
}

auto input_check_of(const GraphSpec& spec, bool is_trusted) {
  std::vector<at::ScalarType> dtypes;
  for (const InputSpec& input : spec.inputs) {
    dtypes.push_back(dtype_named(input.dtype));
  }
  const auto guards = std::make_shared<const Programs>(
      Programs{{spec.training_guards, {}, is_trusted}, {spec.evaluation_guards, {}, is_trusted}});
  return [guards, dtypes, example = spec.inputs](const Value& input, bool trains) {
    try {
      require_like_example(input.tensors(), dtypes, example);
      std::ignore = guards->for_mode(trains).run(input.tensors());
    } catch (const std::exception&) {
      std::vector<std::string> given;
      for (const at::Tensor& tensor : input.tensors()) {
        given.push_back(fmt::format("{} {}", c10::getDtypeNames(tensor.scalar_type()).first,
                                    tensor.sizes().vec()));
      }
      throw InvalidArgument(fmt::format("the exported graph cannot {} on {}: {}",
                                        trains ? "train" : "evaluate", fmt::join(given, ", "),
                                        message_of(std::current_exception())));
    }
  };
}

std::vector<Layer> layers_of(const GraphSpec& spec, const TensorMap& tensors, bool is_trusted) {
  const c10::InferenceMode normal_tensors(false);
  const StoredTensors constants = constants_in(spec, tensors);
  std::vector<Layer> layers;
  for (const LayerSpec& layer : spec.layers) {
    layers.push_back(layer_of(layer, tensors, constants, is_trusted));
  }
  layers.front().check_input = input_check_of(spec, is_trusted);
  return layers;
}

/// Calls `use` with the file's graph and its reader, and puts the file's name into its errors.
auto with_file(const std::filesystem::path& path, auto use) {
  const c10::InferenceMode normal_tensors(false);
  const auto file = std::make_shared<SafetensorsReader>(path);
  try {
    if (!file->metadata().contains(kMetadataKey)) {
      throw InvalidArgument("it holds tensors, but no graph; write it with millrace.export");
    }
    return use(parse(file->metadata().at(kMetadataKey)), file);
  } catch (const std::exception&) {
    throw InvalidArgument(
        fmt::format("cannot use {}: {}", path.string(), message_of(std::current_exception())));
  }
}

}  // namespace
}  // namespace graph

std::vector<Layer> import_graph(std::string_view text, const TensorMap& tensors, bool is_trusted) {
  return graph::layers_of(graph::parse(text), tensors, is_trusted);
}

Model load_model(const std::filesystem::path& path, bool defers) {
  return graph::with_file(path, [&](const graph::GraphSpec& spec, const auto& file) {
    std::map<std::string, bool> trainable;
    for (const graph::LayerSpec& layer : spec.layers) {
      for (const graph::StateSpec& parameter : layer.parameters) {
        trainable[parameter.tensor] = parameter.trainable;
      }
    }
    TensorMap tensors = file->describe();
    for (auto& [key, tensor] : tensors) {
      const bool is_parameter = trainable.contains(key);
      tensor = defers && is_parameter ? tensor : file->read(key);
      tensor.set_requires_grad(is_parameter && trainable.at(key));
    }
    std::vector<Layer> layers = graph::layers_of(spec, tensors, /*is_trusted=*/false);
    layers.front().sources_fingerprint = defers ? weights_fingerprint(path) : 0;
    for (std::size_t i = 0; defers && i < layers.size(); ++i) {
      for (const graph::StateSpec& each : spec.layers[i].parameters) {
        layers[i].sources[each.name] = [file, key = each.tensor] { return file->read(key); };
      }
    }
    return Model(std::move(layers));
  });
}

std::vector<at::Tensor> load_example_input(const std::filesystem::path& path) {
  return graph::with_file(path, [](const graph::GraphSpec& spec, const auto& /*file*/) {
    Tensors zeros;
    for (const auto& [dtype, shape] : spec.inputs) {
      zeros.push_back(at::zeros({}, graph::dtype_named(dtype)).expand(shape));
    }
    return zeros;
  });
}

}  // namespace millrace
