// From the library's exceptions to those of millrace.errors.

#include <millrace/error.h>

#include <torch/csrc/Exceptions.h>

#include "python/src/bindings.h"

namespace millrace::python {
namespace {

/// The exception that Python code raised behind this one, or None.
py::object python_cause(const std::exception_ptr& exception) {
  if (!exception) {
    return py::none();
  }
  try {
    std::rethrow_exception(exception);
  } catch (const py::error_already_set& error) {
    PyException_SetTraceback(error.value().ptr(), error.trace() ? error.trace().ptr() : Py_None);
    return error.value();
  } catch (const python_error& error) {
    // That is how autograd reports the error of a Python backward pass.
    if (error.value == nullptr || !PyExceptionInstance_Check(error.value)) {
      return py::none();
    }
    PyException_SetTraceback(error.value, error.traceback != nullptr ? error.traceback : Py_None);
    return py::reinterpret_borrow<py::object>(error.value);
  } catch (const StageError& error) {
    return python_cause(error.cause());
  } catch (const std::nested_exception& outer) {
    return python_cause(outer.nested_ptr());
  } catch (...) {
    return py::none();
  }
}

template <class... Fields>
void raise(const char* type, const Error& error, const Fields&... fields) {
  // A message may quote a damaged file.
  const py::object message = py::bytes(error.what()).attr("decode")("utf-8", "replace");
  const py::object raised = py::module_::import("millrace.errors").attr(type)(message, fields...);
  if (const py::object cause = python_cause(std::current_exception()); !cause.is_none()) {
    raised.attr("__cause__") = cause;
  }
  py::set_error(py::type::of(raised), raised);
}

void translate(std::exception_ptr exception) {
  try {
    std::rethrow_exception(std::move(exception));
  } catch (const DoesNotFit& error) {
    raise("DoesNotFit", error);
  } catch (const InvalidArgument& error) {
    raise("InvalidArgument", error);
  } catch (const OutOfMemory& error) {
    raise("OutOfMemory", error, error.stage(), error.layer());
  } catch (const StageError& error) {
    raise("StageError", error, error.stage(), error.layer());
  } catch (const NonFiniteLoss& error) {
    raise("NonFiniteLoss", error, error.step());
  } catch (const NonFiniteState& error) {
    raise("NonFiniteState", error);
  } catch (const RankLost& error) {
    raise("RankLost", error, error.rank());
  } catch (const Error& error) {
    raise("Error", error);
  } catch (const c10::Error& error) {
    py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

}  // namespace

void bind_errors(py::module_& /*module*/) { py::register_local_exception_translator(translate); }

}  // namespace millrace::python
