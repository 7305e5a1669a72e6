#include "runtime/comm/packet.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace millrace {
namespace {

using Bytes = std::vector<std::uint8_t>;
using Blocks = std::vector<at::Tensor>;

/// A receiver has to know a transfer's size, so the first has this one. It holds the length of the
/// header, and as much of that as fits: nearly always all.
constexpr std::size_t kFirstTransfer = 4096;
/// Tensors up to this size go into the header, and spare a round trip each.
constexpr std::size_t kLargestInline = 1536;
constexpr std::int64_t kLargestBlock = 16 << 20;

at::Tensor bytes_of(const at::Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

/// Without the repetitions that `expand` makes.
std::vector<std::int64_t> distinct_sizes(at::IntArrayRef sizes, at::IntArrayRef strides) {
  std::vector<std::int64_t> distinct = sizes.vec();
  for (std::size_t dim = 0; dim < distinct.size(); ++dim) {
    distinct[dim] = strides[dim] == 0 ? std::min<std::int64_t>(sizes[dim], 1) : sizes[dim];
  }
  return distinct;
}

/// One direction of a packet's tensors, as bytes.
struct PacketBuffers {
  Blocks by_host;
  Blocks by_device;

  void add(const at::Tensor& dense, bool on_device) {
    const at::Tensor bytes = bytes_of(dense);
    if (on_device) {
      by_device.push_back(bytes);
    }
    for (std::int64_t first = 0; !on_device && first < bytes.numel(); first += kLargestBlock) {
      by_host.push_back(bytes.slice(0, first, first + kLargestBlock));
    }
  }
};

Json describe_and_load(const at::Tensor& tensor, const PeerRoute& route, PacketBuffers& buffers) {
  if (!tensor.defined()) {
    return {};
  }
  const bool on_device = route.device != nullptr && tensor.device() == route.memory;
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized() ||
      !(on_device || tensor.is_cpu())) {
    throw Error("only plain, dense tensors on the stage's device can go to another process");
  }
  const at::Tensor plain = tensor.tensor_data().resolve_conj().resolve_neg();
  const at::Tensor distinct =
      plain.as_strided(distinct_sizes(plain.sizes(), plain.strides()), plain.strides());
  const bool has_gaps = !distinct.is_non_overlapping_and_dense();
  const at::Tensor dense = has_gaps ? distinct.contiguous() : distinct;
  Json json = Json::array(
      {plain.scalar_type(), plain.sizes().vec(), plain.strides().vec(), has_gaps, on_device});
  if (dense.numel() == 0) {
    return json;
  }
  if (!on_device && dense.nbytes() <= kLargestInline) {
    const auto* first = static_cast<const std::uint8_t*>(dense.const_data_ptr());
    json.push_back(Json::binary(Bytes(first, first + dense.nbytes())));
  } else {
    buffers.add(dense, on_device);
  }
  return json;
}

/// A tensor on its way in.
class IncomingTensor {
 public:
  IncomingTensor(const Json& json, const PeerRoute& route, PacketBuffers& buffers) {
    if (json.is_null()) {
      return;
    }
    sizes_ = json.at(1).get<std::vector<std::int64_t>>();
    strides_ = json.at(2).get<std::vector<std::int64_t>>();
    has_gaps_ = json.at(3);
    const bool on_device = json.at(4);
    const auto kind = at::TensorOptions(on_device ? route.memory : at::Device(at::kCPU))
                          .dtype(json.at(0).get<at::ScalarType>());
    const std::vector<std::int64_t> distinct = distinct_sizes(sizes_, strides_);
    dense_ = has_gaps_ ? at::empty(distinct, kind) : at::empty_strided(distinct, strides_, kind);
    if (json.size() > 5) {
      const Bytes& inlined = json.at(5).get_binary();
      std::memcpy(dense_.mutable_data_ptr(), inlined.data(),
                  std::min(inlined.size(), dense_.nbytes()));
    } else if (dense_.numel() > 0) {
      buffers.add(dense_, on_device);
    }
  }

  /// The strides come back because they decide which kernels run, and so the last bits.
  [[nodiscard]] at::Tensor unpacked() const {
    if (!dense_.defined()) {
      return {};
    }
    const at::Tensor distinct =
        has_gaps_ ? at::empty_strided(dense_.sizes(), strides_, dense_.options()).copy_(dense_)
                  : dense_;
    return distinct.sizes() == sizes_ ? distinct
                                      : distinct.as_strided(sizes_, strides_).tensor_data();
  }

 private:
  at::Tensor dense_;
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> strides_;
  bool has_gaps_ = false;
};

at::Tensor host_bytes(std::size_t size) {
  return at::empty({static_cast<std::int64_t>(size)}, at::kByte);
}

/// Uninitialised buffers of the sizes that `cache` expects.
Blocks room_for(const SizeCache* cache) {
  Blocks room;
  if (cache != nullptr && cache->repeats) {
    std::ranges::transform(cache->sizes, std::back_inserter(room), host_bytes);
  }
  return room;
}

/// Notes the sizes, and gives whether they were expected.
bool were_expected(SizeCache* cache, const Blocks& blocks) {
  if (cache == nullptr) {
    return false;
  }
  std::vector<std::int64_t> sizes;
  std::ranges::transform(blocks, std::back_inserter(sizes), &at::Tensor::numel);
  const bool repeats =
      sizes == cache->sizes && std::reduce(sizes.begin(), sizes.end()) < kLargestBlock;
  cache->sizes = std::move(sizes);
  return std::exchange(cache->repeats, repeats) && repeats;
}

/// Sends our header and returns the peer's. An empty header means no packet. The blocks go along
/// with the first transfer.
Bytes exchange_headers(ProcessGroup& host, const Bytes& own, bool expects, Blocks sends,
                       Blocks receives) {
  using Length = std::uint64_t;
  const auto padded = [](Length length) {
    return std::max(sizeof length + length, kFirstTransfer);
  };

  const auto rest_of = [](const at::Tensor& all) {
    return all.defined() && all.nbytes() > kFirstTransfer ? Blocks{all.slice(0, kFirstTransfer)}
                                                          : Blocks();
  };

  at::Tensor out;
  if (const Length length = own.size(); length > 0) {
    out = host_bytes(padded(length));
    auto* const start = out.mutable_data_ptr<std::uint8_t>();
    std::memcpy(start, &length, sizeof length);
    std::fill(std::ranges::copy(own, start + sizeof length).out, start + out.nbytes(), 0);
    sends.push_back(out.slice(0, 0, kFirstTransfer));
  }
  const at::Tensor in = expects ? receives.emplace_back(host_bytes(kFirstTransfer)) : at::Tensor();
  host.exchange(sends, receives);

  Length length = 0;
  if (expects) {
    std::memcpy(&length, in.const_data_ptr(), sizeof length);
    in.resize_(static_cast<std::int64_t>(padded(length)));
  }
  host.exchange(rest_of(out), rest_of(in));
  if (!expects) {
    return {};
  }
  const std::uint8_t* const start = in.const_data_ptr<std::uint8_t>() + sizeof length;
  return {start, start + length};
}

}  // namespace

std::optional<Packet> exchange_packets(const PeerRoute& route, const Packet* packet, bool expects,
                                       c10::function_ref<void()> on_progress) {
  PacketBuffers out;
  Bytes own;
  if (packet != nullptr) {
    Json header = Json::array({packet->header});
    for (const at::Tensor& tensor : packet->tensors) {
      header.push_back(describe_and_load(tensor, route, out));
    }
    own = Json::to_cbor(header);
  }
  SizeCache* const sending =
      route.caches != nullptr && packet != nullptr ? &route.caches->out : nullptr;
  SizeCache* const receiving = route.caches != nullptr && expects ? &route.caches->in : nullptr;
  Blocks early_out = room_for(sending);
  if (were_expected(sending, out.by_host)) {
    early_out = std::exchange(out.by_host, {});
  } else {
    // The other end waits for them all the same.
    std::ranges::for_each(early_out, &at::Tensor::zero_);
  }
  const Blocks early_in = room_for(receiving);
  const Bytes theirs = exchange_headers(route.host, own, expects, early_out, early_in);
  on_progress();

  Json header = expects ? Json::from_cbor(theirs) : Json::array();
  PacketBuffers in;
  std::vector<IncomingTensor> incoming;
  for (std::size_t i = 1; i < header.size(); ++i) {
    incoming.emplace_back(header[i], route, in);
  }
  if (were_expected(receiving, in.by_host)) {
    for (std::size_t i = 0; i < early_in.size(); ++i) {
      in.by_host[i].storage().set_data_ptr_noswap(early_in[i].storage().set_data_ptr({}));
    }
    in.by_host.clear();
  }
  for (std::size_t i = 0; i < std::max(out.by_host.size(), in.by_host.size()); ++i) {
    const auto block_of = [i](std::span<const at::Tensor> all) {
      return i < all.size() ? all.subspan(i, 1) : all.first(0);
    };
    route.host.exchange(block_of(out.by_host), block_of(in.by_host));
    on_progress();
  }
  if (!out.by_device.empty() || !in.by_device.empty()) {
    route.device->exchange(out.by_device, in.by_device);
  }
  if (!expects) {
    return std::nullopt;
  }
  Packet received{std::move(header.at(0))};
  std::ranges::transform(incoming, std::back_inserter(received.tensors), &IncomingTensor::unpacked);
  return received;
}

}  // namespace millrace
