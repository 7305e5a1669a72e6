#include "runtime/comm/launch.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <arpa/inet.h>
#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <system_error>
#include <vector>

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

struct Interface {
  in_addr_t address = 0;
  in_addr_t mask = 0;
};

in_addr_t ipv4_of(const sockaddr* address) {
  sockaddr_in ipv4{};
  std::memcpy(&ipv4, address, sizeof ipv4);
  return ipv4.sin_addr.s_addr;
}

std::optional<in_addr_t> look_up(const std::string& host) {
  addrinfo wanted{};
  wanted.ai_family = AF_INET;
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, &wanted, &found) != 0) {
    return std::nullopt;
  }
  const in_addr_t address = ipv4_of(found->ai_addr);
  ::freeaddrinfo(found);
  return address;
}

std::vector<Interface> outward_interfaces() {
  std::vector<Interface> interfaces;
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0) {
    return interfaces;
  }
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == AF_INET &&
        (each->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING) {
      interfaces.push_back({ipv4_of(each->ifa_addr), ipv4_of(each->ifa_netmask)});
    }
  }
  ::freeifaddrs(all);
  return interfaces;
}

bool is_named_loopback(const std::string& host) {
  return host == "localhost" || host.starts_with("127.");
}

/// -1, with `errno` set, if it cannot.
int listen_at(const std::string& host, int port) {
  addrinfo wanted{};
  wanted.ai_family = look_up(host) ? AF_INET : AF_INET6;
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found) != 0) {
    errno = EHOSTUNREACH;
    return -1;
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> address(found, ::freeaddrinfo);
  const int socket = ::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (::bind(socket, address->ai_addr, address->ai_addrlen) != 0 ||
      ::listen(socket, SOMAXCONN) != 0) {
    const int cause = errno;
    ::close(socket);
    errno = cause;
    return -1;
  }
  return socket;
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

std::string store_address(const Launch& launch) {
  if (launch.launcher_has_store || is_named_loopback(launch.master)) {
    return launch.master;
  }
  // Many systems map their own name to the loopback interface, where other hosts would not look.
  const bool maps_to_loopback = ntohl(look_up(launch.master).value_or(0)) >> 24U == IN_LOOPBACKNET;
  return launch.on_one_host || maps_to_loopback ? own_address(launch).value_or(launch.master)
                                                : launch.master;
}

Listener listen_for_ranks(const Launch& launch) {
  Listener listener{store_address(launch), -1};
  listener.socket = listen_at(listener.address, launch.port);
  // The master's address may be that of a gateway, which forwards to this host.
  if (listener.socket < 0 && errno == EADDRNOTAVAIL) {
    listener.address = own_address(launch).value_or(listener.address);
    listener.socket = listen_at(listener.address, launch.port);
  }
  if (listener.socket < 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return listener;
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::optional<std::string> own_address(const Launch& launch) {
  if (launch.on_one_host || is_named_loopback(launch.master)) {
    return "127.0.0.1";
  }
  const std::optional<in_addr_t> master = look_up(launch.master);
  if (!master) {
    return std::nullopt;
  }
  const std::vector<Interface> interfaces = outward_interfaces();
  auto best = std::ranges::find_if(
      interfaces, [&](const Interface& own) { return ((own.address ^ *master) & own.mask) == 0; });
  if (best == interfaces.end()) {
    best = std::ranges::find(interfaces, look_up(host_name()).value_or(0), &Interface::address);
  }
  if (interfaces.empty()) {
    return std::nullopt;
  }
  const in_addr address{(best == interfaces.end() ? interfaces.front() : *best).address};
  std::array<char, INET_ADDRSTRLEN> text{};
  return ::inet_ntop(AF_INET, &address, text.data(), text.size());
}

}  // namespace millrace
