#include "experiments/programs/membership.h"

#include <fmt/format.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "experiments/cli/console.h"
#include "experiments/cli/flags.h"
#include "experiments/cli/process.h"
#include "experiments/training/network.h"
#include "runtime/comm/agreement.h"
#include "runtime/util/errors.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

/// From another rank to rank 0.
struct StopSignal {
  int number = 0;

  friend auto fields_of(StopSignal& self) { return std::tie(self.number); }
};

Json flags_to_agree_on(Program program, const Config& config) {
  Json flags{{"the program", name_of(program)}};
  flags.update(shared_flags(program, config));
  if (!is_built_in(config.model) && std::filesystem::is_regular_file(config.model)) {
    flags["--model"] =
        fmt::format("a file with the checksum {:08x}", io::checksum_of(config.model));
  } else if (!is_built_in(config.model)) {
    flags["--model"] = fmt::format("{}, which is no file", config.model);
  }
  return flags;
}

}  // namespace

Membership::Membership(World& world, Program program, const Config& config)
    : channel_(world), program_(program) {
  if (world.leads()) {
    channel_.on<StopSignal>([](int /*rank*/, StopSignal signal) {
      if (stop_signal() == 0) {
        ::kill(::getpid(), signal.number);
      }
    });
  } else {
    defer_signals();
  }
  require_agreement(channel_, [&] { return flags_to_agree_on(program, config); });
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void Membership::watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kInterval{50};
  // Enough to write a summary. Loading data, a long pass or a stuck GPU may take far longer.
  constexpr std::chrono::seconds kGrace{5};
  bool has_passed_signal_on = channel_.world().leads();
  for (std::chrono::milliseconds since_loss{}; !stop.stop_requested();
       std::this_thread::sleep_for(kInterval)) {
    if (stop_signal() != 0 && !std::exchange(has_passed_signal_on, true)) {
      channel_.send(0, StopSignal{stop_signal()});
    }
    const std::exception_ptr loss = channel_.world().failure();
    if (loss) {
      since_loss += kInterval;
    }
    if (since_loss > kGrace) {
      print_notice(fmt::format("{}: error: {}", name_of(program_), message_of(loss)));
      std::_Exit(EXIT_FAILURE);
    }
  }
}

}  // namespace millrace::experiments
