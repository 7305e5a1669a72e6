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
    : world_(world), program_(program), signals_(world.new_topic()) {
  const auto pass_signal_on = [](int /*rank*/, const Packet& packet) {
    if (stop_signal() == 0) {
      ::kill(::getpid(), packet.text.get<int>());
    }
  };
  if (world.leads()) {
    world.listen(signals_, {pass_signal_on, [](const std::exception_ptr& /*failure*/) {}});
  } else {
    defer_signals();
  }
  require_agreement(world, [&] { return flags_to_agree_on(program, config); });
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

Membership::~Membership() { world_.stop_listening(signals_); }

void Membership::watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kInterval{50};
  // Enough to write a summary. Loading data, a long pass or a stuck GPU may take far longer.
  constexpr std::chrono::seconds kGrace{5};
  bool has_passed_signal_on = world_.leads();
  for (std::chrono::milliseconds since_loss{}; !stop.stop_requested();
       std::this_thread::sleep_for(kInterval)) {
    if (stop_signal() != 0 && !std::exchange(has_passed_signal_on, true)) {
      world_.send(0, {Json(stop_signal())}, signals_);
    }
    const std::exception_ptr loss = world_.failure();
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
