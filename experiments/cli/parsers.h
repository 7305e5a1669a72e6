#pragma once

#include <millrace/error.h>

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

// From a flag's text to its value. Each function throws Expected.

namespace millrace::experiments {

/// Thrown with what a flag accepts; the caller adds the flag and the value.
class Expected : public Error {
 public:
  using Error::Error;
};

/// At commas, without spaces.
std::vector<std::string> split_list(const std::string& list);

/// Counts stop at 2^31 - 1, so the product of two cannot overflow.
int parse_count(const std::string& text, int least = 1, int most = std::numeric_limits<int>::max());
std::vector<int> parse_counts(const std::string& text);
/// Any whole numbers.
std::vector<int> parse_balance(const std::string& text);
/// Not negative.
double parse_real(const std::string& text);
/// Of either sign.
std::vector<double> parse_reals(const std::string& text);
/// Up to 1, from such as 0.6 or 60%.
double parse_share(const std::string& text);
std::uint64_t parse_seed(const std::string& text);

/// Such as 512MiB or 16GB.
std::int64_t parse_bytes(const std::string& text);
/// Bytes a second, from such as 25GB/s or 100Gbit/s.
double parse_bandwidth(const std::string& text);
/// Seconds, from such as 5us or 0.2ms.
double parse_duration(const std::string& text);

}  // namespace millrace::experiments
