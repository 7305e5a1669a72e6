#pragma once

#include <millrace/value.h>

#include <map>
#include <span>
#include <string>
#include <vector>

namespace millrace {

using Tensors = std::vector<at::Tensor>;
using TensorMap = std::map<std::string, at::Tensor>;

/// How a list of distinct tensors makes up a Value. A tensor that a value holds twice travels
/// once and stays one tensor, as it would without the cut.
struct Packing {
  Value::Form form = Value::Form::tensor;
  /// For each place in the value, an index into the list; -1 for an undefined tensor.
  std::vector<int> places{};
  /// One flag for each tensor in the list.
  std::vector<bool> requires_grad{};
  /// The tensors whose memory may overlap another's. A transfer separates them.
  std::vector<int> overlapping{};

  bool operator==(const Packing&) const = default;
};

/// A Value as a flat list of tensors, which is how it crosses a cut.
struct Packed {
  Packing packing{};
  Tensors tensors{};
};

/// Copies nothing, and leaves the tensors in their autograd graph.
Packed pack(const Value& value);
Value unpack(const Packed& packed);

/// Whether both have the same packing, shapes, dtypes and devices.
bool is_like(const Packed& a, const Packed& b);

Tensors joined(Tensors first, const Tensors& second);

/// The same memory, outside any autograd graph.
Tensors detached(const Tensors& tensors);

/// Copies, outside any autograd graph.
Tensors cloned(const Tensors& tensors);

/// Undefined and integer tensors count as finite. Waits for the device.
bool all_finite(std::span<const at::Tensor> tensors);

/// Checks only the first few hundred numbers, which is cheap enough for every step. Anything but a
/// dense float32 or float64 tensor on the CPU counts as finite.
bool starts_finite(const at::Tensor& tensor);

/// The memory format of a weight or an input under a plan.
inline at::MemoryFormat format_for(const at::Tensor& tensor, bool channels_last) {
  return channels_last && tensor.dim() == 4 && tensor.is_floating_point()
             ? at::MemoryFormat::ChannelsLast
             : at::MemoryFormat::Contiguous;
}

/// The tensor's data on that device and in that format, outside autograd. Unless `copy` is set,
/// the result may share its memory.
at::Tensor placed(const at::Tensor& tensor, at::Device memory, bool channels_last, bool copy);

/// Copies `numbers` into `buffer`, which gets new memory if it is a placeholder or its shape
/// differs. Autograd does not see the write: pending backward passes have saved batch norm's
/// statistics, but never read them.
void overwrite(const at::Tensor& buffer, const at::Tensor& numbers);

}  // namespace millrace
