#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/model/parameter_replicas.h"
#include "runtime/stage/chunk_spec.h"

namespace millrace {

/// The parameters and buffers of one chunk's layers, each once. Parameters have indices: first
/// those that the chunk owns and updates, then the tied ones that it borrows from an earlier chunk.
///
/// The chunk computes with the model's own tensor objects, or with a ParameterReplica where another
/// chunk in this process already uses that object.
class ChunkState {
 public:
  explicit ChunkState(const ChunkSpec& spec);

  /// Moves the tensors to the chunk's device, as the user has left them. Call it on earlier chunks
  /// first. Throws InvalidArgument if a parameter has changed its dtype or shape.
  void place();

  /// Leaves the tensors on their device, but in the memory format that the user gave them.
  void give_back();

  /// After `give_back`, frees the memory that the model itself does not use.
  void release();

  /// Whether the user has changed at most the tensors' values since `give_back`, and `release` has
  /// not been called.
  [[nodiscard]] bool is_as_given_back() const;

  /// Replaces `place` if `is_as_given_back()`: copies the values to the addresses that they had.
  void take_again();

  [[nodiscard]] std::size_t size() const { return parameters_.size(); }
  [[nodiscard]] std::span<const NamedTensor> parameters() const { return parameters_; }
  [[nodiscard]] std::span<const NamedTensor> owned() const {
    return std::span(parameters_).first(owned_);
  }
  [[nodiscard]] int index_of(const at::Tensor& parameter) const {
    return indices_.at(parameter.unsafeGetTensorImpl());
  }

  /// By index, what autograd differentiates; undefined for a frozen parameter.
  [[nodiscard]] const Tensors& leaves() const { return leaves_; }

  /// By index, the master weights, outside autograd.
  [[nodiscard]] const Tensors& data() const { return data_; }

  [[nodiscard]] std::span<const ParameterReplica> replicas() const { return replicas_; }

  /// Whether an update or a forward pass could change this tensor's values.
  [[nodiscard]] bool shares_memory_with(const at::Tensor& tensor) const;

  [[nodiscard]] const Tensors& buffers() const { return buffers_; }
  void restore_buffers(const Tensors& copies) const;

  /// Swaps `others` with the buffers for the time of `work`, unless `others` is empty.
  void with_buffers(Tensors& others, c10::function_ref<void()> work) const;

  /// Whether a layer has ever given a buffer new memory, instead of changing it in place.
  bool buffers_move();

 private:
  /// One of the model's tensors, as it was at `give_back`.
  struct Given {
    at::Tensor tensor;
    /// Holding the memory keeps its address from being reused.
    at::Tensor memory;
    bool requires_grad = false;
    /// Autograd's count of in-place changes.
    std::int64_t changes = 0;
  };

  [[nodiscard]] bool holds(const at::Tensor& tensor) const {
    return !spec_.held_by_another.contains(tensor.unsafeGetTensorImpl());
  }

  const ChunkSpec& spec_;
  std::vector<NamedTensor> parameters_;
  /// Each parameter's dtype and shape at the start.
  std::vector<std::pair<at::ScalarType, std::vector<std::int64_t>>> kinds_;
  std::size_t owned_ = 0;
  std::unordered_map<const c10::TensorImpl*, int> indices_;
  Tensors users_buffers_;

  /// The user's buffers, or their replicas.
  Tensors buffers_;
  std::vector<const void*> buffer_memory_;
  bool buffers_move_ = false;
  /// The indices of the parameters that `place` has made channels-last.
  std::vector<int> rearranged_;
  std::optional<std::vector<Given>> given_;
  Tensors leaves_;
  Tensors data_;
  std::vector<ParameterReplica> replicas_;
};

}  // namespace millrace
