#include "runtime/ranks/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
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

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::optional<std::string> own_address(const Launch& launch) {
  if (launch.on_one_host || launch.master == "localhost" || launch.master.starts_with("127.")) {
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
