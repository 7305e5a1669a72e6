#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

#include "runtime/model/graph.h"
#include "runtime/model/layer.h"

namespace millrace {

/// Lets a batch's backward pass see the weights of its forward pass, although updates came between.
///
/// Updates go to the master weights. A version is a copy of them, which the modules' own tensors
/// are pointed at before both passes: some operations save a weight's memory for the backward pass,
/// and others the tensor object, whose memory they look up later.
class Versions {
 public:
  /// Null stands for the master weights.
  using Version = std::shared_ptr<const Tensors>;

  Versions() = default;
  /// `weights` are the modules' tensors, which now hold the masters. With `delayed` false there
  /// are no copies. A version is `w + lookahead * (w - w_previous)`.
  Versions(std::vector<NamedTensor> weights, bool delayed, double lookahead);

  /// Starts from the masters as they are now. They, and the reserved versions, keep their memory.
  void restart();
  [[nodiscard]] bool is_reserved() const { return reserved_; }

  /// For a batch that starts now. It stays intact as long as it is held.
  Version current();
  void bind(const Version& version);
  /// Makes that many versions now, which later ones will reuse; all null if there are no copies.
  /// From then on, no two batches share one.
  std::vector<Version> reserve(int count);
  /// Some layers change their own weights in the forward pass, to keep a norm, say. This carries
  /// that over to the masters, or throws Error if it happened to a version.
  void keep_layers_changes();
  /// Calls `change_masters`, and makes the next version from the result.
  void update(c10::function_ref<void()> change_masters);

 private:
  std::shared_ptr<Tensors> unused_version();

  std::vector<NamedTensor> weights_;
  Tensors masters_;
  /// Autograd's count of in-place changes, for each weight.
  std::vector<std::int64_t> changes_;
  bool delayed_ = false;
  bool reserved_ = false;
  double lookahead_ = 0;
  /// Never more than the schedule's delay plus one.
  std::vector<std::shared_ptr<Tensors>> pool_;
  Version current_;
  const Tensors* bound_ = nullptr;
};

/// The `h` of OnlineRule, at a reach of 1.
double lookahead_for(int delay, double damping);

}  // namespace millrace
