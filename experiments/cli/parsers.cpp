#include "experiments/cli/parsers.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <string_view>

#include "experiments/text.h"

namespace millrace::experiments {
namespace {

/// Whether all of `text` is a number, which is then in `number`. CLI11's own conversions read "010"
/// as octal.
template <class Number>
bool read_number(const std::string& text, Number& number) {
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc() && stop == end;
}

struct Quantity {
  double number = -1;
  std::string unit{};
};

/// Splits a text such as "5 us". The number is negative if the text does not start with one.
Quantity read_quantity(const std::string& text) {
  Quantity quantity;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, quantity.number);
  if (error != std::errc() || !std::isfinite(quantity.number)) {
    return {};
  }
  quantity.unit.assign(stop, end);
  std::erase(quantity.unit, ' ');
  return quantity;
}

bool remove_suffix(std::string& text, std::string_view suffix) {
  const bool found = text.ends_with(suffix);
  text.resize(text.size() - (found ? suffix.size() : 0));
  return found;
}

/// The factor of a unit's prefix: "", "k", "ki", "m" and so on. NaN for anything else.
double factor_of(std::string prefix) {
  prefix = lower_case(prefix);
  if (prefix.empty()) {
    return 1;
  }
  const bool binary = remove_suffix(prefix, "i");
  const std::size_t power = std::string_view("kmgt").find(prefix);
  return prefix.size() == 1 && power != std::string_view::npos
             ? std::pow(binary ? 1024 : 1000, static_cast<double>(power + 1))
             : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace

std::vector<std::string> split_list(const std::string& list) {
  std::vector<std::string> items(1);
  for (const char character : list) {
    if (character == ',') {
      items.emplace_back();
    } else if (character != ' ') {
      items.back() += character;
    }
  }
  return items;
}

std::vector<std::string> parse_devices(const std::string& text) {
  return text == "auto" ? std::vector<std::string>() : split_list(text);
}

bool parse_on_or_off(const std::string& text) {
  const std::string word = lower_case(text);
  const bool is_on = word.empty() || word == "on" || word == "true";
  if (!is_on && word != "off" && word != "false") {
    throw Expected("on or off");
  }
  return is_on;
}

int parse_count(const std::string& text, int least, int most) {
  int number = 0;
  if (!read_number(text, number) || number < least || number > most) {
    throw Expected(fmt::format("a whole number from {} to {}", least, most));
  }
  return number;
}

std::vector<int> parse_counts(const std::string& text) {
  std::vector<int> counts;
  for (const std::string& item : split_list(text)) {
    if (!read_number(item, counts.emplace_back()) || counts.back() < 1) {
      throw Expected("whole numbers from 1 up, with commas between them");
    }
  }
  return counts;
}

std::vector<std::int64_t> parse_shape(std::string text) {
  std::ranges::replace(text, 'x', ',');
  const std::vector<int> sizes = parse_counts(text);
  return {sizes.begin(), sizes.end()};
}

std::vector<int> parse_balance(const std::string& text) {
  std::vector<int> balance;
  for (const std::string& item : split_list(text)) {
    if (!read_number(item, balance.emplace_back())) {
      throw Expected("layer counts such as 3,3,3,-1, or equal");
    }
  }
  return balance;
}

double parse_real(const std::string& text) {
  double number = 0;
  if (!read_number(text, number) || !std::isfinite(number) || number < 0) {
    throw Expected("a number of 0 or more, such as 0.01 or 1e-3");
  }
  return number;
}

std::vector<double> parse_reals(const std::string& text) {
  std::vector<double> numbers;
  for (const std::string& item : split_list(text)) {
    if (!read_number(item, numbers.emplace_back()) || !std::isfinite(numbers.back())) {
      throw Expected("numbers with commas between them, such as 0.485,0.456,0.406");
    }
  }
  return numbers;
}

std::vector<double> parse_deviations(const std::string& text) {
  std::vector<double> deviations = parse_reals(text);
  if (std::ranges::min(deviations) <= 0) {
    throw Expected("numbers above 0, such as 0.229,0.224,0.225");
  }
  return deviations;
}

double parse_smoothing(const std::string& text) {
  const double share = parse_real(text);
  if (share >= 1) {
    throw Expected("a number of 0 or more and below 1, such as 0.1");
  }
  return share;
}

double parse_share(const std::string& text) {
  const auto [number, unit] = read_quantity(text);
  const double share = unit == "%" ? number / 100 : number;
  if ((!unit.empty() && unit != "%") || share <= 0 || share > 1) {
    throw Expected("a share above 0 and up to 1, such as 0.6 or 60%");
  }
  return share;
}

std::uint64_t parse_seed(const std::string& text) {
  std::uint64_t seed = 0;
  if (!read_number(text, seed)) {
    throw Expected("a whole number from 0 to 2^64 - 1");
  }
  return seed;
}

std::int64_t parse_bytes(const std::string& text) {
  auto [number, unit] = read_quantity(text);
  unit = lower_case(unit);
  remove_suffix(unit, "b");
  const double bytes = number * factor_of(unit);
  if (bytes >= 1 && bytes <= 1e18) {
    return std::llround(bytes);
  }
  throw Expected("a size such as 512MiB or 16GB, or a number of bytes");
}

double parse_bandwidth(const std::string& text) {
  auto [number, unit] = read_quantity(text);
  const bool is_per_second = remove_suffix(unit, "/s") || remove_suffix(unit, "ps");
  // As in Gb/s and Gbps. Without "per second", a small b is more likely a careless B.
  const bool in_bits = remove_suffix(unit, "bit") || (is_per_second && remove_suffix(unit, "b"));
  if (!in_bits && !remove_suffix(unit, "B")) {
    remove_suffix(unit, "b");
  }
  const double rate = number * factor_of(unit) / (in_bits ? 8 : 1);
  // Anything slower is a number whose unit has been forgotten.
  if (rate >= 1000 && std::isfinite(rate)) {
    return rate;
  }
  throw Expected("a rate such as 25GB/s or 100Gbit/s, or at least 1000 bytes a second");
}

double parse_duration(const std::string& text) {
  const auto [number, unit] = read_quantity(text);
  for (const auto& [name, seconds] : {std::pair{"", 1.0},
                                      {"s", 1.0},
                                      {"ms", 1e-3},
                                      {"us", 1e-6},
                                      {"\xC2\xB5s", 1e-6},
                                      {"ns", 1e-9}}) {
    if (unit == name && number >= 0 && number * seconds <= 1e6) {
      return number * seconds;
    }
  }
  throw Expected("a time such as 5us, 0.2ms or 2s, up to 1e6 seconds");
}

double parse_timeout(const std::string& text) {
  const double seconds = parse_duration(text);
  if (seconds < 1) {
    throw Expected("at least 1 second");
  }
  return seconds;
}

}  // namespace millrace::experiments
