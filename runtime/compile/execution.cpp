#include "runtime/compile/execution.h"

#include <millrace/error.h>

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <optional>

namespace millrace::compile {
namespace {

/// An undefined one becomes zeros.
at::Tensor in_layout(const at::Tensor& seed, const View& layout) {
  if (seed.defined() && is_plain(seed) && View::of(seed).has_layout_of(layout)) {
    return seed;
  }
  const at::Tensor copy = at::empty_strided(layout.sizes, layout.strides, layout.dtype);
  return seed.defined() ? copy.copy_(seed.to_dense()) : copy.zero_();
}

}  // namespace

Execution::Execution(std::shared_ptr<const Executable> executable, Workspace& workspace)
    : executable_(std::move(executable)),
      workspace_(workspace),
      slot_(workspace.take()),
      frame_(slot_->frame) {
  frame_.buffers = executable_->buffers;
  frame_.addresses.resize(frame_.buffers.size());
  frame_.holders.resize(frame_.buffers.size());
}

Execution::~Execution() { workspace_.give_back(std::move(slot_)); }

Tensors Execution::forward(const Tensors& inputs,
                           c10::function_ref<const at::Tensor&(int)> parameter,
                           const Tensors& state, const RngKey& key) {
  const MemoryPlan& memory = executable_->memory;
  std::byte* const arena = slot_->arena.reserve(memory.arena_bytes);
  for (int buffer = 0; buffer < std::ssize(frame_.buffers); ++buffer) {
    const auto [role, index, bytes] = frame_.buffers[buffer];
    if (memory.entries[buffer].home == MemoryPlan::Home::arena) {
      frame_.addresses[buffer] = arena + memory.entries[buffer].offset;
    } else if (role == Role::input) {
      frame_.hold(buffer, inputs[index]);
    } else if (role == Role::constant) {
      frame_.hold(buffer, executable_->constants[index]);
    } else if (role == Role::parameter) {
      frame_.addresses[buffer] = static_cast<std::byte*>(parameter(index).data_ptr());
    }
  }
  for (const int buffer : executable_->changed_inputs) {
    frame_.holders[buffer].unsafeGetTensorImpl()->bump_version();
  }
  Tensors results = run(executable_->passes.front(), state, key);
  for (const auto [buffer, layer] : executable_->exposed) {
    changes_.push_back(frame_.holders[buffer]._version());
  }
  return results;
}

Tensors Execution::backward(const Tensors& seeds, const Tensors& state, GradientSums& sums) {
  require_unchanged();
  for (std::size_t i = 0; i < executable_->seeds.size(); ++i) {
    if (const View& layout = executable_->seeds[i]) {
      const bool is_given = i < seeds.size() && seeds[i].defined();
      given_seeds_ |= is_given ? Executable::bit_of(i) : 0;
      frame_.hold(layout.buffer, in_layout(is_given ? seeds[i] : at::Tensor(), layout));
    }
  }
  frame_.sums = &sums;
  return run(executable_->passes.at(1), state);
}

void Execution::finish_backward(const Tensors& state, GradientSums& sums) {
  if (executable_->passes.size() > 2) {
    frame_.sums = &sums;
    run(executable_->passes.back(), state);
  }
}

void Execution::require_unchanged() {
  for (std::size_t i = 0; i < changes_.size(); ++i) {
    const auto [buffer, layer] = executable_->exposed[i];
    if (frame_.holders[buffer]._version() != changes_[i]) {
      layer_ = layer;
      throw Error(
          "a tensor that its backward pass needs has been modified by an inplace operation");
    }
  }
}

Tensors Execution::run(const Executable::Pass& pass, const Tensors& state, RngKey key) {
  const MemoryPlan& memory = executable_->memory;
  std::byte* const scratch = workspace_.scratch(memory.scratch_bytes);
  for (int buffer = 0; buffer < std::ssize(frame_.buffers); ++buffer) {
    if (memory.entries[buffer].home == MemoryPlan::Home::scratch) {
      frame_.addresses[buffer] = scratch + memory.entries[buffer].offset;
    } else if (frame_.buffers[buffer].role == Role::state) {
      frame_.addresses[buffer] =
          static_cast<std::byte*>(state[frame_.buffers[buffer].index].data_ptr());
    }
  }

  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const auto is_zero = [&](Executable::Seeds seeds) {
    return seeds != 0 && (seeds & given_seeds_) == 0;
  };
  std::optional<RngScope> draws;
  for (const Executable::Instruction& instruction : pass.instructions) {
    layer_ = instruction.layer;
    // A layer's later draws go on where its first has ended.
    if (instruction.draws && (!draws || key.layer != layer_)) {
      key.layer = layer_;
      draws.emplace(key);
    }
    for (const int buffer : instruction.allocated) {
      frame_.hold(buffer, at::detail::empty_cpu({frame_.buffers[buffer].bytes}, at::kByte));
    }
    // Autograd would not run it either, and zero times infinity would be NaN.
    is_zero(instruction.seeds) ? clear(instruction) : instruction.step(frame_);
    for (const int buffer : instruction.released) {
      frame_.holders[buffer].reset();
    }
  }

  Tensors results(pass.results.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (pass.results[i] && !is_zero(pass.seeds_of_results[i])) {
      results[i] = tensor_at(pass.results[i]);
    }
  }
  for (const int buffer : pass.released) {
    frame_.holders[buffer].reset();
  }
  return results;
}

void Execution::clear(const Executable::Instruction& instruction) {
  for (const int buffer : instruction.cleared) {
    const Index bytes = frame_.buffers[buffer].bytes;
    if (executable_->memory.entries[buffer].home == MemoryPlan::Home::result) {
      frame_.hold(buffer, at::detail::empty_cpu({bytes}, at::kByte));
    }
    std::fill_n(frame_.addresses[buffer], bytes, std::byte());
  }
}

at::Tensor Execution::tensor_at(const View& view) const {
  const at::Tensor& holder = frame_.holders[view.buffer];
  at::Tensor tensor = view.tensor_on(
      holder.storage(), (holder.storage_offset() * holder.element_size()) + view.offset);
  if (!holder.is_inference()) {
    tensor.unsafeGetTensorImpl()->set_version_counter(
        holder.unsafeGetTensorImpl()->version_counter());
  }
  return tensor;
}

}  // namespace millrace::compile
