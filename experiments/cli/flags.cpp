#include "experiments/cli/flags.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "experiments/cli/combinations.h"
#include "experiments/cli/config_file.h"
#include "experiments/cli/console.h"
#include "experiments/cli/flag_list.h"
#include "experiments/cli/help.h"

namespace millrace::experiments {
namespace {

struct About {
  const char* name;
  const char* description;
  const char* example;
};

const About& about(Program program) {
  static constexpr std::array kPrograms{
      About{"millrace-train", "Trains a model on a pipeline of stages.",
            "--data DIR --model resnet20 --stages 4 --normalize --out runs/a"},
      About{"millrace-compare",
            "Compares pipelined schedules with sequential training from the same weights.",
            "--data DIR --stages 2,4,8 --seeds 0,1,2 --schedule online,1f1b"},
      About{"millrace-balance",
            "Plans a model's stages, runs the plan, and shows predicted beside measured.",
            "--model resnet50 --stages 2 --out runs/b"},
      About{"millrace-speedup",
            "Measures throughput and latency on random input, by number of stages.",
            "--model resnet20 --batch-size 1 --stages 1,2,4"},
      About{"millrace-eval", "Gives the loss and accuracy of saved weights on the test set.",
            "--data DIR --init runs/a/model.safetensors"}};
  return kPrograms.at(static_cast<std::size_t>(program));
}

std::string version_text(Program program) {
  const SystemInfo system = system_info();
  const auto or_none = [](const std::string& text) { return text.empty() ? "not built in" : text; };
  return fmt::format("{} {}\nlibtorch {}\nCUDA {}\nNCCL {}", name_of(program), system.version,
                     system.libtorch, or_none(system.cuda), or_none(system.nccl));
}

/// Turns --batch_size=32 into --batch-size=32.
void dash_flag_name(std::string& argument) {
  if (argument.starts_with("--")) {
    std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
  }
}

/// A program's flags, and the values that they have been given so far.
class FlagParser {
 public:
  explicit FlagParser(Program program)
      : app_(about(program).description, name_of(program)), example_(about(program).example) {
    app_.set_version_flag("--version", [program] { return version_text(program); });
    app_.allow_extras();
    declare_flags(app_, program, config);
  }

  /// False if it has answered `--help` or `--version`.
  bool parse(std::vector<std::string> arguments) {
    std::ranges::reverse(arguments);  // CLI11 takes them from the back.
    try {
      app_.parse(arguments);
    } catch (const CLI::CallForHelp&) {
      print_result(help_text(app_, example_));
      return false;
    } catch (const CLI::CallForVersion& version) {
      print_result(version.what());
      return false;
    } catch (const CLI::ParseError& error) {
      throw InvalidArgument(fmt::format("{}; see --help", error.what()));
    }
    if (const std::vector<std::string> extras = app_.remaining(); !extras.empty()) {
      throw InvalidArgument(fmt::format("'{}' is not a flag; --help lists them", extras.front()));
    }
    for (const CLI::Option* option : app_.parse_order()) {
      config.given.insert(option->get_name());
    }
    return true;
  }

  void add_names_to(FlagNames& names) const {
    for (const CLI::Option* option : app_.get_options()) {
      for (const std::string& name : option->get_lnames()) {
        names["--" + name] = option->get_name();
      }
    }
  }

  Config config;

 private:
  CLI::App app_;
  std::string example_;
};

/// Those of the file that the program has flags for, so that one recipe serves all programs.
std::vector<Setting> settings_for(Program program, const std::filesystem::path& file) {
  FlagNames all;
  for (const Program each :
       {Program::train, Program::compare, Program::balance, Program::speedup, Program::eval}) {
    FlagParser(each).add_names_to(all);
  }
  std::erase_if(all, [](const auto& name) {
    return name.second == "--help" || name.second == "--version" || name.second == "--config";
  });
  FlagNames own;
  FlagParser(program).add_names_to(own);
  std::vector<Setting> settings = read_config_file(file, all);
  std::erase_if(settings, [&](const Setting& setting) { return !own.contains(setting.flag); });
  return settings;
}

void announce_leaving_out(const Setting& setting, std::string_view because_of) {
  print_notice(fmt::format("{}: {} does not apply with this {}, and is left out.", setting.place,
                           setting.flag, because_of));
}

Config combine(Program program, const std::vector<Setting>& settings,
               const std::vector<std::string>& arguments) {
  FlagParser parser(program);
  for (const Setting& setting : settings) {
    try {
      parser.parse({setting.flag + "=" + setting.value});
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(fmt::format("{}: {}", setting.place, error.what()));
    }
  }
  parser.parse(arguments);
  Config& config = parser.config;
  if (config.optimizer == "adadelta" && !config.given.contains("--lr")) {
    config.lr = 1;
  }
  check_combinations(config, program);
  return config;
}

}  // namespace

const char* name_of(Program program) { return about(program).name; }

std::optional<Config> parse_flags(Program program, std::vector<std::string> arguments) {
  std::ranges::for_each(arguments, dash_flag_name);
  FlagParser command_line(program);
  if (!command_line.parse(arguments)) {
    return std::nullopt;
  }
  const std::set<std::string>& given = command_line.config.given;
  std::vector<Setting> settings;
  if (!command_line.config.config_file.empty()) {
    settings = settings_for(program, command_line.config.config_file);
  }
  std::erase_if(settings,
                [&](const Setting& setting) { return is_superseded(setting.flag, given); });
  std::erase_if(settings, [&](const Setting& setting) {
    const std::optional<std::string> flag = overruling_flag(setting, command_line.config);
    if (flag) {
      announce_leaving_out(setting, *flag);
    }
    return flag.has_value();
  });
  while (true) {
    try {
      return combine(program, settings, arguments);
    } catch (const Inapplicable& error) {
      // The file's momentum, say, gives way to --optimizer adam.
      const auto setting = std::ranges::find(settings, error.flag, &Setting::flag);
      if (setting == settings.end() || given.contains(error.flag) ||
          !given.contains(error.because_of)) {
        throw;
      }
      announce_leaving_out(*setting, error.because_of);
      settings.erase(setting);
    }
  }
}

}  // namespace millrace::experiments
