#include "experiments/programs/program.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include "experiments/cli/command_line.h"
#include "experiments/cli/console.h"
#include "experiments/cli/process.h"
#include "experiments/programs/membership.h"
#include "experiments/results/run_folder.h"
#include "experiments/training/errands.h"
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

Ending ending_of(c10::function_ref<Ending()> work) {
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

Ending lead(Program program, const Config& config, bool (*body)(const Config&)) {
  const Ending ending = ending_of([&] {
    if (program != Program::train && program != Program::compare) {
      require_no_training_in(config.out);
    }
    return Ending{body(config) ? kExitDone : status_when_unfinished()};
  });
  dismiss_other_ranks(config, ending);
  return ending;
}

Ending follow(const Config& config) {
  Ending ending = run_errands(config);
  if (ending.status == kExitFailed && ending.error.empty()) {
    ending.error = "the run has failed or diverged; rank 0 has the details";
  }
  return ending;
}

}  // namespace

int run_program(Program program, std::span<char* const> argv, bool (*body)(const Config&)) {
  configure_process();
  World* world = nullptr;
  std::optional<Membership> membership;
  const Ending ending = ending_of([&] {
    const std::optional<Config> config = parse_flags(program, {argv.begin() + 1, argv.end()});
    if (!config) {
      return Ending{kExitDone};
    }
    world = world_of(rank_options(*config));
    if (world != nullptr) {
      membership.emplace(*world, program, *config);
    }
    return world == nullptr || world->leads() ? lead(program, *config, body) : follow(*config);
  });
  if (!ending.error.empty()) {
    print_notice(fmt::format(
        "{}{}: error: {}", name_of(program),
        world == nullptr || world->leads() ? "" : fmt::format(", rank {}", world->rank()),
        ending.error));
  }
  if (world != nullptr) {
    world->leave();
  }
  return ending.status;
}

}  // namespace millrace::experiments
