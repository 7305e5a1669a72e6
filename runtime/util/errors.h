#pragma once

#include <millrace/error.h>

#include <c10/util/Exception.h>

#include <exception>
#include <new>
#include <string>

namespace millrace {

/// What an exception says, without the C++ backtrace that libtorch appends.
inline std::string message_of(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception of unknown type";
  }
}

inline std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

/// The exception that the nested ones were thrown for.
inline std::exception_ptr root_cause(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const std::nested_exception& outer) {
    return outer.nested_ptr() ? root_cause(outer.nested_ptr()) : exception;
  } catch (...) {
    return exception;
  }
}

template <class... Types>
bool is_any_of(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const std::exception& error) {
    return (... || (dynamic_cast<const Types*>(&error) != nullptr));
  } catch (...) {
    return false;
  }
}

inline bool is_out_of_memory(const std::exception_ptr& exception) {
  return is_any_of<OutOfMemory, DoesNotFit, c10::OutOfMemoryError, std::bad_alloc>(
      root_cause(exception));
}

}  // namespace millrace
