#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

#include "runtime/model/layers.h"

namespace millrace {

/// Lets a micro-batch's backward pass see the weights of its forward pass, although updates came
/// between (PipeDream's weight stashing), and predicts those weights for `online`.
///
/// Updates go to the master weights. A version is a copy of them, which the layers' own tensors
/// are pointed at before both passes: some operations save a weight's memory for the backward pass,
/// and others the tensor object, whose memory they look up later.
class WeightStash {
 public:
  /// Null stands for the master weights.
  using Version = std::shared_ptr<const Tensors>;

  struct Rule {
    /// Whether a micro-batch may start before an earlier batch's update.
    bool is_delayed = false;
    /// Whether even one that does not needs a copy: for a late label, or a borrowed weight.
    bool always_copies = false;
    // See OnlineRule.
    double reach = 0;
    double damping = 0;
  };

  WeightStash() = default;

  /// `weights` are the layers' tensors, which now hold the masters. The last `borrowed` of them are
  /// tied weights that an earlier chunk owns and updates.
  WeightStash(std::vector<NamedTensor> weights, std::size_t borrowed, const Rule& rule);

  /// Forgets all predictions. The masters and the reserved versions keep their memory.
  void restart();

  /// The weights for a micro-batch that starts now, while that many earlier batches have yet to be
  /// applied: in this chunk, and in each borrowed weight's owner. They stay intact while held.
  Version current(int pending_updates, const std::vector<int>& pending_in_owners);

  /// Lets `amend` overwrite weights of the prediction for one pending update. The result serves
  /// until that update or the next such call.
  void amend_prediction(c10::function_ref<void(const Tensors&)> amend);

  /// Of one of the layers' tensors in a version, or -1.
  [[nodiscard]] int position_of(const at::Tensor& weight) const;

  /// Points the layers' tensors at a version.
  void bind(const Tensors* version);

  /// For CUDA graphs, which need fixed addresses: makes that many versions now, all null if the
  /// rule needs no copies. From then on, each micro-batch in flight gets one of them to itself.
  std::vector<Version> reserve(int count);
  [[nodiscard]] bool is_reserved() const { return reserved_; }

  /// Some layers change their own weights in the forward pass, to keep a norm, say. This carries
  /// such a change over to the masters, or throws Error if it happened to a version.
  void keep_layers_changes();

  /// Calls `change_masters`, and notes the direction in which they have moved.
  void update(c10::function_ref<void()> change_masters);

  /// The same in one pass over memory. If `change_masters` is given a version, it must also fill
  /// in `w + lookahead * (w - w_previous)` for each weight that is not borrowed.
  void update_and_predict(
      c10::function_ref<void(const Tensors* predicted, double lookahead)> change_masters);

  /// Takes a borrowed weight's new value from its owner, and notes the direction too.
  void adopt(std::size_t borrowed, const at::Tensor& updated);

 private:
  using Copy = std::shared_ptr<Tensors>;

  /// The `h` of OnlineRule.
  [[nodiscard]] double lookahead_for(int pending_updates) const;

  // These two change a version that no micro-batch holds.
  void extrapolate(int pending_updates);
  void predict_borrowed(const Tensors& version, const std::vector<int>& pending_in_owners) const;

  /// Its numbers are stale.
  Copy unused_copy();
  Copy copy_of(const Tensors& weights);
  void forget_versions();
  /// Whether a micro-batch holds the copy. The pool and `plain_` or `predicted_` always do.
  static bool is_held(const Copy& copy) { return copy.use_count() > 2; }

  std::vector<NamedTensor> weights_;
  Tensors masters_;
  /// The borrowed masters before their latest update, if there has been one.
  Tensors borrowed_before_;
  Rule rule_;
  /// Autograd's count of in-place changes, for each weight.
  std::vector<std::int64_t> changes_;
  bool reserved_ = false;
  std::vector<Copy> pool_;
  /// A copy of the masters as they are, if one has been asked for.
  Copy plain_;
  /// `w + lookahead_ * (w - w_previous)`. Any other lookahead follows from it, so the previous
  /// weights need no memory of their own.
  Copy predicted_;
  double lookahead_ = 0;
  bool is_amended_ = false;
  /// How many updates were pending at the first prediction since the last update, or 0. The next
  /// update predicts for as many.
  int first_pending_ = 0;
  /// The pending updates that the latest version's borrowed weights were predicted for; empty if
  /// that prediction is outdated.
  std::vector<int> pending_in_owners_;
  const Tensors* bound_ = nullptr;
};

}  // namespace millrace
