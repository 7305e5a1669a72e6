#include "runtime/comm/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <system_error>
#include <vector>

namespace millrace {
namespace {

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
