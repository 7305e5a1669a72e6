#pragma once

#include <c10/util/FunctionRef.h>

#include <exception>
#include <optional>
#include <vector>

#include "runtime/device/process_group.h"
#include "runtime/util/json_fields.h"

namespace millrace {

/// What one process sends another. Its tensors arrive with their dtypes, shapes and strides, and
/// may be undefined.
struct Packet {
  Json text{};
  std::vector<at::Tensor> tensors{};
};

/// The sizes of the tensors that have lately gone one way. Both ends keep it alike. While they
/// repeat, the tensors travel with their envelope, which spares a round trip.
struct SizeCache {
  std::vector<std::int64_t> sizes{};
  bool holds = false;
};
struct SizeCaches {
  SizeCache out;
  SizeCache in;
};

/// The way to one other process.
struct PeerRoute {
  ProcessGroup& host;
  /// If given, it carries the tensors in `memory`, on the calling thread's stream. Their shapes go
  /// by `host`, so no GPU waits for that.
  ProcessGroup* device = nullptr;
  at::Device memory = at::kCPU;
  SizeCaches* caches = nullptr;
};

/// Sends `packet`, unless it is null, and receives one if `expects`. The other end does the
/// converse. `on_progress` is called whenever some megabytes have passed.
std::optional<Packet> exchange_packets(
    const PeerRoute& route, const Packet* packet, bool expects,
    c10::function_ref<void()> on_progress = [] {});

/// For throwing an exception again in another process, as the same kind of Error.
Json failure_json(const std::exception_ptr& failure);
std::exception_ptr failure_from(const Json& json);

}  // namespace millrace
