#pragma once

#include <unordered_map>

#include "runtime/compile/graph.h"
#include "runtime/kernels/own_kernels.h"

namespace millrace::compile {

/// Makes a Graph of the operators that it watches. It knows a tensor by its memory, and keeps none
/// but constants alive.
///
/// It throws Obstacle at what a replay could get wrong, and does so before that has changed
/// anything. If a layer catches that, `finish` throws it again.
class Recorder final : public OperatorObserver {
 public:
  /// Says which tensors are given from outside. Any other that no operator makes is a constant.
  void declare(Role role, const Tensors& tensors);

  /// Ends the forward or the backward pass.
  void end_pass(const Tensors& results);

  void add_gradient(int parameter, const at::Tensor& weight, const at::Tensor& gradient);

  /// A hash of the calls so far, with their arguments and constants.
  [[nodiscard]] std::size_t fingerprint() const;

  /// If not, the forward pass's fingerprint also tells what the backward pass does. A custom
  /// autograd function's forward pass runs without it.
  [[nodiscard]] bool has_run_without_autograd() const { return has_run_without_autograd_; }

  /// Call it once the passes' tensors are gone.
  Graph finish();

  void observe(const c10::OperatorHandle& op, torch::jit::Stack& stack,
               c10::function_ref<void()> run) override;

 private:
  /// A buffer, and where it begins in its storage.
  struct Part {
    int buffer;
    Index start;
  };
  struct KnownStorage {
    /// Keeps the address from being reused, but not the memory.
    c10::weak_intrusive_ptr<c10::StorageImpl> identity;
    std::vector<Part> parts{};
  };

  [[noreturn]] void refuse(const std::string& reason);
  void check_operator(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
  void check_write(const View& view);
  void check_read(const View& view);
  void check_state_in_backward();

  View view_of(const at::Tensor& tensor);
  void note(const at::Tensor& tensor, int buffer, Index start);
  [[nodiscard]] bool is_known(const at::Tensor& tensor) const;

  /// Moves the tensors among the call's arguments to the node's inputs. Returns those it writes.
  Tensors take_arguments(LibtorchCall& call, Node& node);
  void take_results(std::span<const c10::IValue> results, LibtorchCall& call, Node& node);

  Graph graph_;
  std::unordered_map<const c10::StorageImpl*, KnownStorage> storages_;
  /// By buffer: whether it is a temporary that no operator has written yet.
  std::vector<bool> is_blank_;
  bool is_backward_ = false;
  bool has_run_without_autograd_ = false;
  /// A hash of whether each tensor so far has wanted a gradient.
  std::size_t gradient_flags_ = 0;
  std::string obstacle_;
};

}  // namespace millrace::compile
