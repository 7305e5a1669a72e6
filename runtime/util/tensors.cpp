#include "runtime/util/tensors.h"

#include <millrace/error.h>
#include <millrace/model.h>

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <c10/core/InferenceMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace millrace {

namespace {

/// Wide enough for any dtype. With all bits set, it is NaN in each of the real ones.
struct alignas(16) PlaceholderElement {
  std::array<std::uint64_t, 2> bits{~0ULL, ~0ULL};
};

/// Its address is what marks a placeholder.
void free_placeholder(void* element) { delete static_cast<PlaceholderElement*>(element); }

}  // namespace

at::Tensor placeholder(at::IntArrayRef shape, at::ScalarType dtype) {
  const c10::InferenceMode normal_tensors(false);
  auto* const element = new PlaceholderElement;
  const std::vector<std::int64_t> strides(shape.size());
  return at::for_blob(element, shape)
      .strides(strides)
      .context(element, &free_placeholder)
      .options(dtype)
      .make_tensor();
}

bool is_placeholder(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() &&
         tensor.storage().data_ptr().get_deleter() == &free_placeholder;
}

const at::Tensor& Value::tensor() const {
  if (tensors_.size() != 1) {
    throw InvalidArgument(fmt::format(
        "expected one tensor, but there are {}; have the model give one, or use a loss that "
        "takes a millrace::Value",
        tensors_.size()));
  }
  return tensors_.front();
}

Packed pack(const Value& value) {
  Packed packed{.packing = {.form = value.form()}};
  for (const at::Tensor& tensor : value.tensors()) {
    if (!tensor.defined()) {
      packed.packing.places.push_back(-1);
      continue;
    }
    const auto earlier = std::ranges::find_if(
        packed.tensors, [&](const auto& each) { return each.is_same(tensor); });
    packed.packing.places.push_back(static_cast<int>(earlier - packed.tensors.begin()));
    if (earlier == packed.tensors.end()) {
      packed.tensors.push_back(tensor);
      packed.packing.requires_grad.push_back(tensor.requires_grad());
    }
  }
  for (int i = 0; packed.tensors.size() > 1 && i < std::ssize(packed.tensors); ++i) {
    const at::Tensor& tensor = packed.tensors[i];
    if (std::ranges::any_of(packed.tensors, [&](const at::Tensor& other) {
          return !other.is_same(tensor) && other.has_storage() && tensor.has_storage() &&
                 other.is_alias_of(tensor) &&
                 at::get_overlap_status(other, tensor) != at::MemOverlapStatus::No;
        })) {
      packed.packing.overlapping.push_back(i);
    }
  }
  return packed;
}

Value unpack(const Packed& packed) {
  Tensors placed;
  placed.reserve(packed.packing.places.size());
  for (const int place : packed.packing.places) {
    placed.push_back(place < 0 ? at::Tensor() : packed.tensors[place]);
  }
  return {packed.packing.form, std::move(placed)};
}

Tensors joined(Tensors first, const Tensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Tensors detached(const Tensors& tensors) {
  Tensors result;
  result.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    result.push_back(tensor.defined() ? tensor.tensor_data() : tensor);
  }
  return result;
}

Tensors cloned(const Tensors& tensors) {
  Tensors result = detached(tensors);
  for (at::Tensor& tensor : result) {
    tensor = tensor.defined() ? tensor.clone() : tensor;
  }
  return result;
}

bool starts_finite(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || tensor.layout() != at::kStrided ||
      !tensor.is_non_overlapping_and_dense() || tensor._is_zerotensor()) {
    return true;
  }
  const auto are_finite = [count = std::min<std::int64_t>(tensor.numel(), 256)](const auto* first) {
    return std::count_if(first, first + count, [](auto each) { return std::isfinite(each); }) ==
           count;
  };
  if (tensor.scalar_type() == at::kFloat) {
    return are_finite(tensor.const_data_ptr<float>());
  }
  return tensor.scalar_type() != at::kDouble || are_finite(tensor.const_data_ptr<double>());
}

bool all_finite(std::span<const at::Tensor> tensors) {
  Tensors are_finite;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.is_floating_point()) {
      are_finite.push_back((tensor.is_sparse() ? tensor._values() : tensor).isfinite().all());
    }
  }
  return are_finite.empty() || at::stack(are_finite).all().item<bool>();
}

bool is_like(const Packed& a, const Packed& b) {
  return a.packing == b.packing &&
         std::ranges::equal(a.tensors, b.tensors, [](const at::Tensor& x, const at::Tensor& y) {
           return x.sizes() == y.sizes() && x.dtype() == y.dtype() && x.device() == y.device();
         });
}

at::Tensor placed(const at::Tensor& tensor, at::Device memory, bool channels_last, bool copy) {
  const at::MemoryFormat format = format_for(tensor, channels_last);
  return tensor.variable_data().to(tensor.options().device(memory), /*non_blocking=*/false,
                                   copy || !tensor.is_contiguous(format), format);
}

void overwrite(const at::Tensor& buffer, const at::Tensor& numbers) {
  if (is_placeholder(buffer)) {
    buffer.set_data(at::empty(buffer.sizes(), buffer.scalar_type()).copy_(numbers.variable_data()));
  } else if (buffer.sizes() == numbers.sizes()) {
    buffer.variable_data().copy_(numbers);
  } else {
    buffer.set_data(placed(numbers, buffer.device(), /*channels_last=*/false, /*copy=*/true));
  }
}

}  // namespace millrace
