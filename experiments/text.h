#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace millrace::experiments {

/// Of ASCII alone, so that the locale never changes what is found.
inline std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') {
      letter = static_cast<char>(letter - 'A' + 'a');
    }
  }
  return text;
}

/// Such as "2 stages".
inline std::string counted(std::int64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

}  // namespace millrace::experiments
