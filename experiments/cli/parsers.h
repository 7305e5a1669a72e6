#pragma once

#include <millrace/error.h>

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

// Each function turns a flag's text into its value, or throws Expected.

namespace millrace::experiments {

/// The message says what a flag accepts. The caller adds the flag and the refused value.
class Expected : public Error {
 public:
  using Error::Error;
};

/// Splits at commas, and drops spaces.
std::vector<std::string> split_list(const std::string& list);
/// Gives an empty list for "auto".
std::vector<std::string> parse_devices(const std::string& text);
/// An empty text means "on".
bool parse_on_or_off(const std::string& text);

/// Counts stop at 2^31 - 1, so the product of two cannot overflow.
int parse_count(const std::string& text, int least = 1, int most = std::numeric_limits<int>::max());
std::vector<int> parse_counts(const std::string& text);
/// Takes 1,28,28 or 1x28x28.
std::vector<std::int64_t> parse_shape(std::string text);
/// Takes whole numbers of either sign; the library checks them.
std::vector<int> parse_balance(const std::string& text);
std::uint64_t parse_seed(const std::string& text);

/// Refuses a negative number.
double parse_real(const std::string& text);
/// Takes numbers of either sign.
std::vector<double> parse_reals(const std::string& text);
std::vector<double> parse_deviations(const std::string& text);
double parse_smoothing(const std::string& text);
/// Takes 0.6 or 60%, and gives 0.6.
double parse_share(const std::string& text);

/// Takes a size such as 512MiB or 16GB.
std::int64_t parse_bytes(const std::string& text);
/// Takes a rate such as 25GB/s or 100Gbit/s, and gives bytes per second.
double parse_bandwidth(const std::string& text);
// These two take a time such as 5us or 0.2ms, and give seconds.
double parse_duration(const std::string& text);
double parse_timeout(const std::string& text);

}  // namespace millrace::experiments
