#include "experiments/cli/command_line.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "experiments/cli/config_file.h"
#include "experiments/cli/console.h"
#include "experiments/cli/flags.h"
#include "experiments/cli/parsers.h"
#include "experiments/cli/table.h"

namespace millrace::experiments {
namespace {

/// A flag cannot apply, given the value of another.
class Inapplicable : public InvalidArgument {
 public:
  Inapplicable(const std::string& message, std::string flag, std::string because_of)
      : InvalidArgument(message), flag(std::move(flag)), because_of(std::move(because_of)) {}

  std::string flag;
  std::string because_of;
};

/// Throws Inapplicable for flags that do not go together.
void check_combinations(const Config& config, Program program) {
  const auto refuse_if = [](bool wrong, std::string_view flag, std::string_view needs) {
    if (wrong) {
      throw Inapplicable(
          fmt::format("{} applies only with {}; give that, or leave out {}", flag, needs, flag),
          std::string(flag), std::string(needs.substr(0, needs.find(' '))));
    }
  };
  const bool online = std::ranges::count(config.schedules, "online") > 0;
  refuse_if(config.momentum && config.optimizer != "sgd", "--momentum", "--optimizer sgd");
  refuse_if(config.gamma && config.lr_schedule != "step", "--gamma", "--lr-schedule step");
  refuse_if(config.drop_last && config.stream != "batches", "--drop-last", "--stream batches");
  refuse_if(config.init_partial && config.init.empty(), "--init-partial", "--init");
  refuse_if(config.equal_balance && !config.stages && config.stage_counts.empty(),
            "--balance equal", "--stages");
  refuse_if(!config.mean.empty() && config.stddev.empty(), "--mean", "--std");
  refuse_if(!config.stddev.empty() && config.mean.empty(), "--std", "--mean");
  refuse_if(config.label_smoothing > 0 && config.loss == "mse", "--label-smoothing",
            "--loss cross-entropy");
  refuse_if(config.resume && config.out.empty(), "--resume", "--out");
  refuse_if(!config.mirror.empty() && !config.download, "--mirror", "--download");
  refuse_if(config.download && config.data.empty(), "--download", "--data");
  refuse_if(config.download && config.dataset != "cifar10" && !config.dataset.ends_with("mnist"),
            "--download", "--dataset cifar10, mnist or fashion-mnist");
  const std::int64_t most = config.max_microbatch_size.value_or(config.batch_size);
  refuse_if(most < config.batch_size && program != Program::eval &&
                std::ranges::none_of(config.schedules, accumulates),
            "--max-microbatch-size", "--schedule online or an exact one");
  refuse_if(config.microbatches && most * *config.microbatches < config.batch_size,
            "--microbatches", "--max-microbatch-size large enough for them");
  refuse_if((config.replicas > 1 || config.auto_replicas) && program != Program::eval &&
                std::ranges::none_of(config.schedules, takes_replicas),
            "--replicas", "--schedule online or an exact, pipelined one");
  refuse_if(config.device_count && config.profile.empty(), "--device-count", "--profile");
  refuse_if(config.online_delay && !online, "--online-delay", "--schedule online");
  refuse_if(config.online_damping && !online, "--online-damping", "--schedule online");
  refuse_if(config.online_reach && !online, "--online-reach", "--schedule online");
  refuse_if(config.online_ramp && !online, "--online-ramp", "--schedule online");
  refuse_if(config.tf32.has_value() && config.dtype == "float64", "--tf32", "--dtype float32");
  refuse_if(config.link_bandwidth && config.profile.empty(), "--link-bandwidth", "--profile");
  refuse_if(config.link_latency && config.profile.empty(), "--link-latency", "--profile");
  refuse_if(config.depth && config.model != "pixelnet" && config.model != "framenet", "--depth",
            "--model pixelnet or framenet");
  refuse_if(config.pool_every && config.model != "framenet", "--pool-every", "--model framenet");
  for (const char* flag :
       {"--optimizer", "--momentum", "--weight-decay", "--clip-norm", "--recompute"}) {
    refuse_if(config.given.contains(flag) && config.mode != "train", flag, "--mode train");
  }

  const auto refuse_beside = [&](const char* flag, std::initializer_list<const char*> others) {
    for (const char* other : others) {
      if (config.given.contains(flag) && config.given.contains(other)) {
        throw Inapplicable(
            fmt::format("{} cannot apply beside {}; leave out one of them", other, flag), other,
            flag);
      }
    }
  };
  refuse_beside("--input-shape", {"--resolution"});
  refuse_beside("--resume", {"--overwrite"});
  refuse_beside("--seeds", {"--seed"});
  if (config.normalize) {
    refuse_beside("--mean", {"--normalize"});
  }
  for (const char* flag : {"--dataset", "--data"}) {
    if (is_timing(program)) {
      refuse_beside(flag, {"--resolution", "--input-shape", "--outputs"});
    }
  }
  refuse_beside("--profile", {"--dtype",     "--depth",       "--pool-every",     "--resolution",
                              "--outputs",   "--input-shape", "--dataset",        "--data",
                              "--seed",      "--threads",     "--link",           "--layout",
                              "--optimizer", "--momentum",    "--weight-decay",   "--mode",
                              "--seconds",   "--trace",       "--cuda-graphs",    "--kernels",
                              "--executor",  "--tf32",        "--cudnn-benchmark"});
}

/// Whether the command line has this flag, or another that decides the same thing.
bool is_superseded(const std::string& flag, const std::set<std::string>& command_line) {
  const std::vector<std::set<std::string>> rivals{{flag},
                                                  {"--epochs", "--steps"},
                                                  {"--seed", "--seeds"},
                                                  {"--normalize", "--mean"},
                                                  {"--normalize", "--std"},
                                                  {"--stages", "--plan"},
                                                  {"--balance", "--plan"},
                                                  {"--resume", "--overwrite"}};
  return std::ranges::any_of(rivals, [&](const std::set<std::string>& group) {
    return group.contains(flag) && std::ranges::any_of(group, [&](const std::string& rival) {
             return command_line.contains(rival);
           });
  });
}

/// The flag of the command line, if any, that asks for a pipeline which a setting of the config
/// file does not suit.
std::optional<std::string> overruling_flag(const Setting& setting, const Config& command_line) {
  const std::vector<std::string>& schedules = command_line.schedules;
  // A file's micro-batches are meant for its exact schedule; `online` chooses its own.
  if (command_line.given.contains("--schedule") &&
      ((setting.flag == "--microbatches" && std::ranges::none_of(schedules, is_exact)) ||
       (setting.flag == "--chunks" && std::ranges::count(schedules, "interleaved") == 0))) {
    return "--schedule";
  }
  if (setting.flag == "--stages" && !command_line.balance.empty() &&
      setting.value != fmt::to_string(command_line.balance.size())) {
    return "--balance";
  }
  if (setting.flag == "--balance" && setting.value != "equal" &&
      command_line.given.contains("--stages") &&
      command_line.stages != std::ranges::count(setting.value, ',') + 1) {
    return "--stages";
  }
  return std::nullopt;
}

std::string help_of(const CLI::Option& option) {
  constexpr std::size_t kIndent = 28;
  std::string text = fmt::format("  --{}", fmt::join(option.get_lnames(), ", --"));
  if (option.get_expected_max() > 0) {
    text += " " + option.get_type_name();
  }
  for (const std::string& line : wrapped(option.get_description(), kColumns - kIndent)) {
    const std::size_t taken = text.size() - (text.rfind('\n') + 1);
    text +=
        taken < kIndent - 1 ? std::string(kIndent - taken, ' ') : "\n" + std::string(kIndent, ' ');
    text += line;
  }
  return text;
}

/// The text of `--help`, in 80 columns. CLI11's own does not wrap before its version 2.5.
std::string help_text(const CLI::App& app, const std::string& example) {
  std::string text =
      fmt::format("{}\n\nUsage: {} [OPTIONS]\n",
                  fmt::join(wrapped(app.get_description(), kColumns), "\n"), app.get_name());
  for (const std::string& group : app.get_groups()) {
    text += fmt::format("\n{}:\n", group);
    for (const CLI::Option* option : app.get_options()) {
      text += option->get_group() == group ? help_of(*option) + "\n" : "";
    }
  }
  return fmt::format("{}\nExample:\n  {}", text,
                     fmt::join(wrapped(app.get_name() + " " + example, kColumns - 6), " \\\n    "));
}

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

void store_value(const Flag& flag, const std::string& text, Config& config) {
  if (!flag.value.is_optional && (text.empty() || text.starts_with("--"))) {
    throw InvalidArgument(fmt::format("{} needs a value; see --help", flag.name()));
  }
  try {
    flag.value.store(config, text);
  } catch (const Expected& expected) {
    throw InvalidArgument(
        fmt::format("{} cannot be '{}'; give {}", flag.name(), text, expected.what()));
  }
}

/// A program's flags, and the values that they have been given so far.
class FlagParser {
 public:
  explicit FlagParser(Program program)
      : app_(about(program).description, name_of(program)), example_(about(program).example) {
    app_.set_version_flag("--version", [program] { return version_text(program); });
    app_.allow_extras();
    for (const auto& [heading, flags] : flag_table()) {
      for (const Flag& flag : flags) {
        if (flag.is_for(program)) {
          add_option(flag)->group(heading);
        }
      }
    }
  }

  /// Returns false after answering `--help` or `--version`.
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

  Config config;

 private:
  CLI::Option* add_option(const Flag& flag) {
    const FlagValue& value = flag.value;
    if (value.toggle != nullptr) {
      return app_.add_flag(flag.names, config.*value.toggle, flag.help_text());
    }
    const auto store = [this, &flag](const std::string& text) { store_value(flag, text, config); };
    // The last one wins, so that a script can pass its own flags and then its user's.
    return app_.add_option_function<std::string>(flag.names, store, flag.help_text())
        ->expected(value.is_optional ? 0 : 1, 1)
        ->take_last()
        ->type_name(value.placeholder);
  }

  CLI::App app_;
  std::string example_;
};

/// The settings of a config file for which the program has a flag. Those for other programs are
/// ignored, so that one recipe serves them all.
std::vector<Setting> settings_for(Program program, const std::filesystem::path& file) {
  FlagNames all;
  std::set<std::string> own;
  for (const FlagGroup& group : flag_table()) {
    for (const Flag& flag : group.flags) {
      for (const std::string& name : split_list(flag.names)) {
        all[name] = flag.name();
      }
      if (flag.is_for(program)) {
        own.insert(flag.name());
      }
    }
  }
  std::erase_if(all, [](const auto& name) { return name.second == "--config"; });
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
    config.lr = Adadelta().lr;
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
      // A flag wins over a setting that it rules out, as --optimizer adam does over `momentum`.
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
