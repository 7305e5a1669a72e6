#include <millrace/error.h>
#include <millrace/value.h>

#include <fmt/format.h>

namespace millrace {

const at::Tensor& Value::tensor() const {
  if (tensors_.size() != 1) {
    throw InvalidArgument(fmt::format(
        "expected one tensor, but there are {}; have the model give one, or use a loss that "
        "takes a millrace::Value",
        tensors_.size()));
  }
  return tensors_.front();
}

}  // namespace millrace
