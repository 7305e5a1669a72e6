#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <vector>

#include "runtime/device/process_group.h"
#include "runtime/util/json_fields.h"

namespace millrace {

/// What one process sends another; serialize.h makes one from a C++ value. Its tensors arrive with
/// their dtypes, shapes and strides, and may be undefined.
struct Packet {
  Json header{};
  std::vector<at::Tensor> tensors{};
};

/// The sizes of the tensors that last went in one direction, which both ends keep alike. While the
/// sizes repeat, the tensors travel together with their header, which saves a round trip.
struct SizeCache {
  std::vector<std::int64_t> sizes{};
  bool repeats = false;
};

struct SizeCaches {
  SizeCache out;
  SizeCache in;
};

/// How packets reach one other process.
struct PeerRoute {
  ProcessGroup& host;
  /// If given, it carries the tensors that lie in `memory`, on the calling thread's stream. Their
  /// shapes go by `host`, so no GPU waits for those.
  ProcessGroup* device = nullptr;
  at::Device memory = at::kCPU;
  SizeCaches* caches = nullptr;
};

/// Sends `packet`, unless it is null, and receives one if `expects` is set. The other end makes the
/// matching call. `on_progress` is called whenever some megabytes have passed.
std::optional<Packet> exchange_packets(
    const PeerRoute& route, const Packet* packet, bool expects,
    c10::function_ref<void()> on_progress = [] {});

}  // namespace millrace
