#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/engine/pipeline_spec.h"
#include "runtime/model/autograd.h"
#include "runtime/model/parameter_replicas.h"

namespace millrace {

/// The parameters and buffers of one chunk's layers, each once. Parameters have indices: first
/// those that the chunk owns and updates, then those that it borrows. It computes with the user's
/// tensor objects where it is their Holder, and otherwise with replicas.
class ChunkState {
 public:
  ChunkState(const PipelineSpec& spec, const Holder& self);

  /// Moves the state to `memory`, and looks anew at what the user has made of it. The holders
  /// come first. Throws InvalidArgument if a parameter no longer fits its
  /// optimizer state.
  void place(at::Device memory, bool channels_last);
  /// Leaves the state on its device, but in the layout that the user gave it.
  void give_back();
  /// After `give_back`, frees the memory that only this chunk has.
  void release();
  /// Whether the user's tensors have changed at most their numbers since `give_back`, and nothing
  /// has been released.
  [[nodiscard]] bool is_as_given_back() const;
  /// Then, in place of `place`: takes those numbers into the memory that the state had before.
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
  /// By index, the numbers themselves, outside autograd.
  [[nodiscard]] const Tensors& data() const { return data_; }
  [[nodiscard]] std::span<const ParameterReplica> replicas() const { return replicas_; }
  /// Whether an update or a forward pass could change this tensor's numbers.
  [[nodiscard]] bool shares_memory_with(const at::Tensor& tensor) const;

  [[nodiscard]] const Tensors& buffers() const { return buffers_; }
  void restore_buffers(const Tensors& copies) const;
  /// Calls `work` with `others` in the buffers' place, and leaves in them what it made of those.
  /// If they are empty, the buffers stay.
  void with_buffers(Tensors& others, c10::function_ref<void()> work) const;
  /// Whether a layer has ever given a buffer new memory, in place of changing its numbers.
  bool buffers_move();

 private:
  /// One of the user's tensors, as it was when it was given back.
  struct Given {
    at::Tensor tensor;
    /// Holding it keeps its address from being reused.
    at::Tensor memory;
    bool requires_grad = false;
    /// Autograd's count of in-place changes.
    std::int64_t changes = 0;
  };

  [[nodiscard]] bool holds(const at::Tensor& tensor) const {
    return spec_.holder_of(tensor) == self_;
  }

  const PipelineSpec& spec_;
  Holder self_;
  std::vector<NamedTensor> parameters_;
  /// Each one's dtype and shape at the start.
  std::vector<std::pair<at::ScalarType, std::vector<std::int64_t>>> kinds_;
  std::size_t owned_ = 0;
  std::unordered_map<const c10::TensorImpl*, int> indices_;
  Tensors users_buffers_;
  /// Those, or their replicas.
  Tensors buffers_;
  std::vector<const void*> buffer_memory_;
  bool buffers_move_ = false;
  /// The indices of the parameters that the user had contiguous.
  std::vector<int> rearranged_;
  std::optional<std::vector<Given>> given_;
  Tensors leaves_;
  Tensors data_;
  std::vector<ParameterReplica> replicas_;
};

}  // namespace millrace
