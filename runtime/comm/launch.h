#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace millrace {

/// What a launcher has told this process.
struct Launch {
  int rank = 0;
  int size = 1;
  /// Where the ranks meet.
  std::string master{};
  int port = 0;
  /// Otherwise rank 0 has to serve the store.
  bool launcher_has_store = false;
  /// Known to be so; not merely possible.
  bool on_one_host = false;
};

using Environment = std::function<std::optional<std::string>(const char* name)>;

std::optional<std::string> from_environment(const char* name);

/// From the variables of torchrun, mpirun or srun, in that order; one process if there are none.
/// Throws InvalidArgument, naming a variable that is wrong or missing.
Launch find_launch(const Environment& environment = from_environment);

/// "gpu03" of Slurm's "gpu[03-06,09],login1".
std::string first_host_of(std::string_view node_list);

std::string host_name();

/// The IPv4 address at which the other ranks can most likely reach this one. Gloo would take that
/// of the host's name, which many systems map to the loopback interface.
std::optional<std::string> own_address(const Launch& launch);

/// Where this rank finds the store that rank 0 or the launcher serves.
std::string store_address(const Launch& launch);

struct Listener {
  std::string address;
  int socket;
};

/// A socket for rank 0's store, on one address alone: the store asks nobody who they are. Throws
/// std::system_error.
Listener listen_for_ranks(const Launch& launch);

}  // namespace millrace
