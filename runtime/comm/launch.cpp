#include "runtime/comm/launch.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstdlib>

#include "runtime/util/crc32c.h"

namespace millrace {
namespace {

constexpr int kMostRanks = 1 << 16;
constexpr int kLastPort = 65535;

struct Launcher {
  const char* rank;
  const char* size;
  /// The ranks on this host.
  const char* local_size;
  /// Must be set too. A batch script has Slurm's other variables, and is still one process.
  const char* sign;
};

// An inner launcher's processes inherit the variables of an outer one.
constexpr std::array kLaunchers{
    Launcher{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "WORLD_SIZE"},
    Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
             "OMPI_COMM_WORLD_SIZE"},
    Launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALNRANKS"},
    Launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", nullptr, "SLURM_STEP_NUM_TASKS"},
    Launcher{"SLURM_PROCID", "SLURM_NTASKS", nullptr, "SLURM_STEP_ID"}};

int number_in(const Environment& environment, const char* name, int least, int most) {
  const std::string text = environment(name).value_or("");
  int number = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc() || stop != end || number < least || number > most) {
    throw InvalidArgument(fmt::format("the variable {} is {}; it must be a number from {} to {}",
                                      name, text.empty() ? "not set" : "'" + text + "'", least,
                                      most));
  }
  return number;
}

/// The same for all ranks of a job, and below the ports that Linux hands out by itself.
int port_of_job(const Environment& environment, const Launcher& launcher, bool on_one_host) {
  constexpr unsigned kFirst = 20000;
  constexpr unsigned kCount = 9000;
  if (std::string_view(launcher.rank) == "RANK") {
    return number_in(environment, "MASTER_PORT", 1, kLastPort);
  }
  std::string job;
  for (const char* name : {"PMIX_NAMESPACE", "PMI_KVSNAME", "SLURM_JOB_ID", "SLURM_STEP_ID"}) {
    job += environment(name).value_or("") + " ";
  }
  // MPICH may name no job, but the ranks of a host have one parent.
  if (on_one_host && std::string_view(launcher.rank) == "PMI_RANK") {
    job += std::to_string(::getppid());
  }
  return static_cast<int>(kFirst + crc32c(job) % kCount);
}

std::string master_of(const Environment& environment, const Launcher& launcher, bool on_one_host) {
  if (const auto given = environment("MASTER_ADDR")) {
    return *given;
  }
  if (on_one_host) {
    return "127.0.0.1";
  }
  // Under mpirun, a step is that of its daemons, which leaves the first node out.
  const bool is_srun = std::string_view(launcher.rank) == "SLURM_PROCID";
  for (const char* name : {is_srun ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST",
                           "SLURM_JOB_NODELIST", "SLURM_NODELIST"}) {
    if (const auto nodes = environment(name)) {
      return first_host_of(*nodes);
    }
  }
  throw InvalidArgument(
      "the variable MASTER_ADDR is not set; it must name the host of rank 0, as in "
      "mpirun -x MASTER_ADDR=host");
}

Launch launch_by(const Launcher& launcher, const Environment& environment) {
  Launch launch{.size = number_in(environment, launcher.size, 1, kMostRanks)};
  if (launch.size == 1) {
    return launch;
  }
  launch.rank = number_in(environment, launcher.rank, 0, launch.size - 1);
  launch.on_one_host = launcher.local_size != nullptr
                           ? environment(launcher.local_size) == std::to_string(launch.size)
                           : environment("SLURM_STEP_NUM_NODES") == "1";
  launch.master = master_of(environment, launcher, launch.on_one_host);
  launch.port = environment("MASTER_PORT") ? number_in(environment, "MASTER_PORT", 1, kLastPort)
                                           : port_of_job(environment, launcher, launch.on_one_host);
  launch.launcher_has_store = environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return launch;
}

}  // namespace

std::optional<std::string> from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

Launch find_launch(const Environment& environment) {
  // A job script may export WORLD_SIZE for all, and leave the ranks to srun or mpirun.
  for (const bool needs_rank : {true, false}) {
    for (const Launcher& launcher : kLaunchers) {
      if (environment(launcher.sign) && (!needs_rank || environment(launcher.rank))) {
        return launch_by(launcher, environment);
      }
    }
  }
  return {};
}

std::string first_host_of(std::string_view node_list) {
  std::string host;
  bool in_brackets = false;
  bool past_first_number = false;
  for (const char letter : node_list) {
    if (letter == '[' || letter == ']') {
      in_brackets = letter == '[';
      past_first_number = false;
    } else if (in_brackets && (letter == ',' || letter == '-')) {
      past_first_number = true;
    } else if (letter == ',') {
      break;
    } else if (!past_first_number) {
      host += letter;
    }
  }
  return host;
}

int rank() { return find_launch().rank; }

int rank_count() { return find_launch().size; }

}  // namespace millrace
