#pragma once

#include <c10/util/Exception.h>

#include <exception>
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

}  // namespace millrace
