#include "runtime/compile/view.h"

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

namespace millrace::compile {

View View::of(const at::Tensor& tensor, int buffer, Index offset) {
  return {buffer, offset, at::DimVector(tensor.sizes()), at::DimVector(tensor.strides()),
          tensor.scalar_type()};
}

Index View::numel() const { return c10::multiply_integers(sizes); }

Index View::extent() const {
  Index last = 0;
  for (Index i = 0; i < dim(); ++i) {
    last += (sizes[i] - 1) * strides[i];
  }
  return numel() == 0 ? 0 : (last + 1) * static_cast<Index>(c10::elementSize(dtype));
}

bool View::is_dense() const {
  // Each stride must then be the product of the sizes that have a smaller one.
  for (Index i = 0; i < dim(); ++i) {
    Index inner = 1;
    for (Index j = 0; j < dim(); ++j) {
      inner *= std::pair(strides[j], j) < std::pair(strides[i], i) ? sizes[j] : 1;
    }
    if (sizes[i] > 1 && strides[i] != inner) {
      return false;
    }
  }
  return true;
}

bool View::has_layout_of(const View& other) const {
  if (sizes != other.sizes || dtype != other.dtype) {
    return false;
  }
  for (Index i = 0; i < dim(); ++i) {
    if (sizes[i] > 1 && strides[i] != other.strides[i]) {
      return false;
    }
  }
  return true;
}

View View::contiguous() const {
  return {buffer, offset, sizes, c10::contiguous_strides(sizes), dtype};
}

View View::channels_last() const {
  View result = *this;
  result.strides[1] = 1;
  Index stride = sizes[1];
  for (Index i = dim() - 1; i > 1; stride *= sizes[i--]) {
    result.strides[i] = stride;
  }
  result.strides[0] = stride;
  return result;
}

View View::broadcast_to(const at::DimVector& wanted) const {
  View result{buffer, offset, wanted, at::DimVector(wanted.size(), 0), dtype};
  for (Index i = 1; i <= std::min(dim(), result.dim()); ++i) {
    result.strides.end()[-i] = sizes.end()[-i] == 1 ? 0 : strides.end()[-i];
  }
  return result;
}

at::Tensor View::tensor_on(c10::Storage storage, Index start) const {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      at::IntArrayRef(sizes), at::IntArrayRef(strides), start / tensor.element_size());
  return tensor;
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.has_storage() &&
         !tensor.is_nested() && !tensor.is_quantized() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && !tensor.has_names() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace millrace::compile
