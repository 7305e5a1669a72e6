#include "experiments/programs/program.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include "experiments/cli/command_line.h"
#include "experiments/cli/console.h"
#include "experiments/cli/process.h"
#include "experiments/programs/membership.h"
#include "experiments/results/run_folder.h"
#include "experiments/training/other_ranks.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/util/errors.h"

namespace millrace::experiments {
namespace {

constexpr int kExitDone = 0;
constexpr int kExitFailed = 1;
constexpr int kExitWrongInput = 2;

int status_when_unfinished() {
  return stop_signal() != 0 ? exit_status_for_signal(stop_signal()) : kExitFailed;
}

Exit exit_of(c10::function_ref<Exit()> work) {
  try {
    return work();
  } catch (const InvalidArgument& error) {
    return {kExitWrongInput, error.what()};
  } catch (const RankLost& error) {
    return {status_when_unfinished(), error.what()};
  } catch (...) {
    return {kExitFailed, message_of(std::current_exception())};
  }
}

Exit lead(Program program, const Config& config, bool (*body)(const Config&)) {
  const Exit exit = exit_of([&] {
    if (program != Program::train && program != Program::compare) {
      require_no_training_in(config.out);
    }
    return Exit{body(config) ? kExitDone : status_when_unfinished()};
  });
  if (config.ranks != nullptr) {
    config.ranks->broadcast(exit);
  }
  return exit;
}

Exit follow(const Config& config) {
  Exit exit = serve_rank_0(config);
  if (exit.status == kExitFailed && exit.error.empty()) {
    exit.error = "the run has failed or diverged; rank 0 has the details";
  }
  return exit;
}

}  // namespace

int run_program(Program program, std::span<char* const> argv, bool (*body)(const Config&)) {
  configure_process();
  World* world = nullptr;
  std::optional<Membership> membership;
  const Exit exit = exit_of([&] {
    std::optional<Config> config = parse_flags(program, {argv.begin() + 1, argv.end()});
    if (!config) {
      return Exit{kExitDone};
    }
    world = world_of(rank_options(*config));
    if (world != nullptr) {
      config->ranks = &membership.emplace(*world, program, *config).channel();
    }
    return world == nullptr || world->leads() ? lead(program, *config, body) : follow(*config);
  });
  if (!exit.error.empty()) {
    print_notice(fmt::format(
        "{}{}: error: {}", name_of(program),
        world == nullptr || world->leads() ? "" : fmt::format(", rank {}", world->rank()),
        exit.error));
  }
  if (world != nullptr) {
    world->leave();
  }
  return exit.status;
}

}  // namespace millrace::experiments
