#include "runtime/comm/peer_link.h"

#include "runtime/device/threads.h"

namespace millrace {

PeerLink::PeerLink(std::unique_ptr<ProcessGroup> group, std::function<void(Packet)> on_packet,
                   std::function<void()> on_end)
    : group_(std::move(group)) {
  writer_ = start_helper_thread("link out", [this] {
    try {
      while (const std::optional<Packet> packet = outgoing_.pop()) {
        exchange_packets({*group_}, &*packet, /*expects=*/false);
      }
    } catch (...) {
      close();  // The reader reports it, after what it has still to deliver.
    }
  });
  reader_ = start_helper_thread(
      "link in", [this, on_packet = std::move(on_packet), on_end = std::move(on_end)] {
        const auto note_life = [this] { heard_ = true; };
        try {
          while (auto packet = exchange_packets({*group_}, nullptr, /*expects=*/true, note_life)) {
            on_packet(std::move(*packet));
          }
        } catch (...) {
          on_end();
        }
      });
}

PeerLink::~PeerLink() { close(); }

void PeerLink::close() {
  outgoing_.close();
  group_->close();
}

}  // namespace millrace
