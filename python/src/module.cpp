// millrace._C: the C++ API on flat lists of tensors. The package gives it Python's manners.

#include <millrace/safetensors.h>
#include <millrace/system.h>

#include "python/src/bindings.h"

PYBIND11_MODULE(_C, module) {
  using namespace millrace;  // NOLINT(google-build-using-namespace)
  python::bind_errors(module);
  python::bind_layers(module);
  python::bind_pipeline(module);
  module.def("rank", &rank);
  module.def("rank_count", &rank_count);
  module.def(
      "write_safetensors",
      [](const std::filesystem::path& path, const std::map<std::string, at::Tensor>& tensors,
         const std::map<std::string, std::string>& metadata) {
        write_safetensors(path, {tensors, metadata});
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}
