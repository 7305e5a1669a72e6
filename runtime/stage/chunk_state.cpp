#include "runtime/stage/chunk_state.h"

#include <millrace/error.h>

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>

namespace millrace {

namespace {

const void* memory_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

}  // namespace

ChunkState::ChunkState(const ChunkSpec& spec) : spec_(spec) {
  TensorSet borrowed;
  for (const auto& [tie, weights] : spec.tied_weights) {
    for (const at::Tensor& weight : weights) {
      if (tie.borrower == spec.index) {
        borrowed.insert(weight.unsafeGetTensorImpl());
      }
    }
  }

  TensorSet seen;
  for (const Layer& layer : spec.layers()) {
    for (const NamedTensor& parameter : layer.parameters) {
      if (seen.insert(parameter.tensor.unsafeGetTensorImpl()).second) {
        parameters_.push_back(parameter);
      }
    }
    for (const auto& [name, buffer] : layer.buffers) {
      if (seen.insert(buffer.unsafeGetTensorImpl()).second) {
        users_buffers_.push_back(buffer);
      }
    }
  }
  // Clang 14, which the fuzzer may have to use, cannot compile the version for ranges.
  std::stable_partition(parameters_.begin(), parameters_.end(), [&](const NamedTensor& parameter) {
    return !borrowed.contains(parameter.tensor.unsafeGetTensorImpl());
  });
  owned_ = parameters_.size() - borrowed.size();
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    const at::Tensor& parameter = parameters_[index].tensor;
    indices_[parameter.unsafeGetTensorImpl()] = index;
    kinds_.emplace_back(parameter.scalar_type(), parameter.sizes().vec());
  }
}

void ChunkState::place() {
  const at::Device memory = spec_.memory;
  release();
  rearranged_.clear();
  leaves_.clear();
  replicas_.clear();
  buffers_.clear();
  buffer_memory_.clear();
  for (const auto& [name, parameter] : parameters_) {
    if (kinds_[data_.size()] != std::pair(parameter.scalar_type(), parameter.sizes().vec())) {
      throw InvalidArgument(
          fmt::format("'{}' has changed its dtype or shape; make a new pipeline", name));
    }
    data_.push_back(placed(parameter, memory, spec_.channels_last, /*copy=*/!holds(parameter)));
    if (holds(parameter)) {
      if (parameter.is_contiguous() && parameter.strides() != data_.back().strides()) {
        rearranged_.push_back(index_of(parameter));
      }
      parameter.set_data(data_.back());
    }
    // The weight stash points a leaf at other memory, which must not happen to one that other
    // threads read.
    const bool shares_versions = !spec_.schedule->exact && parameter.requires_grad() &&
                                 spec_.shared.contains(parameter.unsafeGetTensorImpl());
    at::Tensor leaf = parameter;
    if (!holds(parameter) || shares_versions) {
      leaf = data_.back().variable_data().set_requires_grad(parameter.requires_grad());
      replicas_.push_back({parameter, leaf});
    }
    leaves_.push_back(leaf.requires_grad() ? leaf : at::Tensor());
  }
  for (const at::Tensor& buffer : users_buffers_) {
    if (holds(buffer)) {
      buffers_.emplace_back(buffer).set_data(buffer.variable_data().to(memory));
    } else {
      buffers_.push_back(buffer.variable_data().to(memory, buffer.scalar_type(),
                                                   /*non_blocking=*/false, /*copy=*/true));
      replicas_.push_back({buffer, buffers_.back()});
    }
    buffer_memory_.push_back(memory_of(buffers_.back()));
  }
  std::ranges::sort(replicas_, {}, &ParameterReplica::key);
}

void ChunkState::give_back() {
  for (const int index : rearranged_) {
    const at::Tensor& parameter = parameters_[index].tensor;
    parameter.set_data(
        placed(parameter, parameter.device(), /*channels_last=*/false, /*copy=*/true));
  }
  given_.emplace();
  const auto note = [&](const at::Tensor& tensor) {
    given_->push_back({tensor, tensor.variable_data(), tensor.requires_grad(),
                       tensor.is_inference() ? 0 : tensor._version()});
  };
  std::ranges::for_each(parameters_, note, &NamedTensor::tensor);
  std::ranges::for_each(users_buffers_, note);
}

void ChunkState::release() {
  data_.clear();
  given_.reset();
}

bool ChunkState::is_as_given_back() const {
  return given_ && std::ranges::all_of(*given_, [](const Given& given) {
           const auto& [tensor, memory, requires_grad, changes] = given;
           return tensor.has_storage() && tensor.const_data_ptr() == memory.const_data_ptr() &&
                  tensor.dtype() == memory.dtype() && tensor.sizes() == memory.sizes() &&
                  tensor.strides() == memory.strides() && tensor.requires_grad() == requires_grad;
         });
}

void ChunkState::take_again() {
  for (const auto& [tensor, memory, requires_grad, changes] : *given_) {
    // The graphs' tapes have saved these tensors, and are meant to see the user's new numbers.
    if (!tensor.is_inference()) {
      c10::VariableVersion(tensor.unsafeGetTensorImpl()->version_counter()).set_version(changes);
    }
  }
  given_.reset();
  for (const int index : rearranged_) {
    const at::Tensor& parameter = parameters_[index].tensor;
    parameter.set_data(data_[index].copy_(parameter.variable_data()));
  }
  for (const auto& [original, replica] : replicas_) {
    replica.variable_data().copy_(original.variable_data());
  }
}

bool ChunkState::shares_memory_with(const at::Tensor& tensor) const {
  const auto shares = [memory = memory_of(tensor)](const at::Tensor& state) {
    return memory != nullptr && memory == memory_of(state);
  };
  return std::ranges::any_of(parameters_, shares, &NamedTensor::tensor) ||
         std::ranges::any_of(replicas_, shares, &ParameterReplica::replica) ||
         std::ranges::any_of(buffers_, shares);
}

void ChunkState::restore_buffers(const Tensors& copies) const {
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    overwrite(buffers_[i], copies[i]);
  }
}

void ChunkState::with_buffers(Tensors& others, c10::function_ref<void()> work) const {
  const auto swap = [&] {
    for (std::size_t i = 0; i < others.size(); ++i) {
      buffers_[i].set_data(std::exchange(others[i], buffers_[i].variable_data()));
    }
  };
  swap();
  const auto swap_back = c10::make_scope_exit(swap);
  work();
}

bool ChunkState::buffers_move() {
  buffers_move_ = buffers_move_ || !std::ranges::equal(buffers_, buffer_memory_, {}, memory_of);
  return buffers_move_;
}

}  // namespace millrace
