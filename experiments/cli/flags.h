#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "experiments/cli/config.h"
#include "runtime/util/json_fields.h"

// The table of all flags. Parsing, `--help`, config files, the summary's options, the check on
// `--resume` and the check between ranks all follow from it. A new flag is a row in flags.cpp.

namespace millrace::experiments {

/// How a flag's text becomes a field of Config, and how that field is shown again.
struct FlagValue {
  /// What the help shows after the flag, such as "N".
  std::string placeholder{};
  /// Throws Expected.
  std::function<void(Config&, const std::string& text)> store{};
  /// Gives null for a flag that was not given and has no default.
  std::function<Json(const Config&)> json{};
  /// The field of a flag that takes no value. It replaces `store`.
  bool Config::* toggle = nullptr;
  /// Whether the flag may also stand alone, and then stores an empty text.
  bool is_optional = false;
  /// The names to choose from, with commas. They replace the "{}" in the flag's help.
  std::string choices{};
};

struct Flag {
  enum Trait : std::uint8_t {
    /// It decides the result, so `--resume` refuses another value than the checkpoint's.
    fixed = 1,
    /// Each rank may have its own value. All ranks must agree on the other flags.
    per_rank = 2,
    /// It is left out of the summary, the report and the check between ranks.
    unrecorded = 4,
  };

  /// Such as "--epochs,--max-epochs": the usual name, then any others.
  std::string names;
  /// The programs that have it, with one bit for each.
  unsigned programs;
  FlagValue value;
  /// `help_text` adds the default from Config, unless this ends with one in brackets.
  std::string help;
  unsigned traits = 0;

  [[nodiscard]] std::string name() const { return names.substr(0, names.find(',')); }
  [[nodiscard]] bool is_for(Program program) const;
  [[nodiscard]] std::string help_text() const;
};

/// The flags under one heading of the help.
struct FlagGroup {
  std::string heading;
  std::vector<Flag> flags;
};

const std::vector<FlagGroup>& flag_table();

/// The "options" of summary.json, with keys such as "batch_size".
Json flags_json(Program program, const Config& config);
/// The flags that are on or have a value, each with that value as text.
std::vector<std::pair<std::string, std::string>> flags_in_use(Program program,
                                                              const Config& config);
/// The values on which all ranks must agree, with keys such as "--batch-size".
Json shared_flags(Program program, const Config& config);
/// The flags that `--resume` may not change, with their values as a checkpoint stores them.
std::map<std::string, std::string> fixed_flags(const Config& config);

}  // namespace millrace::experiments
