#pragma once

#include <millrace/interrupt.h>
#include <millrace/value.h>

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <optional>
#include <vector>

namespace millrace::python {

namespace py = pybind11;

using Tensors = std::vector<at::Tensor>;

void bind_errors(py::module_& module);
void bind_layers(py::module_& module);
void bind_pipeline(py::module_& module);

inline Value value_of(Tensors tensors) {
  return tensors.size() == 1 ? Value(tensors.front()) : Value(std::move(tensors));
}

/// A reference to a Python object that any thread may copy and drop without the GIL.
inline std::shared_ptr<py::object> shared(py::object object) {
  return {new py::object(std::move(object)), [](const py::object* owned) {
            const py::gil_scoped_acquire gil;
            delete owned;
          }};
}

/// Runs `work` without the GIL. While that waits, Python's signal handlers run, and an exception
/// from one of them ends it. So does `is_cancelled`.
template <class Work>
auto interruptibly(Work work, const std::function<bool()>& is_cancelled = {}) {
  std::optional<py::error_already_set> raised;
  try {
    const py::gil_scoped_release no_gil;
    const InterruptScope scope([&] {
      const py::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) {
        raised.emplace();
      }
      return raised || (is_cancelled && is_cancelled());
    });
    return work();
  } catch (...) {
    if (raised) {
      throw std::move(*raised);
    }
    throw;
  }
}

}  // namespace millrace::python
