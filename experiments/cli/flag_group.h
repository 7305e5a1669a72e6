#pragma once

#include <millrace/error.h>

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "experiments/cli/parsers.h"
#include "experiments/text.h"

namespace millrace::experiments {

/// Stores a flag's value, or throws Expected.
using Parser = std::function<void(const std::string&)>;

template <class Field, class Parse>
Parser store(Field& field, Parse parse) {
  return [&field, parse](const std::string& value) { field = parse(value); };
}

template <class Field>
Parser text(Field& field) {
  return store(field, std::identity());
}

template <class Field>
Parser count(Field& field, int least = 1) {
  return store(field, [least](const std::string& value) { return parse_count(value, least); });
}

template <class Field>
Parser count_up_to(int most, Field& field) {
  return store(field, [most](const std::string& value) { return parse_count(value, 1, most); });
}

template <class Field>
Parser real(Field& field) {
  return store(field, parse_real);
}

/// Declares the flags under one heading of the help.
class Group {
 public:
  Group(CLI::App& app, std::string heading) : app_(app), heading_(std::move(heading)) {}

  void toggle(const std::string& name, bool& field, const std::string& help) {
    app_.add_flag(name, field, help)->group(heading_);
  }

  void value(const std::string& names, const std::string& placeholder, Parser parse,
             const std::string& help) {
    const auto store = [name = names.substr(0, names.find(',')),
                        parse = std::move(parse)](const std::string& given) {
      if (given.empty() || given.starts_with("--")) {
        throw InvalidArgument(fmt::format("{} needs a value; see --help", name));
      }
      try {
        parse(given);
      } catch (const Expected& expected) {
        throw InvalidArgument(
            fmt::format("{} cannot be '{}'; give {}", name, given, expected.what()));
      }
    };
    // The last one wins, so that a script can pass its own flags and then its user's.
    app_.add_option_function<std::string>(names, store, help)
        ->take_last()
        ->type_name(placeholder)
        ->group(heading_);
  }

  /// Without a value it means "on".
  void on_or_off(const std::string& name, std::string& field, const std::string& help) {
    const auto store = [name, &field](const std::string& written) {
      const std::string given = lower_case(written);
      const bool off = given == "off" || given == "false";
      if (!off && !given.empty() && given != "on" && given != "true") {
        throw InvalidArgument(fmt::format("{} cannot be '{}'; give on or off", name, given));
      }
      field = off ? "off" : "on";
    };
    app_.add_option_function<std::string>(name, store, help)
        ->expected(0, 1)
        ->take_last()
        ->type_name("on|off")
        ->group(heading_);
  }

  void choice(const std::string& name, std::string& field, const std::vector<std::string>& choices,
              const std::string& help, const std::string& usual = {}) {
    const std::string list = fmt::format("{}", fmt::join(choices, ", "));
    const auto parse = [&field, choices, list](const std::string& given) {
      if (std::ranges::count(choices, given) == 0) {
        throw Expected("one of " + list);
      }
      field = given;
    };
    value(name, "NAME", parse,
          fmt::format("{}: {} [{}]", help, list,
                      !usual.empty()  ? usual
                      : field.empty() ? choices.front()
                                      : field));
  }

 private:
  CLI::App& app_;
  std::string heading_;
};

}  // namespace millrace::experiments
