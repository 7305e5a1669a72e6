// Layers from exported graphs and from Python callables.

#include <millrace/error.h>
#include <millrace/exported.h>
#include <millrace/model.h>
#include <millrace/safetensors.h>

#include "python/src/bindings.h"

namespace millrace::python {
namespace {

using NamedList = std::vector<std::pair<std::string, at::Tensor>>;

/// The `training` flag of one `torch.nn.Module`.
class PythonMode final : public TrainingMode {
 public:
  explicit PythonMode(py::object module) : module_(shared(std::move(module))) {}

  [[nodiscard]] bool is_training() const override {
    const py::gil_scoped_acquire gil;
    return module_->attr("training").cast<bool>();
  }

  void train(bool on) override {
    const py::gil_scoped_acquire gil;
    module_->attr("training") = on;
  }

 private:
  std::shared_ptr<py::object> module_;
};

std::vector<NamedTensor> named_tensors(const NamedList& list) {
  std::vector<NamedTensor> named;
  for (const auto& [name, tensor] : list) {
    named.push_back({name, tensor});
  }
  return named;
}

Layer python_layer(std::string name, py::object function, const NamedList& parameters,
                   const NamedList& buffers, const std::vector<py::object>& modules) {
  Layer layer{.name = std::move(name),
              .forward =
                  [call = shared(std::move(function))](const Value& input) {
                    const py::gil_scoped_acquire gil;
                    return value_of((*call)(input.tensors()).cast<Tensors>());
                  },
              .parameters = named_tensors(parameters),
              .buffers = named_tensors(buffers)};
  for (const py::object& module : modules) {
    layer.modes.push_back(std::make_shared<PythonMode>(module));
  }
  return layer;
}

/// Lets `judge(tensors, trains, reason)` decide on the inputs that the layer would refuse.
void on_refusal(Layer& layer, py::object judge) {
  layer.check_input = [check = layer.check_input, call = shared(std::move(judge))](
                          const Value& input, bool trains) {
    try {
      check(input, trains);
    } catch (const InvalidArgument& refusal) {
      const py::gil_scoped_acquire gil;
      if (const py::object reason = (*call)(input.tensors(), trains, refusal.what());
          !reason.is_none()) {
        throw InvalidArgument(reason.cast<std::string>());
      }
    }
  };
}

/// Each source gives a tensor, or None for one that only rank 0 can make.
void take_sources(Layer& layer, const py::dict& by_name, std::uint32_t fingerprint) {
  layer.sources_fingerprint = fingerprint;
  for (const auto& [name, parameter] : layer.parameters) {
    if (by_name.contains(name)) {
      layer.sources[name] = [call = shared(by_name[name.c_str()])] {
        const py::gil_scoped_acquire gil;
        return (*call)().cast<std::optional<at::Tensor>>().value_or(at::Tensor());
      };
    }
  }
}

}  // namespace

void bind_layers(py::module_& module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::class_<Layer>(module, "Layer", py::module_local())
      .def_readonly("name", &Layer::name)
      .def(
          "__call__",
          [](const Layer& layer, Tensors input) {
            return layer.forward(value_of(std::move(input))).tensors();
          },
          WithoutGil())
      .def("train",
           [](const Layer& layer, bool on) {
             for (const auto& mode : layer.modes) {
               mode->train(on);
             }
           })
      .def("on_refusal", &on_refusal)
      .def("take_sources", &take_sources);
  module.def("placeholder",
             [](const at::Tensor& like) { return placeholder(like.sizes(), like.scalar_type()); });
  module.def("is_placeholder", &is_placeholder);
  module.def("weight_sources", &weight_sources);
  module.def("weights_fingerprint", &weights_fingerprint);
  module.def("import_graph", &import_graph, WithoutGil());
  module.def("without_last_tensor", [] {
    return Layer{.forward =
                     [](const Value& input) {
                       return value_of({input.tensors().begin(), input.tensors().end() - 1});
                     },
                 .is_static = true};
  });
  module.def("python_layer", &python_layer);
}

}  // namespace millrace::python
