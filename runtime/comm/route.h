#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/device/stopwatch.h"

namespace millrace {

/// Tensors on their way from one stream to another. Some may be undefined.
struct Payload {
  std::vector<at::Tensor> tensors{};
  /// When they have been written.
  EventPtr ready{};

  [[nodiscard]] std::int64_t bytes() const;
};

/// Makes it safe to use and release the payload's tensors on `stream`.
void open(const Payload& payload, Stream& stream);

/// Copies payloads from one device to another, of which at least one is a GPU. It has streams of
/// its own, so that transfers overlap compute, and it does not wait for them.
class Route {
 public:
  /// Without a communicator, it uses the copy engines. `trace` may be null.
  Route(Backend& backend, at::Device from, at::Device to,
        std::shared_ptr<Communicator> communicator = nullptr, Trace* trace = nullptr);

  /// The copies have the same dtypes and shapes; dense tensors also keep their strides. A tensor
  /// that a layer on a GPU has put on the CPU stays there. With `channels_last`, images that go to
  /// a GPU are rearranged there.
  Payload carry(const Payload& payload, bool channels_last = false);
  void synchronize();

  [[nodiscard]] Communicator* communicator() const { return communicator_.get(); }

 private:
  [[nodiscard]] at::Tensor allocate_like(const at::Tensor& tensor) const;
  void transfer(const Payload& payload, c10::function_ref<void()> issue);

  Backend& backend_;
  at::Device from_;
  at::Device to_;
  /// The same stream if only one GPU is involved.
  std::shared_ptr<Stream> sender_;
  std::shared_ptr<Stream> receiver_;
  std::shared_ptr<Communicator> communicator_;
  std::optional<Stopwatch> stopwatch_;
};

/// The route between stages on these devices; null if they can share their memory.
std::unique_ptr<Route> connect(Backend& backend, at::Device from, at::Device to, Link link,
                               Trace* trace = nullptr);

}  // namespace millrace
